"""Splits a step's attention into prefill segments and decode buckets, each a few torch calls."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..attention_metadata import AttentionMetadata
from ..kv_cache import PagedKVCache
from .indexing import compute_cache_indices, convert_to_slice

_KEY, _VALUE = 0, 1
_MAX_SEGMENT_QUERIES = 256
_MAX_BUCKET_ELEMENTS = 1 << 20
# Attending to this many padding keys costs about as much as the call overhead of another bucket.
_MAX_BUCKET_PADDING_TOKENS = 512


class LayerKV(NamedTuple):
    """One layer's entry of `PagedKVCache.flat_pages`, and its scales if it is quantized."""

    pages: Tensor
    scales: Tensor | None

    def gather(self, indices: Tensor, kv_index: int, dtype: torch.dtype) -> Tensor:
        """Return the dequantized keys (`kv_index` 0) or values (`kv_index` 1) at `indices`."""
        gathered = torch.embedding(self.pages, indices)
        if self.scales is not None:
            gathered = gathered.float() * self.scales[kv_index]
        return gathered.to(dtype)


class PrefillSegment(NamedTuple):
    """Consecutive queries of one sequence."""

    token_indices: slice
    key_indices: Tensor  # [1, KV heads, keys], in descending order of position
    value_indices: Tensor
    mask: Tensor  # [queries, keys]

    def attend(self, queries: Tensor, kv: LayerKV, scale: float, sinks: Tensor | None) -> Tensor:
        keys = kv.gather(self.key_indices, _KEY, queries.dtype)
        values = kv.gather(self.value_indices, _VALUE, queries.dtype)
        # Unlike the public function, this operator returns the log-sum-exp, which sinks need.
        output, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries.transpose(0, 1)[None], keys, values, attn_mask=self.mask, scale=scale
        )
        if sinks is not None:
            output.mul_(torch.sigmoid(log_sum_exp - sinks[:, None])[..., None])
        result: Tensor = output[0].transpose(0, 1)
        return result


class DecodeBucket(NamedTuple):
    """One query from each of several sequences, padded to the same number of keys."""

    token_indices: Tensor | slice
    key_indices: Tensor  # [sequences * KV heads, keys]
    value_indices: Tensor
    mask: Tensor  # [sequences * KV heads, 1, keys]
    # `value_indices` for `embedding_bag`, with one bag for each query head.
    bag_indices: Tensor  # [sequences * heads * keys]
    bag_offsets: Tensor  # [sequences * heads]

    def attend(self, queries: Tensor, kv: LayerKV, scale: float, sinks: Tensor | None) -> Tensor:
        keys = kv.gather(self.key_indices, _KEY, torch.float32)
        grouped_queries = queries.float().reshape(len(keys), -1, queries.shape[2])
        scores = torch.baddbmm(self.mask, grouped_queries, keys.mT, alpha=scale)
        weights = scores.softmax(2)
        if sinks is not None:
            log_sum_exp = scores.logsumexp(2).view(len(queries), -1)
            weights *= torch.sigmoid(log_sum_exp - sinks).view(len(keys), -1, 1)
        if kv.pages.dtype == queries.dtype:
            # This reads the values in place, without gathering them.
            output, *_ = torch.embedding_bag(
                kv.pages,
                self.bag_indices,
                self.bag_offsets,
                per_sample_weights=weights.to(queries.dtype).view(-1),
            )
        else:
            values = kv.gather(self.value_indices, _VALUE, torch.float32)
            output = (weights @ values).to(queries.dtype)
        return output.view(queries.shape)


def plan_attention(
    queries: Tensor,
    kv_cache: PagedKVCache,
    group: int,
    metadata: AttentionMetadata,
    deterministic: bool,
) -> Iterator[PrefillSegment | DecodeBucket]:
    """Yield work items that cover every token but padding, for all layers of `group`."""
    spec = kv_cache.specs[group]
    slots, positions = metadata.sequence_slots.tolist(), metadata.positions.tolist()
    window = spec.window_tokens or max(positions) + 1
    # A segment of one query, with exactly its visible keys, is bitwise independent of the batch.
    max_queries = 1 if deterministic else _MAX_SEGMENT_QUERIES
    decode_tokens = []
    # Consecutive tokens of one sequence have the same difference between position and index.
    chunks = groupby(range(len(slots)), lambda index: (slots[index], positions[index] - index))
    for (slot, offset), chunk in chunks:
        indices = list(chunk)
        if slot == 0:
            continue
        if len(indices) == 1 and not deterministic:
            decode_tokens.append((min(positions[indices[0]] + 1, window), indices[0]))
            continue
        key_positions = torch.arange(
            indices[-1] + offset, max(-1, indices[0] + offset - window), -1
        )
        cache_indices = compute_cache_indices(
            kv_cache, group, metadata.block_tables, torch.tensor(slot), key_positions
        )[:, None]
        for start in range(0, len(indices), max_queries):
            count = min(max_queries, len(indices) - start)
            visible = cache_indices[..., len(indices) - start - count :][..., : window + count - 1]
            key_indices, value_indices = visible.unbind()
            mask = _build_band_mask(count, visible.shape[-1], window, queries.dtype)
            token_indices = slice(indices[start], indices[start] + count)
            yield PrefillSegment(token_indices, key_indices, value_indices, mask)
    max_bucket_keys = _MAX_BUCKET_ELEMENTS // (spec.num_kv_heads * spec.head_dim)
    queries_per_kv = queries.shape[1] // spec.num_kv_heads
    for bucket in _group_by_length(decode_tokens, max_bucket_keys):
        yield _build_decode_bucket(bucket, kv_cache, group, metadata, queries_per_kv)


def _build_band_mask(num_queries: int, num_keys: int, window: int, dtype: torch.dtype) -> Tensor:
    """With keys in descending order, the mask is a Hankel matrix: a strided view of a vector."""
    band = torch.full((num_queries + num_keys - 1,), -torch.inf, dtype=dtype)
    band[num_queries - 1 :][:window] = 0
    return band.as_strided((num_queries, num_keys), (1, 1))


def _group_by_length(
    decode_tokens: list[tuple[int, int]], max_bucket_keys: int
) -> list[list[tuple[int, int]]]:
    """Group (key count, token index) pairs, longest first, into buckets with little padding."""
    buckets: list[list[tuple[int, int]]] = []
    max_length = padding = 0
    for length, index in sorted(decode_tokens, reverse=True):
        padding += max_length - length
        if (
            not buckets
            or padding > _MAX_BUCKET_PADDING_TOKENS
            or max_length * len(buckets[-1]) >= max_bucket_keys
        ):
            buckets.append([])
            max_length, padding = length, 0
        buckets[-1].append((length, index))
    return buckets


def _build_decode_bucket(
    bucket: list[tuple[int, int]],
    kv_cache: PagedKVCache,
    group: int,
    metadata: AttentionMetadata,
    queries_per_kv: int,
) -> DecodeBucket:
    max_length = bucket[0][0]
    lengths, token_indices = torch.tensor(sorted(bucket, key=itemgetter(1))).T
    distances = lengths[:, None] - 1 - torch.arange(max_length)
    # Padding repeats a sequence's last key, because the cache entries after it may be NaN.
    key_positions = metadata.positions[token_indices, None] - distances.clamp(min=0)
    slots = metadata.sequence_slots[token_indices, None].expand_as(key_positions)
    cache_indices = compute_cache_indices(
        kv_cache, group, metadata.block_tables, slots.flatten(), key_positions.flatten()
    ).view(2, -1, *key_positions.shape)
    mask = torch.where(distances[:, None] < 0, -torch.inf, 0.0)
    mask = mask.repeat_interleave(cache_indices.shape[1], 0)
    key_indices, value_indices = cache_indices.transpose(1, 2).flatten(1, 2).contiguous()
    bag_indices = value_indices.repeat_interleave(queries_per_kv, 0).flatten()
    bag_offsets = torch.arange(0, len(bag_indices), max_length)
    return DecodeBucket(
        convert_to_slice(token_indices), key_indices, value_indices, mask, bag_indices, bag_offsets
    )

"""Rotary embedding, KV cache writes and causal attention for one forward pass."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..attention_metadata import AttentionMetadata
from ..backend import QKNorm
from ..dtypes import FLOAT8_MAX
from ..kv_cache import CacheLayer, PagedKVCache
from .attention_plan import DecodeBucket, LayerKV, PrefillSegment, plan_attention
from .indexing import compute_cache_indices, convert_to_slice
from .norm import rms_norm


class _SlotMapping(NamedTuple):
    """Where one layer group writes the step's keys and values."""

    token_indices: Tensor | slice  # The tokens that are not padding.
    cache_indices: NDArray[np.int64]  # [tokens, 2 * KV heads], rows of `flat_pages`


class TorchPagedAttention:
    """Implements `PagedAttention`."""

    def __init__(
        self, metadata: AttentionMetadata, kv_cache: PagedKVCache, deterministic: bool
    ) -> None:
        self.metadata = metadata
        self._kv_cache = kv_cache
        self._deterministic = deterministic
        self._cos_sin: tuple[Tensor, Tensor] | None = None
        # By layer group.
        self._slot_mappings: dict[int, _SlotMapping] = {}
        self._plans: dict[int, list[PrefillSegment | DecodeBucket]] = {}

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor, layer: CacheLayer, qk_norm: QKNorm | None = None
    ) -> Tensor:
        spec = self._kv_cache.specs[layer.group]
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        num_query_heads = heads.shape[1] - 2 * spec.num_kv_heads
        qk = heads[:, : -spec.num_kv_heads]
        qk_float = qk.float()
        if qk_norm is not None:
            query_weight = qk_norm.query_weight.expand(num_query_heads, -1)
            key_weight = qk_norm.key_weight.expand(spec.num_kv_heads, -1)
            qk_float = rms_norm(qk_float, torch.cat((query_weight, key_weight)), qk_norm.eps)
        qk.copy_(self._apply_rope(qk_float, cos_sin))
        self._write_kv(heads[:, num_query_heads:], layer)
        return heads[:, :num_query_heads]

    def attend(
        self, queries: Tensor, layer: CacheLayer, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        kv_cache = self._kv_cache
        if layer.group not in self._plans:
            self._plans[layer.group] = list(
                plan_attention(queries, kv_cache, layer.group, self.metadata, self._deterministic)
            )
        kv = LayerKV(kv_cache.flat_pages[layer.index_in_group], kv_cache.get_layer_scales(layer))
        output = queries.new_zeros(queries.shape)
        for work_item in self._plans[layer.group]:
            indices = work_item.token_indices
            output[indices] = work_item.attend(queries[indices], kv, scale, sinks)
        return output.flatten(1)

    def _apply_rope(self, heads: Tensor, cos_sin: Tensor) -> Tensor:
        """Return the rotated `heads`, which are overwritten."""
        if self._cos_sin is None:
            cos, sin = cos_sin[self.metadata.positions, None].chunk(2, dim=2)
            self._cos_sin = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
        cos, sin = self._cos_sin
        return heads.roll(heads.shape[2] // 2, dims=2).mul_(sin).add_(heads.mul_(cos))

    def _write_kv(self, kv: Tensor, layer: CacheLayer) -> None:
        if layer.group not in self._slot_mappings:
            self._slot_mappings[layer.group] = self._build_slot_mapping(layer.group)
        token_indices, cache_indices = self._slot_mappings[layer.group]
        kv = kv[token_indices]
        if (scales := self._kv_cache.get_layer_scales(layer)) is not None:
            scaled = torch.unflatten(kv, 1, (2, -1)) / scales[:, None, None]
            kv = scaled.clamp_(-FLOAT8_MAX, FLOAT8_MAX).flatten(1, 2)
        pages = self._kv_cache.flat_pages[layer.index_in_group]
        # NumPy's indexed assignment copies whole rows, while torch's copies single elements.
        kv_bytes = kv.to(pages.dtype).view(torch.uint8).numpy()
        pages.view(torch.uint8).numpy()[cache_indices] = kv_bytes

    def _build_slot_mapping(self, group: int) -> _SlotMapping:
        metadata = self.metadata
        token_indices = metadata.sequence_slots.nonzero()[:, 0]
        cache_indices = compute_cache_indices(
            self._kv_cache,
            group,
            metadata.block_tables,
            metadata.sequence_slots[token_indices],
            metadata.positions[token_indices],
        )
        return _SlotMapping(convert_to_slice(token_indices), cache_indices.flatten(0, 1).T.numpy())

"""Copies KV between the paged cache and a contiguous buffer, and computes the buffer's xxh3."""

import math

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from ..dtypes import FLOAT8, FLOAT8_MAX
from ..kv_cache import KVLocation, PagedKVCache

# A chunk of this size stays in the CPU cache between being copied and being hashed.
_CHUNK_BYTES = 2 << 20


def gather_kv(kv_cache: PagedKVCache, location: KVLocation, contiguous_buffer: Tensor) -> int:
    segments, indices = _index_segments(kv_cache, location, contiguous_buffer)
    buffer_bytes, hasher = _view_bytes_by_layer(contiguous_buffer), xxhash.xxh3_64()
    for layers in _split_layers(contiguous_buffer):
        # With the default mode, NumPy would copy through a temporary buffer.
        segments.take(indices[layers], out=buffer_bytes[layers].view(segments.dtype), mode="clip")
        hasher.update(buffer_bytes[layers].data)
    return hasher.intdigest()


def scatter_kv(
    kv_cache: PagedKVCache,
    location: KVLocation,
    contiguous_buffer: Tensor,
    scale_factors: Tensor | None,
) -> int:
    dtype = kv_cache.specs[location.group].dtype
    segments, indices = _index_segments(kv_cache, location, contiguous_buffer)
    buffer_bytes, hasher = _view_bytes_by_layer(contiguous_buffer), xxhash.xxh3_64()
    for layers in _split_layers(contiguous_buffer):
        chunk = buffer_bytes[layers]
        hasher.update(chunk.data)
        if scale_factors is not None:
            rescaled = _rescale_kv(contiguous_buffer[layers], scale_factors[layers], dtype)
            chunk = _view_bytes_by_layer(rescaled)
        elif contiguous_buffer.dtype != dtype:
            chunk = _view_bytes_by_layer(contiguous_buffer[layers].to(dtype))
        segments.put(indices[layers], chunk.view(segments.dtype))
    return hasher.intdigest()


def _rescale_kv(kv: Tensor, scale_factors: Tensor, dtype: torch.dtype) -> Tensor:
    scaled = kv.float() * scale_factors[:, :, None, None, None]
    if dtype == FLOAT8:
        scaled.clamp_(-FLOAT8_MAX, FLOAT8_MAX)
    return scaled.to(dtype)


def _split_layers(kv: Tensor) -> list[slice]:
    step = max(1, _CHUNK_BYTES * len(kv) // kv.nbytes)
    return [slice(start, start + step) for start in range(0, len(kv), step)]


def _view_bytes_by_layer(kv: Tensor) -> NDArray[np.uint8]:
    return kv.view(torch.uint8).view(len(kv), -1).numpy()


def _index_segments(
    kv_cache: PagedKVCache, location: KVLocation, contiguous_buffer: Tensor
) -> tuple[NDArray[np.void], NDArray[np.intp]]:
    """View the cache as the longest equal segments of tokens that are contiguous on both sides.

    Return that view, and the index in it of each segment of the buffer, as [layers, segments].
    """
    spec = kv_cache.specs[location.group]
    num_layers, _, num_heads, num_tokens, _ = contiguous_buffer.shape
    segment_tokens = math.gcd(spec.block_size_tokens, location.token_in_block, num_tokens)
    segments_per_head = spec.block_size_tokens // segment_tokens
    block_offsets = np.array(location.blocks) * (spec.num_kv_heads * segments_per_head)
    token_offsets = (block_offsets[:, None] + np.arange(segments_per_head)).ravel()
    token_offsets = token_offsets[location.token_in_block // segment_tokens :]
    # A plane is one layer's keys, or its values.
    planes = np.arange(2 * location.layer, 2 * (location.layer + num_layers))
    heads = np.arange(location.head, location.head + num_heads)
    head_offsets = planes[:, None] * (kv_cache.num_blocks * spec.num_kv_heads) + heads
    indices = (head_offsets * segments_per_head).reshape(-1, 1)
    indices = indices + token_offsets[: num_tokens // segment_tokens]
    # NumPy copies an item of a void dtype with one memcpy, without using the engine's thread pool.
    segment_dtype = np.dtype((np.void, segment_tokens * spec.head_bytes))
    segments = kv_cache.pages.view(torch.uint8).view(-1).numpy().view(segment_dtype)
    return segments, indices.reshape(num_layers, -1)

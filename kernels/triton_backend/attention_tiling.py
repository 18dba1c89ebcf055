"""Selects attention tile sizes that fit a GPU's registers and shared memory."""

from typing import NamedTuple

import triton
from torch import Tensor

from ..kv_cache import KVCacheSpec
from .hardware import get_gpu_limits


class AttentionTiling(NamedTuple):
    block_m: int  # (token, query head) pairs
    block_n: int  # keys
    padded_head_dim: int
    num_warps: int
    num_stages: int
    max_registers: int | None = None


def select_attention_tiling(queries: Tensor, spec: KVCacheSpec, *, large: bool) -> AttentionTiling:
    """`large` tiles suit prefill. Small tiles let several programs run on one SM."""
    _, num_heads, head_dim = queries.shape
    limits, padded_dim = get_gpu_limits(queries.device), max(16, triton.next_power_of_2(head_dim))
    padded_group_size = triton.next_power_of_2(num_heads // spec.num_kv_heads)
    if queries.itemsize == 4:  # IEEE float32 products run without tensor cores.
        block_m = max(16, padded_group_size)
        return AttentionTiling(block_m, 16, padded_dim, num_warps=4, num_stages=2)
    if large and padded_dim > 128:
        block_m, block_n = (128, 32) if limits.has_async_mma else (64, 16)
    elif large:
        # Keys that pass through registers (synchronous MMA, or a dtype conversion) halve the tile.
        block_m, block_n = 128, 128 if limits.has_async_mma and spec.dtype == queries.dtype else 64
    else:
        block_m, block_n = max(64, padded_group_size), 64 if padded_dim <= 128 else 16
    if spec.dtype.itemsize == 4 and block_n > 16:
        block_n //= 2
    stage_bytes = 2 * block_n * padded_dim * spec.dtype.itemsize
    query_bytes = block_m * padded_dim * queries.itemsize
    num_stages = limits.fit_stages(3, stage_bytes, fixed_bytes=query_bytes)
    return AttentionTiling(block_m, block_n, padded_dim, block_m // 16, num_stages)

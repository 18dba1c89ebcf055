# mypy: allow-untyped-decorators
"""QK norm, rotary embedding and the KV cache write, in one pass over the merged QKV output."""

import triton
import triton.language as tl
from torch import Tensor

from ..attention_metadata import AttentionMetadata
from ..backend import QKNorm
from ..dtypes import FLOAT8_MAX
from ..kv_cache import CacheLayer, PagedKVCache
from .pdl import supports_pdl, wait_for_previous_kernel

_BLOCK_HEADS = tl.constexpr(8)
_FLOAT8_MAX = tl.constexpr(FLOAT8_MAX)


def rope_and_cache(
    qkv: Tensor,
    cos_sin: Tensor,
    kv_cache: PagedKVCache,
    layer: CacheLayer,
    metadata: AttentionMetadata,
    qk_norm: QKNorm | None,
) -> Tensor:
    spec = kv_cache.specs[layer.group]
    num_tokens, num_qkv_heads = len(qkv), qkv.shape[1] // spec.head_dim
    num_heads = num_qkv_heads - 2 * spec.num_kv_heads
    queries = qkv.new_empty(num_tokens, num_heads, spec.head_dim)
    block_table = metadata.block_tables[layer.group]
    _rope_and_cache_kernel[(num_tokens, triton.cdiv(num_qkv_heads, _BLOCK_HEADS.value))](
        qkv, queries, cos_sin, *(qk_norm or (None, None, 0.0)),
        kv_cache.pages[layer.index_in_group], kv_cache.num_blocks, kv_cache.get_layer_scales(layer),
        metadata.positions, metadata.sequence_slots, block_table, block_table.stride(0),
        num_heads, spec.num_kv_heads, spec.block_size_tokens, spec.head_dim,
        triton.next_power_of_2(spec.head_dim // 2), num_warps=2, launch_pdl=supports_pdl(),
    )  # fmt: skip
    return queries


@triton.jit(
    do_not_specialize=[
        "num_blocks", "kv_scales", "positions", "sequence_slots", "block_table",
        "block_table_stride",
    ]
)  # fmt: skip
def _rope_and_cache_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    cos_sin: tl.tensor,
    query_norm_weight: tl.tensor,
    key_norm_weight: tl.tensor,
    eps: tl.tensor,
    pages: tl.tensor,
    num_blocks: tl.tensor,
    kv_scales: tl.tensor,
    positions: tl.tensor,
    sequence_slots: tl.tensor,
    block_table: tl.tensor,
    block_table_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HALF_DIM: tl.constexpr,
) -> None:
    """A program takes `_BLOCK_HEADS` heads of one token. `x1` and `x2` are a head's two halves."""
    HALF_DIM: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(sequence_slots + token).to(tl.int64)
    heads = (tl.program_id(1) * _BLOCK_HEADS + tl.arange(0, _BLOCK_HEADS))[:, None]
    dims = tl.arange(0, PADDED_HALF_DIM)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    mask = (heads < HEADS + 2 * KV_HEADS) & (dims < HALF_DIM)
    block = tl.load(block_table + slot * block_table_stride + position // BLOCK_SIZE, slot != 0, 0)
    # Value heads get the identity rotation.
    rope_mask = mask & ~is_value
    cos_pointers = cos_sin + position * HEAD_DIM + dims
    cos_pointers = tl.broadcast_to(cos_pointers, _BLOCK_HEADS, PADDED_HALF_DIM)
    cos = tl.load(cos_pointers, rope_mask, 1.0)
    sin = tl.load(cos_pointers + HALF_DIM, rope_mask, 0.0)
    if query_norm_weight is not None:
        weight1 = _load_norm_weights(query_norm_weight, key_norm_weight, dims, is_query, HALF_DIM)
        weight2 = _load_norm_weights(
            query_norm_weight + HALF_DIM, key_norm_weight + HALF_DIM, dims, is_query, HALF_DIM
        )
    wait_for_previous_kernel()

    qkv_pointers = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + dims
    x1 = tl.load(qkv_pointers, mask, 0.0).to(tl.float32)
    x2 = tl.load(qkv_pointers + HALF_DIM, mask, 0.0).to(tl.float32)
    if query_norm_weight is not None:
        rms_scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / HEAD_DIM + eps)
        x1 *= tl.where(is_value, 1.0, rms_scale * weight1)
        x2 *= tl.where(is_value, 1.0, rms_scale * weight2)
    x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin

    query_pointers = queries + (token * HEADS + heads) * HEAD_DIM + dims
    tl.store(query_pointers, x1, mask & is_query)
    tl.store(query_pointers + HALF_DIM, x2, mask & is_query)

    if kv_scales is not None:
        scale = tl.where(is_value, tl.load(kv_scales + 1), tl.load(kv_scales))
        x1 = tl.clamp(x1 / scale, -_FLOAT8_MAX, _FLOAT8_MAX, tl.PropagateNan.ALL)
        x2 = tl.clamp(x2 / scale, -_FLOAT8_MAX, _FLOAT8_MAX, tl.PropagateNan.ALL)
    page = (is_value.to(tl.int64) * num_blocks + block) * KV_HEADS + (heads - HEADS) % KV_HEADS
    cache_pointers = pages + (page * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + dims
    tl.store(cache_pointers, x1, mask & ~is_query & (slot != 0))
    tl.store(cache_pointers + HALF_DIM, x2, mask & ~is_query & (slot != 0))


@triton.jit
def _load_norm_weights(
    query_norm_weight: tl.tensor,
    key_norm_weight: tl.tensor,
    dims: tl.tensor,
    is_query: tl.tensor,
    HALF_DIM: tl.constexpr,
) -> tl.tensor:
    query_weights = tl.load(query_norm_weight + dims, dims < HALF_DIM, 0.0)
    key_weights = tl.load(key_norm_weight + dims, dims < HALF_DIM, 0.0)
    return tl.where(is_query, query_weights, key_weights).to(tl.float32)

# mypy: allow-untyped-decorators
"""Copies KV between the paged cache and a contiguous buffer, and computes the buffer's checksum.

The checksum is `weighted_sum_64`: the sum of each element's bits times an odd hash of its index.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dtypes import FLOAT8_MAX
from ..kv_cache import KVLocation, PagedKVCache

_ELEMENTS_PER_PROGRAM = 8192
# By item size: a torch integer dtype, and Triton's unsigned one.
_INTEGER_DTYPES = {
    1: (torch.uint8, tl.uint8),
    2: (torch.int16, tl.uint16),
    4: (torch.int32, tl.uint32),
}
_FLOAT8_MAX = tl.constexpr(FLOAT8_MAX)


def copy_kv(
    kv_cache: PagedKVCache,
    location: KVLocation,
    contiguous_buffer: Tensor,
    scale_factors: Tensor | None,
    *,
    to_pages: bool,
) -> int:
    """Implement `scatter_kv` if `to_pages`, else `gather_kv`."""
    spec, pages = kv_cache.specs[location.group], kv_cache.pages
    num_layers, _, num_heads, num_tokens, _ = contiguous_buffer.shape
    integer_dtype, unsigned_dtype = _INTEGER_DTYPES[contiguous_buffer.itemsize]
    convert = scale_factors is not None or contiguous_buffer.dtype != spec.dtype
    if not convert:  # An integer copy preserves every bit, and needs no float8 support.
        pages, contiguous_buffer = pages.view(integer_dtype), contiguous_buffer.view(integer_dtype)
    # One host-to-device copy carries both the zeroed checksum and the block ids.
    workspace = torch.tensor([0, *location.blocks], device=pages.device)
    padded_head_dim = triton.next_power_of_2(spec.head_dim)
    tile_tokens = _ELEMENTS_PER_PROGRAM // padded_head_dim
    _copy_kv_kernel[(num_layers * 2 * num_heads * triton.cdiv(num_tokens, tile_tokens),)](
        pages, contiguous_buffer, workspace, scale_factors, kv_cache.num_blocks,
        2 * location.layer, location.head, location.token_in_block, num_heads, num_tokens,
        spec.num_kv_heads, spec.block_size_tokens, spec.head_dim, padded_head_dim, tile_tokens,
        unsigned_dtype, to_pages, convert, num_warps=8,
    )  # fmt: skip
    return int(workspace[0]) % 2**64


@triton.jit(
    do_not_specialize=[
        "num_blocks", "first_plane", "first_head", "first_token", "num_heads", "num_tokens",
    ]
)  # fmt: skip
def _copy_kv_kernel(
    pages: tl.tensor,
    buffer: tl.tensor,
    workspace: tl.tensor,
    scale_factors: tl.tensor,
    num_blocks: tl.tensor,
    first_plane: tl.tensor,
    first_head: tl.tensor,
    first_token: tl.tensor,
    num_heads: tl.tensor,
    num_tokens: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    UNSIGNED_DTYPE: tl.constexpr,
    TO_PAGES: tl.constexpr,
    CONVERT: tl.constexpr,
) -> None:
    """A program copies a tile of tokens of one head in one plane (a layer's keys or its values)."""
    num_tiles = tl.cdiv(num_tokens, TILE_TOKENS)
    row, tile = tl.program_id(0) // num_tiles, tl.program_id(0) % num_tiles
    plane, head = row // num_heads, row % num_heads
    tokens = (tile * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None]
    dims = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    mask = (tokens < num_tokens) & (dims < HEAD_DIM)
    # A payload is at most 1 GiB, so its offsets fit in 32 bits; those of the cache do not.
    offsets = (row * num_tokens + tokens) * HEAD_DIM + dims
    block = tl.load(workspace + 1 + (first_token + tokens) // BLOCK_SIZE, tokens < num_tokens, 0)
    page = ((first_plane + plane).to(tl.int64) * num_blocks + block) * KV_HEADS + first_head + head
    cache_rows = page * BLOCK_SIZE + (first_token + tokens) % BLOCK_SIZE
    cache_pointers = pages + cache_rows * HEAD_DIM + dims

    if TO_PAGES:
        values = tl.load(buffer + offsets, mask)
        if CONVERT:
            converted = values.to(tl.float32)
            if scale_factors is not None:
                converted *= tl.load(scale_factors + plane)
            if pages.dtype.element_ty == tl.float8e4nv:
                converted = tl.clamp(converted, -_FLOAT8_MAX, _FLOAT8_MAX, tl.PropagateNan.ALL)
            tl.store(cache_pointers, converted, mask)
        else:
            tl.store(cache_pointers, values, mask)
    else:
        values = tl.load(cache_pointers, mask)
        tl.store(buffer + offsets, values, mask)

    bits = tl.where(mask, values.to(UNSIGNED_DTYPE, bitcast=True).to(tl.uint32), 0)
    hashes = offsets.to(tl.uint32) * 0x2C1B3C6D
    weights = ((hashes ^ (hashes >> 15)) * 0x297A2D39) | 1
    checksum = tl.sum(bits.to(tl.uint64) * weights.to(tl.uint64))
    tl.atomic_add(workspace, checksum.to(tl.int64, bitcast=True), sem="relaxed")

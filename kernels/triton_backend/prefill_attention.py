# mypy: allow-untyped-decorators
"""Causal attention for query tiles, each of consecutive tokens of one sequence."""

import triton
import triton.language as tl
from torch import Tensor

from ..attention_metadata import AttentionMetadata
from ..kv_cache import CacheLayer, PagedKVCache
from .attention_tiling import select_attention_tiling
from .online_softmax import accumulate_keys, compute_qk_scale, create_state, normalize_output
from .pdl import supports_pdl, wait_for_previous_kernel


def prefill_attention(
    queries: Tensor,
    output: Tensor,
    kv_cache: PagedKVCache,
    layer: CacheLayer,
    metadata: AttentionMetadata,
    scale: float,
    sinks: Tensor | None,
    tiles: Tensor,
    max_tile_tokens: int,
    deterministic: bool,
) -> None:
    """Write `output` for the tokens of `tiles`, which are (first token, token count) pairs."""
    spec = kv_cache.specs[layer.group]
    queries_per_kv = queries.shape[1] // spec.num_kv_heads
    tiling = select_attention_tiling(queries, spec, large=not deterministic)
    programs_per_tile = triton.cdiv(max_tile_tokens * queries_per_kv, tiling.block_m)
    block_table = metadata.block_tables[layer.group]
    _prefill_attention_kernel[(len(tiles) * programs_per_tile * spec.num_kv_heads,)](
        queries, output, *kv_cache.pages[layer.index_in_group], kv_cache.get_layer_scales(layer),
        sinks, scale, tiles, programs_per_tile, metadata.positions, metadata.sequence_slots,
        block_table, block_table.stride(0),
        queries_per_kv, spec.num_kv_heads, spec.block_size_tokens, spec.head_dim,
        tiling.padded_head_dim, tiling.block_m, tiling.block_n, spec.window_tokens, deterministic,
        num_warps=tiling.num_warps, num_stages=tiling.num_stages, maxnreg=tiling.max_registers,
        launch_pdl=supports_pdl(),
    )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        "kv_scales", "sinks", "tiles", "programs_per_tile", "positions", "sequence_slots",
        "block_table", "block_table_stride",
    ]
)  # fmt: skip
def _prefill_attention_kernel(
    queries: tl.tensor,
    output: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    tiles: tl.tensor,
    programs_per_tile: tl.tensor,
    positions: tl.tensor,
    sequence_slots: tl.tensor,
    block_table: tl.tensor,
    block_table_stride: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr,
    MASK_ALL_TILES: tl.constexpr,
) -> None:
    """A program computes `BLOCK_M` of a tile's (token, query head) pairs, for one KV head."""
    wait_for_previous_kernel()
    kv_head, query_block = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    first_token = tl.load(tiles + query_block // programs_per_tile * 2)
    num_tokens = tl.load(tiles + query_block // programs_per_tile * 2 + 1)
    first_pair = query_block % programs_per_tile * BLOCK_M
    if first_pair >= num_tokens * QUERIES_PER_KV:
        return
    pairs = first_pair + tl.arange(0, BLOCK_M)
    tokens = tl.minimum(pairs // QUERIES_PER_KV, num_tokens - 1)
    heads = kv_head * QUERIES_PER_KV + pairs % QUERIES_PER_KV
    dims = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    tile_offset = first_token.to(tl.int64) * (KV_HEADS * QUERIES_PER_KV * HEAD_DIM)
    offsets = (tokens * (KV_HEADS * QUERIES_PER_KV) + heads)[:, None] * HEAD_DIM + dims
    query = tl.load(queries + tile_offset + offsets, dims < HEAD_DIM, 0.0)

    slot, tile_position = tl.load(sequence_slots + first_token), tl.load(positions + first_token)
    query_positions = (tile_position + tokens)[:, None]
    min_position = tile_position + first_pair // QUERIES_PER_KV
    kv_end = tile_position + tl.minimum(
        (first_pair + BLOCK_M - 1) // QUERIES_PER_KV + 1, num_tokens
    )
    kv_start = 0 if WINDOW is None else tl.maximum(min_position - WINDOW + 1, 0)
    kv_start, kv_end = tl.where(slot == 0, 0, kv_start), tl.where(slot == 0, 0, kv_end)
    head_offset = kv_head * (BLOCK_SIZE * HEAD_DIM)
    kv_range = (
        key_cache + head_offset, value_cache + head_offset,
        block_table + slot.to(tl.int64) * block_table_stride,
        kv_start, kv_end, compute_qk_scale(scale, kv_scales),
    )  # fmt: skip

    state, start = create_state(BLOCK_M, PADDED_HEAD_DIM), kv_start // BLOCK_N * BLOCK_N
    # Only the key tiles at the start of the window and on the diagonal need a mask.
    if not MASK_ALL_TILES:
        if WINDOW is not None:
            stop = tl.cdiv(tl.maximum(kv_end - WINDOW, start), BLOCK_N) * BLOCK_N
            state = accumulate_keys(
                state, query, kv_range, None, start, stop, query_positions, True, WINDOW,
                KV_HEADS, BLOCK_SIZE, HEAD_DIM, BLOCK_N,
            )  # fmt: skip
            start = stop
        stop = tl.maximum(tl.minimum(min_position + 1, kv_end) // BLOCK_N * BLOCK_N, start)
        state = accumulate_keys(
            state, query, kv_range, None, start, stop, None, False, None,
            KV_HEADS, BLOCK_SIZE, HEAD_DIM, BLOCK_N,
        )  # fmt: skip
        start = stop
    state = accumulate_keys(
        state, query, kv_range, None, start, kv_end, query_positions, True, WINDOW,
        KV_HEADS, BLOCK_SIZE, HEAD_DIM, BLOCK_N,
    )  # fmt: skip

    result = normalize_output(state, heads, sinks, kv_scales)
    mask = (pairs < num_tokens * QUERIES_PER_KV)[:, None] & (dims < HEAD_DIM)
    tl.store(output + tile_offset + offsets, result, mask)

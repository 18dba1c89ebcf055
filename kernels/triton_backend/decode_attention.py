# mypy: allow-untyped-decorators
"""Split-KV decode attention: one kernel computes partial softmaxes, and a second merges them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention_metadata import AttentionMetadata
from ..kv_cache import CacheLayer, PagedKVCache
from .attention_tiling import select_attention_tiling
from .decode_plan import UNSPLIT, WORK_ITEM_FIELDS, DecodePlan
from .online_softmax import (
    INITIAL_ROW_MAX,
    accumulate_keys,
    compute_qk_scale,
    create_state,
    get_key_alignment,
    load_block_ids,
    normalize_output,
)
from .pdl import supports_pdl, wait_for_previous_kernel

# Beyond this, a program loops over several work items, so a CUDA graph's padding is nearly free.
_MAX_PROGRAMS = 2048
_MERGE_BLOCK_HEADS = tl.constexpr(4)
_MERGE_UNROLL = tl.constexpr(8)
# Which input of `_decode_attention_kernel` the previous kernel writes; it decides the PDL wait.
_DEPENDS_ON_PLAN, _DEPENDS_ON_QUERIES, _NO_DEPENDENCY = map(tl.constexpr, range(3))


def decode_attention(
    queries: Tensor,
    output: Tensor,
    kv_cache: PagedKVCache,
    layer: CacheLayer,
    metadata: AttentionMetadata,
    scale: float,
    sinks: Tensor | None,
    plans: list[DecodePlan],
    *,
    is_new_plan: bool,
) -> None:
    """Write `output` for the decode tokens.

    If `metadata` has query tiles, call this directly after `prefill_attention`, and the two kernels
    overlap. `is_new_plan` says that the kernels that write `plans` were launched for this layer.
    """
    spec = kv_cache.specs[layer.group]
    num_heads, num_kv_heads, head_dim = queries.shape[1], spec.num_kv_heads, spec.head_dim
    tiling = select_attention_tiling(queries, spec, large=False)
    block_table, kv_scales = metadata.block_tables[layer.group], kv_cache.get_layer_scales(layer)
    dependency = _DEPENDS_ON_PLAN if is_new_plan else _DEPENDS_ON_QUERIES
    dependency = _NO_DEPENDENCY if len(metadata.query_tiles) else dependency
    for plan in plans:
        accumulators = queries.new_empty(plan.max_splits, num_heads, head_dim, dtype=torch.float32)
        row_maxima = accumulators.new_empty(plan.max_splits, num_heads)
        exp_sums = accumulators.new_empty(plan.max_splits, num_heads)
        programs_per_head = min(len(plan.work_items), triton.cdiv(_MAX_PROGRAMS, num_kv_heads))
        _decode_attention_kernel[(num_kv_heads, programs_per_head)](
            queries, output, row_maxima, exp_sums, accumulators,
            *kv_cache.pages[layer.index_in_group], kv_scales, sinks, scale,
            plan.work_items, plan.num_work_items, plan.prefix_groups, plan.split_ranges,
            plan.tokens.start, block_table, block_table.stride(0), dependency.value,
            num_heads // num_kv_heads, num_kv_heads, spec.block_size_tokens, head_dim,
            tiling.padded_head_dim, tiling.block_m, tiling.block_n,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, maxnreg=tiling.max_registers,
            launch_pdl=supports_pdl(),
        )  # fmt: skip
        _merge_splits_kernel[(len(plan.tokens), triton.cdiv(num_heads, _MERGE_BLOCK_HEADS.value))](
            output, row_maxima, exp_sums, accumulators, kv_scales, sinks, plan.split_ranges,
            plan.tokens.start, metadata.num_decode_tokens,
            num_heads, head_dim, tiling.padded_head_dim, launch_pdl=supports_pdl(),
        )  # fmt: skip
        dependency = _DEPENDS_ON_QUERIES


@triton.jit(
    do_not_specialize=[
        "kv_scales", "sinks", "first_token", "block_table", "block_table_stride", "dependency",
    ]
)  # fmt: skip
def _decode_attention_kernel(
    queries: tl.tensor,
    output: tl.tensor,
    split_row_maxima: tl.tensor,
    split_exp_sums: tl.tensor,
    split_accumulators: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    work_items: tl.tensor,
    num_work_items: tl.tensor,
    prefix_groups: tl.tensor,
    split_ranges: tl.tensor,
    first_token: tl.tensor,
    block_table: tl.tensor,
    block_table_stride: tl.tensor,
    dependency: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The `BLOCK_M` rows are the query heads of one KV head, for each token of a work item."""
    if dependency == _DEPENDS_ON_PLAN:
        wait_for_previous_kernel()
    ALIGNMENT: tl.constexpr = get_key_alignment(BLOCK_SIZE, BLOCK_N)
    head_offset = tl.program_id(0) * (BLOCK_SIZE * HEAD_DIM)
    pairs, dims = tl.arange(0, BLOCK_M), tl.arange(0, PADDED_HEAD_DIM)[None, :]
    heads = tl.program_id(0) * QUERIES_PER_KV + pairs % QUERIES_PER_KV
    # Loop-invariant values hoisted out of this loop would spill registers.
    for item in tl.range(
        tl.program_id(1), tl.load(num_work_items), tl.num_programs(1), disable_licm=True
    ):
        fields = work_items + item * WORK_ITEM_FIELDS
        item_token, row_mask = tl.load(fields), pairs < tl.load(fields + 1) * QUERIES_PER_KV
        kv_start, kv_end, split = tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4)
        kv_range = (
            key_cache + head_offset, value_cache + head_offset,
            block_table + tl.load(fields + 5).to(tl.int64) * block_table_stride,
            kv_start, kv_end, compute_qk_scale(scale, kv_scales),
        )  # fmt: skip
        start = kv_start // ALIGNMENT * ALIGNMENT
        block_ids = load_block_ids(kv_range, start, True, BLOCK_SIZE, BLOCK_N)
        prefix_group = prefix_groups + item_token * (BLOCK_M // QUERIES_PER_KV)
        tokens = tl.load(prefix_group + pairs // QUERIES_PER_KV, row_mask, 0)
        rows = ((first_token + tokens).to(tl.int64) * (KV_HEADS * QUERIES_PER_KV) + heads)[:, None]
        if dependency == _DEPENDS_ON_QUERIES:
            wait_for_previous_kernel()
        mask = row_mask[:, None] & (dims < HEAD_DIM)
        query = tl.load(queries + rows * HEAD_DIM + dims, mask, 0.0)
        first_splits = tl.load(split_ranges + 2 * tokens)
        state = accumulate_keys(
            create_state(BLOCK_M, PADDED_HEAD_DIM), query, kv_range, block_ids, start, kv_end,
            None, True, None, KV_HEADS, BLOCK_SIZE, HEAD_DIM, BLOCK_N,
        )  # fmt: skip
        if split == UNSPLIT:
            result = normalize_output(state, heads, sinks, kv_scales)
            tl.store(output + rows * HEAD_DIM + dims, result, mask)
        else:
            split_rows = (first_splits + split) * (KV_HEADS * QUERIES_PER_KV) + heads
            tl.store(split_row_maxima + split_rows, state[0], row_mask)
            tl.store(split_exp_sums + split_rows, state[1], row_mask)
            tl.store(split_accumulators + split_rows[:, None] * HEAD_DIM + dims, state[2], mask)
    # The next kernel assumes that this kernel's completion implies the previous kernel's.
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        wait_for_previous_kernel()


@triton.jit(do_not_specialize=["kv_scales", "sinks", "first_token", "num_decode_tokens"])
def _merge_splits_kernel(
    output: tl.tensor,
    split_row_maxima: tl.tensor,
    split_exp_sums: tl.tensor,
    split_accumulators: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    split_ranges: tl.tensor,
    first_token: tl.tensor,
    num_decode_tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
) -> None:
    """Write the output of tokens with several KV splits, and zeros for padding, which has none."""
    token = tl.program_id(0)
    first_split = tl.load(split_ranges + 2 * token)
    num_splits = tl.load(split_ranges + 2 * token + 1)
    has_work = (num_splits != 1) & (first_token + token < tl.load(num_decode_tokens))
    if has_work | (token == 0):
        wait_for_previous_kernel()
    if not has_work:
        return
    # Out-of-range heads are clamped to the last head, so they need no mask.
    heads = tl.program_id(1) * _MERGE_BLOCK_HEADS + tl.arange(0, _MERGE_BLOCK_HEADS)
    heads = tl.minimum(heads, HEADS - 1)
    dims = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    row_max, exp_sum, accumulator = create_state(_MERGE_BLOCK_HEADS, PADDED_HEAD_DIM)
    for start in range(0, num_splits, _MERGE_UNROLL):
        # Unrolled, so that the loads of several splits are in flight at once.
        for offset in tl.static_range(_MERGE_UNROLL):
            mask = start + offset < num_splits
            split_rows = (first_split + start + offset) * HEADS + heads
            split_max = tl.load(split_row_maxima + split_rows, mask, INITIAL_ROW_MAX)
            split_sum = tl.load(split_exp_sums + split_rows, mask, 0.0)
            pointers = split_accumulators + split_rows[:, None] * HEAD_DIM + dims
            split_accumulator = tl.load(pointers, mask & (dims < HEAD_DIM), 0.0)
            new_max = tl.maximum(row_max, split_max)
            rescale, split_rescale = tl.exp2(row_max - new_max), tl.exp2(split_max - new_max)
            row_max, exp_sum = new_max, exp_sum * rescale + split_sum * split_rescale
            accumulator = (
                accumulator * rescale[:, None] + split_accumulator * split_rescale[:, None]
            )
    result = normalize_output((row_max, exp_sum, accumulator), heads, sinks, kv_scales)
    rows = (first_token + token).to(tl.int64) * HEADS + heads
    tl.store(output + rows[:, None] * HEAD_DIM + dims, result, dims < HEAD_DIM)

# mypy: allow-untyped-decorators
"""The grouped matmul of an MoE layer.

It computes `weights @ inputs.T`. Tensor cores need 64 rows in the left operand and can read it from
registers, so a small batch needs little padding, and MXFP4 is dequantized without shared memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..moe import CLAMPED_SWIGLU_ALPHA, MoEParams
from .activation import apply_swiglu
from .hardware import get_gpu_limits
from .mxfp4 import (
    BFLOAT16_SCALE,
    CODES_PER_WORD,
    PERMUTATION_BLOCK,
    dequantize_tile,
    get_source_columns,
    load_exponents,
    wait_for_dot,
)
from .pdl import prefetch_to_l2, supports_pdl, wait_for_previous_kernel

_SWIGLU_ALPHA = tl.constexpr(CLAMPED_SWIGLU_ALPHA)


class ExpertAssignments(NamedTuple):
    """The token-expert pairs of each expert."""

    pair_counts: Tensor  # [experts]
    pair_ids: Tensor  # [experts, tokens]; the first `pair_counts[expert]` of each row are valid
    topk_weights: Tensor  # float32 [pairs]


class ExpertTiling(NamedTuple):
    block_m: int  # token-expert pairs
    block_n: int  # weight rows
    block_k: int
    num_warps: int
    num_stages: int
    # For an expert's last tile, `block_m` may be halved up to this many times.
    tail_halvings: int = 0
    prefetch: bool = False


_FLOAT32_TILING = ExpertTiling(16, 32, 64, num_warps=4, num_stages=2)
# Keyed by an upper bound on the mean number of pairs per expert.
_TILINGS = {
    12: ExpertTiling(16, 64, 128, num_warps=4, num_stages=4),
    48: ExpertTiling(64, 128, 64, num_warps=4, num_stages=4),
    float("inf"): ExpertTiling(128, 128, 64, num_warps=4, num_stages=3, tail_halvings=1),
}
_MXFP4_TILINGS = {
    12: ExpertTiling(16, 64, 256, num_warps=4, num_stages=3),
    48: ExpertTiling(64, 128, 64, num_warps=4, num_stages=4),
    float("inf"): ExpertTiling(128, 128, 64, num_warps=4, num_stages=4, tail_halvings=2),
}


def get_padded_width(width: int) -> int:
    """Return the padded width of an input to MXFP4 weights. The padding must be finite."""
    return width + -width % int(PERMUTATION_BLOCK.value)


def select_expert_tiling(
    inputs: Tensor, is_mxfp4: bool, mean_pairs: float, deterministic: bool
) -> ExpertTiling:
    if inputs.itemsize == 4:
        return _FLOAT32_TILING
    tilings = _MXFP4_TILINGS if is_mxfp4 else _TILINGS
    key = 48 if deterministic else next(bound for bound in tilings if mean_pairs <= bound)
    tiling = tilings[key]
    stage_bytes = tiling.block_k * (2 * tiling.block_m + tiling.block_n * (1 if is_mxfp4 else 2))
    num_stages = get_gpu_limits(inputs.device).fit_stages(tiling.num_stages, stage_bytes)
    return tiling._replace(num_stages=num_stages)


def multiply_experts(
    inputs: Tensor,
    params: MoEParams,
    assignments: ExpertAssignments,
    output: Tensor | None,
    deterministic: bool,
) -> Tensor:
    """Run the gate-up projection if `output` is None, else the down projection.

    The first reads a row of `inputs` per token, and returns each pair's activations. The second
    reads a row per pair, and writes it to `output`, multiplied by the pair's routing weight.

    With MXFP4 weights, the columns of `inputs` and of the activations are padded and permuted.
    """
    gated = output is None
    weights = params.gate_up if gated else params.down
    num_experts, num_tokens = assignments.pair_ids.shape
    num_pairs, is_mxfp4 = num_tokens * params.top_k, weights.scales is not None
    values = weights.values.view(torch.int32) if is_mxfp4 else weights.values
    n, k = values.shape[1], values.shape[2] * (CODES_PER_WORD.value if is_mxfp4 else 1)
    if output is None:
        output = inputs.new_empty(num_pairs, get_padded_width(n // 2) if is_mxfp4 else n // 2)
    output_width = output.shape[-1]
    tiling = select_expert_tiling(inputs, is_mxfp4, num_pairs / num_experts, deterministic)
    max_tiles = min(num_pairs, num_pairs // tiling.block_m + num_experts)
    grid = (triton.cdiv(output_width * (1 + gated), tiling.block_n), max_tiles)
    _expert_matmul_kernel[grid](
        inputs, values, weights.scales, weights.bias, output, *assignments, num_tokens,
        num_experts, triton.next_power_of_2(num_experts), n, k, inputs.shape[1], output_width,
        gated, params.swiglu_limit, tiling.block_m, tiling.block_n, tiling.block_k,
        tiling.tail_halvings, tiling.prefetch,
        num_warps=tiling.num_warps, num_stages=tiling.num_stages, launch_pdl=supports_pdl(),
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["bias", "num_tokens"])
def _expert_matmul_kernel(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    pair_counts: tl.tensor,
    pair_ids: tl.tensor,
    topk_weights: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    INPUT_WIDTH: tl.constexpr,
    OUTPUT_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    SWIGLU_LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TAIL_HALVINGS: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    if GATED:  # The previous kernel writes the assignments.
        wait_for_previous_kernel()
    experts = tl.arange(0, PADDED_EXPERTS)
    expert_counts = tl.load(pair_counts + experts, experts < EXPERTS, 0)
    tile_counts = tl.cdiv(expert_counts, BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tl.program_id(1)
    expert = tl.sum(is_earlier.to(tl.int32))
    first_index = (tl.program_id(1) - tl.sum(tl.where(is_earlier, tile_counts, 0))) * BLOCK_M
    num_pairs = tl.sum(tl.where(experts == expert, expert_counts, 0)) - first_index
    if expert >= EXPERTS:
        return
    rows = expert.to(tl.int64) * N + _get_weight_rows(
        N, BLOCK_N, GATED, SWIGLU_LIMIT, scales is not None
    )
    if PREFETCH:
        prefetch_to_l2(values + rows * (K // CODES_PER_WORD), tl.full((BLOCK_N,), K // 2, tl.int32))
    if not GATED:
        wait_for_previous_kernel()
    tile_pair_ids = pair_ids + expert * num_tokens + first_index
    for halvings in tl.static_range(TAIL_HALVINGS + 1):
        fits = (num_pairs <= BLOCK_M >> halvings) | (halvings == 0)
        if fits & ((num_pairs > BLOCK_M >> halvings + 1) | (halvings == TAIL_HALVINGS)):
            _compute_tile(
                inputs, values, scales, bias, output, topk_weights, num_tokens, tile_pair_ids,
                num_pairs, rows, K, INPUT_WIDTH, OUTPUT_WIDTH, GATED, SWIGLU_LIMIT,
                BLOCK_M >> halvings, BLOCK_K,
            )  # fmt: skip


@triton.jit
def _get_weight_rows(
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GATED: tl.constexpr,
    SWIGLU_LIMIT: tl.constexpr,
    PERMUTED: tl.constexpr,
) -> tl.tensor:
    """Return a tile's weight rows within its expert. Out-of-range rows wrap around."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:
        # A thread accumulates rows that are 8 apart, so it gets both a gate row and its up row.
        columns, is_up = rows // 16 * 8 + rows % 8, rows // 8 % 2
        if PERMUTED:
            columns = get_source_columns(columns)
        columns %= N // 2
        rows = columns + is_up * (N // 2) if SWIGLU_LIMIT is None else 2 * columns + is_up
    return rows % N


@triton.jit
def _compute_tile(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    topk_weights: tl.tensor,
    num_tokens: tl.tensor,
    tile_pair_ids: tl.tensor,
    num_pairs: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    INPUT_WIDTH: tl.constexpr,
    OUTPUT_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    SWIGLU_LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = rows.shape[0]
    indices = tl.arange(0, BLOCK_M)
    pairs = tl.load(tile_pair_ids + tl.minimum(indices, num_pairs - 1))
    input_rows = (pairs % num_tokens if GATED else pairs).to(tl.int64)
    accumulator = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        input_tile = tl.trans(_load_tile(inputs, input_rows, step, INPUT_WIDTH, BLOCK_K))
        if scales is None:
            weight_tile = _load_tile(values, rows, step, K, BLOCK_K)
            accumulator = tl.dot(weight_tile, input_tile, accumulator, input_precision="ieee")
        else:
            words = _load_tile(values, rows, step, K // CODES_PER_WORD, BLOCK_K // CODES_PER_WORD)
            exponents = load_exponents(scales, rows, step, K, BLOCK_K)
            weight_tile = dequantize_tile(words, exponents, input_tile.dtype)
            accumulator = tl.dot(weight_tile, input_tile, accumulator, input_precision="ieee")
            accumulator = wait_for_dot(accumulator)
    if scales is not None and inputs.dtype.element_ty == tl.bfloat16:
        accumulator *= BFLOAT16_SCALE
    if bias is not None:
        accumulator += tl.load(bias + rows)[:, None].to(tl.float32)
    if GATED:
        halves = tl.permute(tl.reshape(accumulator, BLOCK_N // 16, 2, 8, BLOCK_M), 0, 2, 3, 1)
        gate, up = tl.split(tl.reshape(halves, BLOCK_N // 2, BLOCK_M, 2))
        accumulator = _apply_activation(gate, up, SWIGLU_LIMIT)
    else:
        accumulator *= tl.load(topk_weights + pairs)[None, :]
    result = tl.trans(accumulator.to(output.dtype.element_ty))
    columns = (tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    mask = (indices < num_pairs)[:, None] & (columns < OUTPUT_WIDTH)
    tl.store(output + pairs.to(tl.int64)[:, None] * OUTPUT_WIDTH + columns, result, mask)


@triton.jit
def _load_tile(
    matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = (tl.arange(0, BLOCK) + step * BLOCK)[None, :]
    mask = None if WIDTH % BLOCK == 0 else columns < WIDTH
    return tl.load(matrix + rows[:, None] * WIDTH + columns, mask, None if mask is None else 0)


@triton.jit
def _apply_activation(gate: tl.tensor, up: tl.tensor, SWIGLU_LIMIT: tl.constexpr) -> tl.tensor:
    if SWIGLU_LIMIT is None:
        result = apply_swiglu(gate, up)
    else:
        gate = tl.minimum(gate, SWIGLU_LIMIT, tl.PropagateNan.ALL)
        result = (
            gate
            * tl.sigmoid(gate * _SWIGLU_ALPHA)
            * (tl.clamp(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
        )
    return result

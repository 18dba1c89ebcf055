# mypy: allow-untyped-decorators
"""A matmul for very few rows (GEMV), with an optional fused RMS norm, SwiGLU or residual addition.

It is bound by memory bandwidth, so it uses no tensor cores, and each program can afford to
recompute its row's norm. Rows after the first read the weight from the L2 cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from .activation import apply_swiglu
from .pdl import supports_pdl, wait_for_previous_kernel

# Each row rereads the weight from the L2 cache, which soon costs more than the lower launch latency
# saves. These limits admit one row of any K, a few rows of small K, and the small N of a router.
_MAX_INPUT_ELEMENTS, _MAX_ROWS, _MAX_SMALL_N_PRODUCTS = 4096, 4, 1 << 23

# 512 programs with two such tiles in flight each saturate an H100's memory bandwidth. A BLOCK_K
# below 1,024 would not occupy all threads, and the inputs would pass through shared memory.
_TILE_ELEMENTS = 4096
_SMALL_N = 2048
# Below this BLOCK_K, BLOCK_N grows to keep the tile at `_TILE_ELEMENTS`.
_MIN_BLOCK_K = 512
_ELEMENTS_PER_LOAD = tl.constexpr(8)


class FusedMatvec:
    """Implements `FusedLinearKernels`."""

    def norm_linear(
        self,
        residual: Tensor,
        norm_weight: Tensor,
        eps: float,
        weight: Tensor,
        bias: Tensor | None,
        gated: bool,
    ) -> Tensor:
        output = norm_weight.new_empty(len(residual), len(weight) // (2 if gated else 1))
        return matvec(residual, weight, bias, output, norm_weight=norm_weight, eps=eps, gated=gated)

    def linear_add(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor
    ) -> None:
        matvec(inputs, weight, bias, residual, accumulate=True)


def prefers_matvec(inputs: Tensor, n: int | None = None) -> bool:
    """Whether `matvec` is faster than cuBLAS for `inputs`; if `n` is None, for any output width."""
    m, k = inputs.shape
    if n is not None and n <= k // 16 and m * n * k <= _MAX_SMALL_N_PRODUCTS:
        return True
    return m <= min(max(1, _MAX_INPUT_ELEMENTS // k), _MAX_ROWS)


def select_matvec_tiling(n: int, k: int) -> tuple[int, int]:
    """Return `BLOCK_N` and `BLOCK_K` for a weight of shape [`n`, `k`]."""
    block_n = 2 if n < _SMALL_N else 4
    block_k = min(_TILE_ELEMENTS // block_n, triton.next_power_of_2(max(16, k)))
    return (_TILE_ELEMENTS // block_k if block_k < _MIN_BLOCK_K else block_n), block_k


def matvec(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    accumulate: bool = False,
) -> Tensor:
    """Write `inputs @ weight.T + bias` to `output`, or add it if `accumulate`.

    With `norm_weight`, `inputs` are RMS-normalized first. If `gated`, `silu_and_mul` follows.
    """
    (m, output_width), (n, k) = output.shape, weight.shape
    block_n, block_k = select_matvec_tiling(n, k)
    _matvec_kernel[(m, triton.cdiv(n, block_n))](
        inputs, norm_weight, eps, weight, bias, output,
        output_width, k, block_n, block_k, gated, accumulate, launch_pdl=supports_pdl(),
    )  # fmt: skip
    return output


@triton.jit
def _matvec_kernel(
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """`N` is the output width. If `GATED`, `weight` has 2 * `N` rows."""
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Out-of-range rows wrap around and are not stored. Each gate row is adjacent to its up row.
    rows = rows // 2 % N + rows % 2 * N if GATED else rows % N
    offsets_k = tl.arange(0, BLOCK_K)[None, :]
    weight_pointers = weight + rows.to(tl.int64)[:, None] * K + offsets_k
    # Weights bypass the L1 cache, so that they do not evict the inputs.
    tile = tl.load(weight_pointers, offsets_k < K, 0.0, cache_modifier=".cg")
    wait_for_previous_kernel()

    input_pointers = inputs + tl.program_id(0) * K + offsets_k
    accumulator = tl.zeros((BLOCK_N, BLOCK_K // _ELEMENTS_PER_LOAD), tl.float32)
    square_sums = tl.zeros((1, BLOCK_K // _ELEMENTS_PER_LOAD), tl.float32)
    for start in range(0, K, BLOCK_K):
        next_tile = tl.load(
            weight_pointers + start + BLOCK_K, offsets_k + start + BLOCK_K < K, 0.0,
            cache_modifier=".cg",
        )  # fmt: skip
        values = tl.load(input_pointers + start, offsets_k + start < K, 0.0).to(tl.float32)
        if norm_weight is not None:
            square_sums += _reduce_within_threads(values * values)
            norm_tile = tl.load(norm_weight + offsets_k + start, offsets_k + start < K, 0.0)
            values *= norm_tile.to(tl.float32)
        accumulator += _reduce_within_threads(tile.to(tl.float32) * values)
        tile = next_tile
    result = tl.sum(accumulator, 1)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(square_sums) / K + eps)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)

    if GATED:
        gate, up = tl.split(tl.reshape(result, BLOCK_N // 2, 2))
        result = apply_swiglu(gate, up)
    columns = tl.program_id(1) * result.shape[0] + tl.arange(0, result.shape[0])
    output_pointers = output + tl.program_id(0) * N + columns
    if ACCUMULATE:
        result += tl.load(output_pointers, columns < N)
    tl.store(output_pointers, result, columns < N)


@triton.jit
def _reduce_within_threads(values: tl.tensor) -> tl.tensor:
    """Sum each vectorized load's elements. It saves registers, so all programs fit in one wave."""
    ROWS: tl.constexpr = values.shape[0]
    LOADS: tl.constexpr = values.shape[1] // _ELEMENTS_PER_LOAD
    return tl.sum(tl.reshape(values, ROWS, LOADS, _ELEMENTS_PER_LOAD), 2)

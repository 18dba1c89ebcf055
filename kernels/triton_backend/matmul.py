# mypy: allow-untyped-decorators
"""A batch-invariant matmul: its tile sizes, and so its reduction order, depend only on N."""

import triton
import triton.language as tl
from torch import Tensor

# With few rows, a smaller N needs small tiles to occupy every SM.
_MIN_LARGE_TILE_N = 8192
# The number of row tiles that run together and share each weight tile in the L2 cache.
_GROUP_SIZE_M = tl.constexpr(8)


def select_matmul_tiling(n: int, itemsize: int) -> tuple[int, int]:
    """Return `BLOCK_MN` and `BLOCK_K`."""
    if itemsize == 4:
        return 32, 32
    return (128, 64) if n >= _MIN_LARGE_TILE_N else (64, 128)


def batch_invariant_matmul(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor
) -> Tensor:
    m, (n, k) = len(inputs), weight.shape
    block_mn, block_k = select_matmul_tiling(n, inputs.itemsize)
    _matmul_kernel[(triton.cdiv(m, block_mn) * triton.cdiv(n, block_mn),)](
        inputs, weight, bias, output, m, n, k, block_mn, block_k, num_stages=3
    )
    return output


@triton.jit(do_not_specialize=["M"])
def _matmul_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_MN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    num_tiles_m, num_tiles_n = tl.cdiv(M, BLOCK_MN), tl.cdiv(N, BLOCK_MN)
    pid = tl.program_id(0)
    tile_m, tile_n = tl.swizzle2d(
        pid // num_tiles_n, pid % num_tiles_n, num_tiles_m, num_tiles_n, _GROUP_SIZE_M
    )
    rows = (tile_m.to(tl.int64) * BLOCK_MN + tl.arange(0, BLOCK_MN))[:, None]
    columns = (tile_n.to(tl.int64) * BLOCK_MN + tl.arange(0, BLOCK_MN))[None, :]
    accumulator = tl.zeros((BLOCK_MN, BLOCK_MN), tl.float32)
    for start in range(0, K, BLOCK_K):
        offsets_k = start + tl.arange(0, BLOCK_K)
        input_k, weight_k = offsets_k[None, :], offsets_k[:, None]
        input_tile = tl.load(inputs + rows * K + input_k, (rows < M) & (input_k < K), 0.0)
        weight_tile = tl.load(weight + columns * K + weight_k, (columns < N) & (weight_k < K), 0.0)
        accumulator = tl.dot(input_tile, weight_tile, accumulator, input_precision="ieee")
    if bias is not None:
        accumulator += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)
    tl.store(output + rows * N + columns, accumulator, (rows < M) & (columns < N))

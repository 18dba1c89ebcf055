# mypy: allow-untyped-decorators
"""The SwiGLU activation."""

import triton
import triton.language as tl
from torch import Tensor

from .pdl import supports_pdl, wait_for_previous_kernel

_BLOCK_N = 1024


def silu_and_mul(gate_up: Tensor) -> Tensor:
    num_tokens, n = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(num_tokens, n)
    _silu_and_mul_kernel[(num_tokens * triton.cdiv(n, _BLOCK_N),)](
        gate_up, output, n, _BLOCK_N, launch_pdl=supports_pdl()
    )
    return output


@triton.jit
def _silu_and_mul_kernel(
    gate_up: tl.tensor, output: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    wait_for_previous_kernel()
    token = (tl.program_id(0) // tl.cdiv(N, BLOCK_N)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < N
    gate = tl.load(gate_up + token * 2 * N + columns, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * N + columns, mask, 0.0).to(tl.float32)
    tl.store(output + token * N + columns, apply_swiglu(gate, up), mask)


@triton.jit
def apply_swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up

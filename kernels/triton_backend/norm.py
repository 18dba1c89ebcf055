# mypy: allow-untyped-decorators
"""Fused residual addition and RMS norm, with one program per token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .pdl import supports_pdl, wait_for_previous_kernel


def add_rms_norm(update: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    num_tokens, hidden_size = residual.shape
    output = torch.empty_like(residual, dtype=weight.dtype)
    block_n = triton.next_power_of_2(hidden_size)
    num_updates = 0 if update is None else update.numel() // residual.numel()
    _add_rms_norm_kernel[(num_tokens,)](
        update, residual, weight, output, eps, num_updates, hidden_size, block_n,
        num_warps=min(16, max(1, block_n // 512)), launch_pdl=supports_pdl(),
    )  # fmt: skip
    return output


@triton.jit
def _add_rms_norm_kernel(
    updates: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: tl.tensor,
    NUM_UPDATES: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_N)
    mask = columns < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + columns
    norm_weight = tl.load(weight + columns, mask).to(tl.float32)
    wait_for_previous_kernel()
    values = tl.load(residual + offsets, mask, 0.0)
    for index in tl.static_range(NUM_UPDATES):
        update = updates + tl.num_programs(0).to(tl.int64) * (index * HIDDEN_SIZE)
        values += tl.load(update + offsets, mask, 0.0).to(tl.float32)
    if NUM_UPDATES:
        tl.store(residual + offsets, values, mask)
    rms_scale = tl.rsqrt(tl.sum(values * values) / HIDDEN_SIZE + eps)
    tl.store(output + offsets, values * rms_scale * norm_weight, mask)

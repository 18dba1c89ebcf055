"""The gated activations of an MLP."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..moe import CLAMPED_SWIGLU_ALPHA


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return silu(gate).mul_(up)


def silu_and_mul_per_token(gate_up: Tensor) -> Tensor:
    """The vectorized loop and its scalar tail round differently, and batch size moves the tail."""
    return torch.cat([silu_and_mul(row) for row in torch.split(gate_up, 1)])


def clamped_swiglu(gate_up: Tensor, limit: float) -> Tensor:
    """The activation of gpt-oss, whose gate and up columns are interleaved."""
    gate, up = gate_up[:, 0::2].clamp(max=limit), gate_up[:, 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(CLAMPED_SWIGLU_ALPHA * gate) * (up + 1)

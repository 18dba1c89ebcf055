"""Rotary position embedding (RoPE), with linear, Llama 3 and YaRN scaling."""

import math

import torch
from torch import Tensor

from ..config import RopeConfig


class RotaryEmbedding:
    """The rotations of the first `max_positions` positions, shared by all attention layers.

    `PagedAttention.rope_and_cache` applies `cos_sin_cache`, fused with the KV cache write.
    """

    def __init__(
        self, config: RopeConfig, head_dim: int, max_positions: int, device: torch.device
    ) -> None:
        self.cos_sin_cache = build_cos_sin_cache(config, head_dim, max_positions, device)
        # A rotation mixes two elements, so it grows a head's largest magnitude by at most this.
        self.max_amplification = 2**0.5 * config.attention_factor


def build_cos_sin_cache(
    config: RopeConfig, head_dim: int, max_positions: int, device: torch.device
) -> Tensor:
    """Return float32 [positions, head dim]: the cosines, then the sines."""
    inv_freq = 1 / config.rope_theta ** (torch.arange(0, head_dim, 2) / head_dim)
    extrapolation = _compute_extrapolation_weights(config, inv_freq)
    inv_freq = inv_freq / config.factor * (1 - extrapolation) + inv_freq * extrapolation
    angles = torch.arange(max_positions, device=device)[:, None] * inv_freq.to(device)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(config.attention_factor)


def _compute_extrapolation_weights(config: RopeConfig, inv_freq: Tensor) -> Tensor:
    """Return 0 for low frequencies, which are divided by `factor`, up to 1 for unscaled ones."""
    # The number of full rotations over the original context, at a frequency of 1.
    num_rotations = config.original_max_position_embeddings / (2 * math.pi)
    if config.rope_type == "llama3":
        low, high = config.low_freq_factor, config.high_freq_factor
        return _compute_linear_ramp(num_rotations * inv_freq, low, high)
    if config.rope_type == "yarn":
        num_pairs = len(inv_freq)
        low, high = (
            num_pairs * math.log(num_rotations / beta, config.rope_theta)
            for beta in (config.beta_fast, config.beta_slow)
        )
        if config.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * num_pairs - 1)
        return 1 - _compute_linear_ramp(torch.arange(num_pairs), low, high)
    return torch.zeros(())


def _compute_linear_ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low or 0.001)).clamp(0, 1)

# mypy: allow-untyped-decorators
"""The sampling noise of `kernels.noise`, computed from the same random bits."""

import triton
import triton.language as tl

from ..noise import MURMUR_MULTIPLIERS, SPLITMIX_INCREMENT, SPLITMIX_MULTIPLIERS

_SPLITMIX_INCREMENT = tl.constexpr(SPLITMIX_INCREMENT)
_SPLITMIX_MULTIPLIER_1, _SPLITMIX_MULTIPLIER_2 = map(tl.constexpr, SPLITMIX_MULTIPLIERS)
_MURMUR_MULTIPLIER_1, _MURMUR_MULTIPLIER_2 = map(tl.constexpr, MURMUR_MULTIPLIERS)


@triton.jit
def compute_noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    seed_hash = _mix_uint64(seed.to(tl.uint64))
    return _mix_uint64(seed_hash + position.to(tl.uint64) * _SPLITMIX_INCREMENT)


@triton.jit
def generate_exponential_noise(key: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    bits = _mix_uint32(token_ids.to(tl.uint32) ^ key.to(tl.uint32))
    bits = _mix_uint32(bits ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its Taylor series where computing 1 - u would lose the precision of u.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))


@triton.jit
def _mix_uint64(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 30) * _SPLITMIX_MULTIPLIER_1
    bits = (bits ^ bits >> 27) * _SPLITMIX_MULTIPLIER_2
    return bits ^ bits >> 31


@triton.jit
def _mix_uint32(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 16) * _MURMUR_MULTIPLIER_1
    bits = (bits ^ bits >> 13) * _MURMUR_MULTIPLIER_2
    return bits ^ bits >> 16

"""The definition of the sampling noise, a counter-based function of (seed, position, token id).

The sampled token is the argmax of probability / exponential noise. This is the Gumbel-max trick
with one logarithm fewer.

The seed and the position hash to a 64-bit key. One half of the key is XORed in before each of two
32-bit mixing rounds over the token id, so that no row's noise is a permutation of another's.
"""

import numpy as np
from numpy.typing import NDArray

# The constants of SplitMix64, and of MurmurHash3's 32-bit finalizer.
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
MURMUR_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


def generate_exponential_noise(
    seed: int, position: int, token_ids: NDArray[np.intp]
) -> NDArray[np.float32]:
    key = _mix_uint64(_mix_uint64(seed % 2**64) + position * SPLITMIX_INCREMENT)
    bits = _mix_uint32(token_ids.astype(np.uint32) ^ np.uint32(key % 2**32))
    bits = _mix_uint32(bits ^ np.uint32(key >> 32))
    # Rare tokens are sampled when the uniform is near 0, where float32 has the most resolution.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    noise: NDArray[np.float32] = -np.log1p(-uniform)
    return noise


def _mix_uint64(bits: int) -> int:
    bits %= 2**64
    bits = (bits ^ bits >> 30) * SPLITMIX_MULTIPLIERS[0] % 2**64
    bits = (bits ^ bits >> 27) * SPLITMIX_MULTIPLIERS[1] % 2**64
    return bits ^ bits >> 31


def _mix_uint32(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Mix `bits` in place."""
    bits ^= bits >> np.uint32(16)
    bits *= np.uint32(MURMUR_MULTIPLIERS[0])
    bits ^= bits >> np.uint32(13)
    bits *= np.uint32(MURMUR_MULTIPLIERS[1])
    bits ^= bits >> np.uint32(16)
    return bits

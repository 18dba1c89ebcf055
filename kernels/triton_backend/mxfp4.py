# mypy: allow-untyped-decorators
"""Dequantizes MXFP4 weights in registers, as the left operand of a dot product.

A tensor core gives each of four threads two adjacent columns out of every eight. Unpacking is
cheapest when a thread instead reads whole 32-bit words and converts two codes at once. So the
weights keep the checkpoint's layout, and the activations are stored with their columns permuted
to match, in blocks of `PERMUTATION_BLOCK`.
"""

import triton
import triton.language as tl

from ..moe import MXFP4_GROUP_SIZE
from .pdl import supports_pdl

PERMUTATION_BLOCK = tl.constexpr(64)
CODES_PER_WORD = tl.constexpr(8)
_GROUP_SIZE = tl.constexpr(MXFP4_GROUP_SIZE)
# Dequantized bfloat16 weights are too small by this factor, which the caller applies to the sum.
BFLOAT16_SCALE = tl.constexpr(2.0**64)
# The sign bit, the two lowest exponent bits and the highest mantissa bit of two bfloat16 values.
_E2M1_BITS = tl.constexpr(0x81C081C0)


@triton.jit
def get_source_columns(columns: tl.tensor) -> tl.tensor:
    """Return the original column that is stored at each of the permuted `columns`."""
    half, thread, pair, word = columns % 2, columns // 2 % 4, columns // 8 % 4, columns // 32 % 2
    block_start = columns // PERMUTATION_BLOCK * PERMUTATION_BLOCK
    return block_start + thread * 16 + word * 8 + half * 4 + pair


@triton.jit
def load_exponents(
    scales: tl.tensor, rows: tl.tensor, step: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load the exponent of each word of `rows` in the `step`-th tile of `BLOCK_K` columns.

    Triton does not pipeline loads below four bytes, so this loads the aligned word of each scale.
    """
    N: tl.constexpr = rows.shape[0]
    ROW_GROUPS: tl.constexpr = K // _GROUP_SIZE
    # If a row has an even number of scales, two adjacent scales lie in the same word.
    SCALES_PER_LOAD: tl.constexpr = 2 - ROW_GROUPS % 2
    LOADS: tl.constexpr = BLOCK_K // _GROUP_SIZE // SCALES_PER_LOAD
    WORDS_PER_GROUP: tl.constexpr = _GROUP_SIZE // CODES_PER_WORD
    first_group, groups = (
        step * LOADS * SCALES_PER_LOAD,
        tl.arange(0, LOADS)[None, :] * SCALES_PER_LOAD,
    )
    offsets = (rows[:, None] * ROW_GROUPS + groups + first_group).to(tl.uint32)
    mask = None if K % BLOCK_K == 0 else groups < ROW_GROUPS - first_group
    scale_words = tl.load(
        scales.to(tl.pointer_type(tl.uint32)) + offsets // 4, mask, None if mask is None else 0
    )
    shifts = tl.arange(0, SCALES_PER_LOAD * WORDS_PER_GROUP) // WORDS_PER_GROUP * 8
    # Not derived from `offsets`: Triton would convert that between two layouts in every step.
    byte_indices = (rows[:, None] % 4 * ROW_GROUPS + groups + first_group).to(tl.uint32) % 4
    exponents = (scale_words >> byte_indices * 8)[:, :, None] >> shifts[None, None, :] & 0xFF
    return tl.reshape(exponents, N, BLOCK_K // CODES_PER_WORD)


@triton.jit
def dequantize_tile(words: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert `words` and their `exponents`, both [N, K / 8], to permuted weights [N, K]."""
    N: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * CODES_PER_WORD
    # As bfloat16 bits, a code is 2 ** -126 times its value. A factor that undoes this and applies
    # the group's scale would overflow, so `BFLOAT16_SCALE` is left out of it.
    factors = tl.minimum(exponents.to(tl.uint32) + (126 - 64), 255) * 0x00800080
    pair = tl.arange(0, 4)[None, None, :]
    codes = words.to(tl.uint32)[:, :, None] >> pair // 2 * 8 & 0x000F000F << pair % 2 * 4
    # The product copies the code in either half of the word to that half's bits 12-15 and 6-9.
    pairs = codes * (0x1040 >> pair % 2 * 4) & _E2M1_BITS
    pairs, factors = (
        _permute_pairs(pairs),
        _permute_pairs(factors[:, :, None].broadcast_to(pairs.shape)),
    )
    if DTYPE.is_bf16():
        # Adding -0 makes this a multiplication, which bfloat16 lacks before sm_90.
        products = tl.inline_asm_elementwise(
            "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }",
            "=r,r,r", [pairs, factors], tl.uint32, True, 1,
        )  # fmt: skip
        weights = _split_halves(products)
    else:
        products = _split_halves(pairs).to(tl.float32) * _split_halves(factors).to(tl.float32)
        weights = (products * BFLOAT16_SCALE).to(DTYPE)
    return tl.reshape(weights, N, K)


@triton.jit
def _permute_pairs(pairs: tl.tensor) -> tl.tensor:
    """Permute [row, block, thread, word, pair] to [row, block, word, pair, thread]; flatten."""
    N: tl.constexpr = pairs.shape[0]
    WORDS: tl.constexpr = pairs.shape[1]
    return tl.reshape(tl.permute(tl.reshape(pairs, N, WORDS // 8, 4, 8), 0, 1, 3, 2), N, WORDS * 4)


@triton.jit
def _split_halves(words: tl.tensor) -> tl.tensor:
    halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return halves.to(tl.bfloat16, bitcast=True)


@triton.jit
def wait_for_dot(accumulator: tl.tensor) -> tl.tensor:
    """Wait for a dot product. This is required if its left operand is computed in a loop.

    Otherwise Triton 3.6 and 3.7 let the next iteration overwrite registers that the asynchronous
    `wgmma` still reads (triton-lang/triton#9433). Any use of the result makes Triton wait for it.
    """
    if supports_pdl():
        accumulator = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=f,f", [accumulator], tl.float32, True, 1
        )
    return accumulator

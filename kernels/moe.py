"""The parameters of the mixture-of-experts (MoE) kernels."""

from typing import NamedTuple

from torch import Tensor

MXFP4_GROUP_SIZE = 32
CLAMPED_SWIGLU_ALPHA = 1.702


class ExpertWeights(NamedTuple):
    """One projection's weights, stacked over the experts. All tensors are contiguous.

    With `scales`, the format is MXFP4: each byte of `values` packs two E2M1 values, low nibble
    first, and each group of 32 values is multiplied by 2 ** (scale - 127).
    """

    values: Tensor  # [experts, out, in], or uint8 [experts, out, in / 2]
    scales: Tensor | None = None  # uint8 [experts, out, in / 32]
    bias: Tensor | None = None  # [experts, out]


class MoEParams(NamedTuple):
    """One MoE layer's expert weights and routing options.

    Without `swiglu_limit`, `gate_up` has all gate rows before the up rows, and the activation is
    silu(gate) * up. With it, as in gpt-oss, gate and up rows are interleaved, both are clamped, and
    the activation is gate * sigmoid(1.702 * gate) * (up + 1).

    The routing softmax is over a token's `top_k` experts if `renormalize`, else over all experts.
    """

    gate_up: ExpertWeights
    down: ExpertWeights
    top_k: int
    renormalize: bool
    swiglu_limit: float | None = None

"""The inputs and outputs of the sampling kernel."""

from typing import NamedTuple

from torch import Tensor

# Positive temperatures are clamped to at least this, so that their reciprocal is finite.
MIN_TEMPERATURE = 1e-30


class SamplingTensors(NamedTuple):
    """The sampling parameters of each sequence slot.

    The filters apply in field order, and keep every logit that ties with a kept one.
    """

    temperature: Tensor  # float32 [sequence slots]; 0 is greedy
    top_k: Tensor  # int32; 0 or less disables it
    top_p: Tensor  # float32; 1 disables it
    min_p: Tensor  # float32; 0 disables it
    seed: Tensor  # int64


class SampledTokens(NamedTuple):
    """The result for each row of logits.

    It is (-1, 0, 0) for padding, and for a row with NaN, +inf or no finite logit.
    """

    tokens: Tensor  # int32 [rows]
    logprobs: Tensor  # float32; after temperature and filters, so 0 for a greedy row
    cutoffs: Tensor  # float32; the minimum logit that the filters kept, or -inf without filters

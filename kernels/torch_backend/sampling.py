"""Sampling with temperature, top-k, top-p and min-p, one row at a time in NumPy."""

import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..noise import generate_exponential_noise
from ..sampling import MIN_TEMPERATURE, SampledTokens, SamplingTensors

# The log of the noise has a smaller range than this, so a token whose scaled logit is further
# below the maximum is never sampled.
_MAX_LOGIT_GAP = 27


def sample_tokens(
    logits: Tensor,
    params: SamplingTensors,
    sequence_slots: Tensor,
    positions: Tensor,
    out: SampledTokens,
) -> None:
    tokens, logprobs, cutoffs = (tensor.numpy() for tensor in out)
    param_arrays = [tensor.numpy() for tensor in params]
    rows = zip(logits.numpy(), sequence_slots.tolist(), positions.tolist(), strict=True)
    for row, (row_logits, slot, position) in enumerate(rows):
        row_params = (array[slot].item() for array in param_arrays)
        result = _sample_row(row_logits, position, *row_params) if slot else (-1, 0.0, 0.0)
        tokens[row], logprobs[row], cutoffs[row] = result


@np.errstate(over="ignore")  # A scaled logit that overflows to -inf correctly gets weight 0.
def _sample_row(
    logits: NDArray[np.float32],
    position: int,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
) -> tuple[int, float, float]:
    """Return one row of `SampledTokens`."""
    greedy_token = int(logits.argmax())
    max_logit = logits[greedy_token]
    if not math.isfinite(max_logit):
        return -1, 0.0, 0.0
    if temperature == 0:
        return greedy_token, 0.0, -math.inf
    temperature = max(temperature, MIN_TEMPERATURE)
    cutoff = _find_cutoff(logits, max_logit, temperature, top_k, top_p, min_p)
    threshold = max(cutoff, float(max_logit) - _MAX_LOGIT_GAP * temperature)
    candidates = np.flatnonzero(logits >= threshold)
    scaled_logits = (logits[candidates] - max_logit) / temperature
    weights = np.exp(scaled_logits)
    index = (weights / generate_exponential_noise(seed, position, candidates)).argmax()
    return candidates[index], scaled_logits[index] - math.log(weights.sum()), cutoff


def _find_cutoff(
    logits: NDArray[np.float32],
    max_logit: float,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> float:
    """Return the minimum logit that the filters keep, or -inf if all of them are disabled."""
    has_top_k = 0 < top_k < len(logits)
    if not (has_top_k or top_p < 1 or min_p > 0):
        return -math.inf
    if has_top_k:
        logits = logits[logits >= np.partition(logits, -top_k)[-top_k]]
    weights = np.exp((logits - max_logit) / temperature)
    keep_mask = (weights >= min_p) & (logits > -np.inf)
    if top_p < 1:
        exp_sum = weights.sum(dtype=np.float64)
        # Smaller weights sum to less than the mass that top-p excludes, so they are not sorted.
        keep_mask &= weights >= min(1, (1 - top_p) * exp_sum / len(weights))
        sorted_logits = np.sort(logits[keep_mask])[::-1]
        cumulative = np.exp((sorted_logits - max_logit) / temperature).cumsum(dtype=np.float64)
        return float(sorted_logits[cumulative[:-1].searchsorted(top_p * exp_sum)])
    return float(logits[keep_mask].min())

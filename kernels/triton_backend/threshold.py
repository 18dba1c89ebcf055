# mypy: allow-untyped-decorators
"""Finds the top-k or top-p threshold of a row of logits by a pivot search, without sorting."""

import triton
import triton.language as tl

SEGMENT_SIZE = tl.constexpr(32)
TILE_SEGMENTS = tl.constexpr(64)
FLOAT32_MIN = tl.constexpr(-3.4028234663852886e38)
# Triton's comprehensions do not accept `range`, so `find_threshold` lists the indices literally.
_NUM_PIVOTS = tl.constexpr(8)
# Enough for the whole float32 range; real logits need fewer than ten.
_MAX_ITERATIONS = tl.constexpr(128)

# (values, length, segment_ids, num_segments): a row that is read in segments of `SEGMENT_SIZE`.
# `segment_ids` lists the segments to read, or is None for all of them.
SegmentedRow = tuple[tl.tensor, tl.tensor, tl.tensor | None, tl.tensor]


@triton.jit
def load_segments(row: "SegmentedRow", first_segment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return `TILE_SEGMENTS` segments' values, which are -inf out of range, and their indices."""
    values, length, segment_ids, num_segments = row
    segments = first_segment + tl.arange(0, TILE_SEGMENTS)
    mask = segments < num_segments
    if segment_ids is not None:
        segments = tl.load(segment_ids + segments, mask, 0)
    indices = segments[:, None] * SEGMENT_SIZE + tl.arange(0, SEGMENT_SIZE)[None, :]
    return tl.load(values + indices, mask[:, None] & (indices < length), -float("inf")), indices


@triton.jit
def compute_weights(
    logits: tl.tensor, row_max: tl.tensor, inverse_temperature_log2: tl.tensor
) -> tl.tensor:
    """Return unnormalized probabilities, which are all 1 if `inverse_temperature_log2` is 0."""
    return tl.exp2(tl.maximum(logits - row_max, FLOAT32_MIN) * inverse_temperature_log2)


@triton.jit
def find_threshold(
    row: "SegmentedRow",
    threshold: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature_log2: tl.tensor,
    target_mass: tl.tensor,
) -> tl.tensor:
    """Raise `threshold` as far as the weights of the values at or above it sum to `target_mass`.

    Each iteration sums the weights above several pivots and keeps the interval that contains the
    result, until that interval has only one distinct value.
    """
    low, high, upper_bound, iteration = threshold, row_max, float("inf"), 0
    while (low < high) & (iteration < _MAX_ITERATIONS):
        step = high / _NUM_PIVOTS - low / _NUM_PIVOTS
        pivots = [high - step * index for index in (0, 1, 2, 3, 4, 5, 6, 7)]
        zeros = tl.zeros((TILE_SEGMENTS, SEGMENT_SIZE), tl.float32)
        masses = [zeros for _ in pivots]
        minima, maxima = zeros + high, zeros + low
        for first_segment in tl.range(0, row[3], TILE_SEGMENTS, num_stages=3):
            values = load_segments(row, first_segment)[0]
            weights = compute_weights(values, row_max, inverse_temperature_log2)
            masses = [
                tl.where(values >= pivots[index], masses[index] + weights, masses[index])
                for index in (0, 1, 2, 3, 4, 5, 6, 7)
            ]
            minima = tl.where(values >= threshold, tl.minimum(minima, values), minima)
            maxima = tl.where(values < upper_bound, tl.maximum(maxima, values), maxima)
        for index in tl.static_range(_NUM_PIVOTS):
            meets_target = tl.sum(masses[index]) >= target_mass
            threshold = tl.where(meets_target, tl.maximum(threshold, pivots[index]), threshold)
            upper_bound = tl.where(
                meets_target, upper_bound, tl.minimum(upper_bound, pivots[index])
            )
        low, high = tl.maximum(tl.min(minima), threshold), tl.minimum(tl.max(maxima), upper_bound)
        iteration += 1
    return threshold

# mypy: allow-untyped-decorators
"""Sampling in two launches: one program reduces each block of a row, then one samples the row.

Without filters, the block reductions already contain the sampled token. With filters, the first
kernel stores the maximum logit of each segment. These maxima give a lower bound on the threshold,
so the search rereads only the segments that can contain a kept token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..sampling import MIN_TEMPERATURE, SampledTokens, SamplingTensors
from .noise import compute_noise_key, generate_exponential_noise
from .online_softmax import LOG2_E
from .threshold import (
    FLOAT32_MIN,
    SEGMENT_SIZE,
    TILE_SEGMENTS,
    SegmentedRow,
    compute_weights,
    find_threshold,
    load_segments,
)

_BLOCK_SEGMENTS = tl.constexpr(128)
_MIN_TEMPERATURE = tl.constexpr(MIN_TEMPERATURE)
_UNALIGNED_INPUTS = [*SamplingTensors._fields, "sequence_slots", "positions"]


def sample_tokens(
    logits: Tensor,
    params: SamplingTensors,
    sequence_slots: Tensor,
    positions: Tensor,
    out: SampledTokens,
) -> None:
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, _BLOCK_SEGMENTS.value * SEGMENT_SIZE.value)
    # Each block's maximum logit, then its exp_sum and its best score relative to that maximum.
    block_stats = logits.new_empty(num_rows, num_blocks, 3)
    block_tokens = sequence_slots.new_empty(num_rows, num_blocks)
    segment_maxima = logits.new_empty(num_rows, num_blocks * _BLOCK_SEGMENTS.value)
    segment_ids = torch.empty_like(segment_maxima, dtype=torch.int32)
    inputs = (logits, *params, sequence_slots, positions, block_stats, block_tokens, segment_maxima)
    _reduce_blocks_kernel[(num_rows * num_blocks,)](*inputs, vocab_size, num_blocks, num_warps=8)
    _sample_kernel[(num_rows,)](
        *inputs, segment_ids, *out, vocab_size, num_blocks, triton.next_power_of_2(num_blocks),
        num_warps=16,
    )  # fmt: skip


@triton.jit
def _load_params(
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    slot: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    row_temperature, k = tl.load(temperature + slot), tl.load(top_k + slot)
    p, row_min_p = tl.load(top_p + slot), tl.load(min_p + slot)
    k = tl.where(k < VOCAB_SIZE, k, 0)
    is_greedy = row_temperature == 0
    is_filtered = ~is_greedy & ((k > 0) | (p < 1) | (row_min_p > 0))
    row_temperature = tl.where(is_greedy, 1.0, tl.maximum(row_temperature, _MIN_TEMPERATURE))
    return is_greedy, is_filtered, LOG2_E / row_temperature, k, p, row_min_p


@triton.jit
def _find_best_token(scores: tl.tensor, token_ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the maximum score, and the lowest token id that has it."""
    max_score = tl.max(scores)
    return max_score, tl.min(tl.where(scores == max_score, token_ids, 2**31 - 1))


@triton.jit(do_not_specialize=_UNALIGNED_INPUTS)
def _reduce_blocks_kernel(
    logits: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seed: tl.tensor,
    sequence_slots: tl.tensor,
    positions: tl.tensor,
    block_stats: tl.tensor,
    block_tokens: tl.tensor,
    segment_maxima: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    pid = tl.program_id(0)
    row, block = (pid // BLOCKS).to(tl.int64), pid % BLOCKS
    slot = tl.load(sequence_slots + row)
    if slot == 0:
        return
    segments = block * _BLOCK_SEGMENTS + tl.arange(0, _BLOCK_SEGMENTS)
    token_ids = segments[:, None] * SEGMENT_SIZE + tl.arange(0, SEGMENT_SIZE)[None, :]
    values = tl.load(logits + row * VOCAB_SIZE + token_ids, token_ids < VOCAB_SIZE, -float("inf"))
    is_greedy, is_filtered, inverse_temperature_log2, _, _, _ = _load_params(
        temperature, top_k, top_p, min_p, slot, VOCAB_SIZE
    )
    values = tl.where(values == values, values, float("inf"))  # NaN fails a row, as +inf does.
    block_max = tl.max(values)
    weights = tl.where(
        values >= FLOAT32_MIN, compute_weights(values, block_max, inverse_temperature_log2), 0.0
    )
    tl.store(block_stats + 3 * pid, block_max)
    tl.store(block_stats + 3 * pid + 1, tl.sum(weights))
    if is_filtered:
        tl.store(segment_maxima + row * (BLOCKS * _BLOCK_SEGMENTS) + segments, tl.max(values, 1))
    else:
        scores = values
        if not is_greedy:
            noise_key = compute_noise_key(tl.load(seed + slot), tl.load(positions + row))
            scores = weights / generate_exponential_noise(noise_key, token_ids)
        best_score, best_token = _find_best_token(scores, token_ids)
        tl.store(block_stats + 3 * pid + 2, best_score)
        tl.store(block_tokens + pid, best_token)


@triton.jit(do_not_specialize=[*_UNALIGNED_INPUTS, *SampledTokens._fields])
def _sample_kernel(
    logits: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seed: tl.tensor,
    sequence_slots: tl.tensor,
    positions: tl.tensor,
    block_stats: tl.tensor,
    block_tokens: tl.tensor,
    segment_maxima: tl.tensor,
    segment_ids: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    SEGMENTS: tl.constexpr = BLOCKS * _BLOCK_SEGMENTS
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(sequence_slots + row)
    blocks = row * BLOCKS + tl.arange(0, PADDED_BLOCKS)
    mask = (tl.arange(0, PADDED_BLOCKS) < BLOCKS) & (slot != 0)
    block_maxima = tl.load(block_stats + 3 * blocks, mask, -float("inf"))
    row_max = tl.max(block_maxima)
    sampled_token, logprob, cutoff = -1, 0.0, 0.0
    if tl.abs(row_max) < float("inf"):
        is_greedy, is_filtered, inverse_temperature_log2, k, p, row_min_p = _load_params(
            temperature, top_k, top_p, min_p, slot, VOCAB_SIZE
        )
        row_logits = logits + row * VOCAB_SIZE
        rescale = compute_weights(block_maxima, row_max, inverse_temperature_log2)
        exp_sum = tl.sum(tl.load(block_stats + 3 * blocks + 1, mask, 0.0) * rescale)
        if is_filtered:
            row_maxima, row_ids = segment_maxima + row * SEGMENTS, segment_ids + row * SEGMENTS
            min_p_threshold = row_max + tl.log2(row_min_p) / inverse_temperature_log2
            min_p_threshold = tl.maximum(min_p_threshold, FLOAT32_MIN)
            maxima = (row_maxima, SEGMENTS, None, SEGMENTS // SEGMENT_SIZE)
            threshold = _bound_threshold(
                maxima, row_max, inverse_temperature_log2, exp_sum, k, p, min_p_threshold
            )
            num_segments = _select_segments(maxima, threshold, row_ids)
            candidates = (row_logits, VOCAB_SIZE, row_ids, num_segments)
            threshold = _refine_threshold(
                candidates, threshold, row_max, inverse_temperature_log2, exp_sum, k, p
            )
            threshold = tl.maximum(threshold, min_p_threshold)
            noise_key = compute_noise_key(tl.load(seed + slot), tl.load(positions + row))
            sampled_token, exp_sum, cutoff = _sample_above_threshold(
                candidates, threshold, row_max, inverse_temperature_log2, noise_key
            )
        else:
            scores = tl.load(block_stats + 3 * blocks + 2, mask, 0.0) * rescale
            _, sampled_token = _find_best_token(
                tl.where(is_greedy, block_maxima, scores), tl.load(block_tokens + blocks, mask, 0)
            )
            cutoff = -float("inf")
        if not is_greedy:
            shifted_logit = tl.load(row_logits + sampled_token) - row_max
            logprob = shifted_logit * inverse_temperature_log2 / LOG2_E - tl.log(exp_sum)
    tl.store(tokens + row, sampled_token)
    tl.store(logprobs + row, logprob)
    tl.store(cutoffs + row, cutoff)


@triton.jit
def _bound_threshold(
    maxima: "SegmentedRow",
    row_max: tl.tensor,
    inverse_temperature_log2: tl.tensor,
    exp_sum: tl.tensor,
    k: tl.tensor,
    p: tl.tensor,
    min_p_threshold: tl.tensor,
) -> tl.tensor:
    """Apply the first enabled filter to the segment `maxima` only, which gives a lower bound."""
    # Top-p normalizes over all of the top k tokens, including those that min-p drops later.
    threshold = tl.where(k > 0, FLOAT32_MIN, min_p_threshold)
    if (k <= 0) & (p < 1):
        # Smaller weights sum to less than the mass that top-p excludes.
        min_weight = (1 - p) * exp_sum / (maxima[1] * SEGMENT_SIZE)
        min_logit = row_max + tl.minimum(tl.log2(min_weight), 0.0) / inverse_temperature_log2
        threshold = tl.maximum(threshold, min_logit)
    if (k > 0) | (p < 1):
        target_mass = tl.where(k > 0, k.to(tl.float32), p * exp_sum)
        threshold = find_threshold(
            maxima, threshold, row_max, tl.where(k > 0, 0.0, inverse_temperature_log2), target_mass
        )
    return threshold


@triton.jit
def _select_segments(
    maxima: "SegmentedRow", threshold: tl.tensor, segment_ids: tl.tensor
) -> tl.tensor:
    """Write the segments whose maximum reaches `threshold` to `segment_ids`; return their count."""
    count = 0
    for start in range(0, maxima[3], TILE_SEGMENTS):
        values, segments = load_segments(maxima, start)
        is_selected = tl.ravel(values >= threshold)
        indices = count + tl.cumsum(is_selected.to(tl.int32), 0) - 1
        tl.store(segment_ids + indices, tl.ravel(segments), is_selected)
        count += tl.sum(is_selected.to(tl.int32))
    tl.debug_barrier()  # Other threads of this program read `segment_ids`.
    return count


@triton.jit
def _refine_threshold(
    row: "SegmentedRow",
    threshold: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature_log2: tl.tensor,
    exp_sum: tl.tensor,
    k: tl.tensor,
    p: tl.tensor,
) -> tl.tensor:
    """Raise the lower bound `threshold` to the exact threshold of top-k followed by top-p."""
    if k > 0:
        threshold = find_threshold(row, threshold, row_max, 0.0, k.to(tl.float32))
        if p < 1:
            _, exp_sum, _ = _sample_above_threshold(
                row, threshold, row_max, inverse_temperature_log2, None
            )
    if p < 1:
        threshold = find_threshold(row, threshold, row_max, inverse_temperature_log2, p * exp_sum)
    return threshold


@triton.jit
def _sample_above_threshold(
    row: "SegmentedRow",
    threshold: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature_log2: tl.tensor,
    noise_key: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the sampled token, the exp_sum and the minimum of the logits from `threshold` up.

    The token is meaningless if `noise_key` is None.
    """
    exp_sums = tl.zeros((TILE_SEGMENTS, SEGMENT_SIZE), tl.float32)
    best_scores, best_tokens, minima = exp_sums, exp_sums.to(tl.int32), exp_sums + row_max
    for first_segment in tl.range(0, row[3], TILE_SEGMENTS, num_stages=3):
        values, token_ids = load_segments(row, first_segment)
        weights = tl.where(
            values >= threshold, compute_weights(values, row_max, inverse_temperature_log2), 0.0
        )
        exp_sums += weights
        minima = tl.where(values >= threshold, tl.minimum(minima, values), minima)
        if noise_key is not None:
            scores = weights / generate_exponential_noise(noise_key, token_ids)
            best_tokens = tl.where(scores > best_scores, token_ids, best_tokens)
            best_scores = tl.maximum(scores, best_scores)
    _, sampled_token = _find_best_token(best_scores, best_tokens)
    return sampled_token, tl.sum(exp_sums), tl.min(minima)

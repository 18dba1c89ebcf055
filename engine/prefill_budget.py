"""Sizes prefill chunks from measured step times, to keep inter-token latency (ITL) in its limit."""

MIN_CHUNK_TOKENS = 16
# Step size limit of the prefill engine under SM partitioning. Larger steps have no more throughput,
# but delay repartitioning and the prompts that complete in them.
MAX_PARTITIONED_PREFILL_TOKENS = 4096

_SMOOTHING_FACTOR = 0.2
_INITIAL_CHUNK_TOKENS = 64
# The default ITL limit is this many decode-only step times, and at least the minimum.
_DEFAULT_LIMIT_DECODE_STEPS = 4
_MIN_DEFAULT_LIMIT_S = 0.015
# Margin below the ITL limit: step times vary, and a chunk's cost grows with its position.
_TARGET_FRACTION = 0.85
# The decode step time stays valid while the batch size is within this tolerance of the timed one.
_BATCH_RELATIVE_TOLERANCE, _BATCH_ABSOLUTE_TOLERANCE = 0.25, 8


class PrefillBudget:
    """Estimates decode step time and prefill throughput with exponential moving averages.

    If `itl_limit_s` is None, the limit follows the decode step time.
    """

    def __init__(self, itl_limit_s: float | None) -> None:
        self._itl_limit_s = itl_limit_s
        self.decode_step_s = 0.0
        # Decode batch size over all steps, and over decode-only steps. Both use the same smoothing,
        # so they converge within a few timed steps even if beams run only in every other step.
        self._batch_size = self._timed_batch_size = 0.0
        # Averaged separately, so that throughput is weighted by chunk size.
        self._prefill_s = 0.0
        self._prefill_tokens = 0.0

    @property
    def prefill_tokens_per_s(self) -> float:
        return self._prefill_tokens / self._prefill_s if self._prefill_s else 0.0

    @property
    def target_step_s(self) -> float:
        """The maximum intended duration of a step that decodes."""
        default_s = max(_MIN_DEFAULT_LIMIT_S, _DEFAULT_LIMIT_DECODE_STEPS * self.decode_step_s)
        return _TARGET_FRACTION * (self._itl_limit_s or default_s)

    @property
    def max_chunk_tokens(self) -> int:
        """The number of prefill tokens that a decode step can add within `target_step_s`."""
        if not (self.decode_step_s and self._prefill_s):
            return _INITIAL_CHUNK_TOKENS
        return max(MIN_CHUNK_TOKENS, int(self._slack_s * self.prefill_tokens_per_s))

    def get_chunk_tokens(self) -> int:
        """Return `max_chunk_tokens`, or 0 if `decode_step_s` is stale.

        0 forces a decode-only step to be timed, which a prefill backlog would otherwise prevent.
        """
        tolerance = _BATCH_RELATIVE_TOLERANCE * self._timed_batch_size + _BATCH_ABSOLUTE_TOLERANCE
        is_current = abs(self._batch_size - self._timed_batch_size) <= tolerance
        return self.max_chunk_tokens if self.decode_step_s and is_current else 0

    def record_step(
        self, num_prefill_tokens: int, num_decode_tokens: int, duration_s: float
    ) -> None:
        if num_decode_tokens:
            self._batch_size = update_moving_average(self._batch_size, num_decode_tokens)
        if not num_prefill_tokens:
            self.decode_step_s = update_moving_average(self.decode_step_s, duration_s)
            self._timed_batch_size = update_moving_average(
                self._timed_batch_size, num_decode_tokens
            )
            return
        prefill_s = duration_s
        if num_decode_tokens:
            # `decode_step_s` may come from a larger batch, so the time attributed to prefill has a
            # lower bound. A bound above the slack would shrink chunks regardless of their cost.
            min_prefill_s = min(duration_s / 2, max(duration_s / 8, self._slack_s / 2))
            prefill_s = max(duration_s - self.decode_step_s, min_prefill_s)
        self._prefill_s = update_moving_average(self._prefill_s, prefill_s)
        self._prefill_tokens = update_moving_average(self._prefill_tokens, num_prefill_tokens)

    @property
    def _slack_s(self) -> float:
        return self.target_step_s - self.decode_step_s


def update_moving_average(average: float, sample: float) -> float:
    """Return the new exponential moving average. An `average` of 0 means no earlier sample."""
    return average + _SMOOTHING_FACTOR * (sample - average) if average else sample

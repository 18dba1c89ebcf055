"""Decides from measured step times whether, and how, to partition the SMs.

Partition indices start at 1, in ascending order of decode SMs. `UNPARTITIONED` is the whole GPU.
"""

from collections.abc import Sequence

from ..prefill_budget import MIN_CHUNK_TOKENS, PrefillBudget, update_moving_average

UNPARTITIONED = 0

# Prior: slowdown = sm_fraction ** exponent, as decode is memory-bound. Within 10% on an H100.
_SLOWDOWN_EXPONENT = -0.4
# For this many steps after a switch, step time changes are attributed to the partition, not load.
_CALIBRATION_STEPS = 8
# Per-step decay of unused partitions' estimates toward their prior, so that they are retried.
_DECAY_RATE = 0.001
# The current partition may exceed the target step time by this factor, as a switch costs a pause.
_HYSTERESIS = 1.08


class SmPartitionPolicy:
    """`prefill_budget` holds the whole-GPU timings, which also describe mixed batches."""

    def __init__(self, prefill_budget: PrefillBudget, decode_sm_fractions: Sequence[float]) -> None:
        self.prefill_budget = prefill_budget
        self._decode_fractions = dict(enumerate(decode_sm_fractions, 1))
        # Decode step time on each partition, relative to the whole GPU.
        self._slowdowns = {index: self._get_prior(index) for index in self._decode_fractions}
        self._last_index, self._steps_since_switch = UNPARTITIONED, 0
        # Partitioned prefill. Its speed scales with its SMs, so time is in whole-GPU seconds.
        self._prefill_s = self._prefill_tokens = 0.0

    def select_partition(self, current_index: int) -> int:
        """Return the smallest decode partition that meets the ITL limit, or else the largest."""
        return self._find_smallest_feasible(current_index) or len(self._decode_fractions)

    def should_partition(self, current_index: int) -> bool:
        """Return whether partitioning has more throughput than mixed batches.

        Each role's throughput is normalized to its whole-GPU value. Mixed batches time-slice the
        GPU, so their normalized throughputs sum to 1.
        """
        if (index := self._find_smallest_feasible(current_index)) is None:
            return False
        baseline_tokens_per_s = self.prefill_budget.prefill_tokens_per_s
        if not (self._prefill_s and baseline_tokens_per_s):
            return True
        tokens_per_s = (1 - self._decode_fractions[index]) * self._prefill_tokens / self._prefill_s
        return tokens_per_s / baseline_tokens_per_s + 1 / self._slowdowns[index] > 1

    def get_chunk_tokens(self, index: int) -> int:
        """Return how many prefill tokens the decode engine may add to a step on this partition."""
        if index == UNPARTITIONED:
            return self.prefill_budget.get_chunk_tokens()
        slack_s = self.prefill_budget.target_step_s - self._estimate_decode_step_s(index)
        tokens_per_s = self._decode_fractions[index] * self.prefill_budget.prefill_tokens_per_s
        return max(MIN_CHUNK_TOKENS, int(slack_s * tokens_per_s))

    def record_decode_step(
        self, index: int, num_prefill_tokens: int, num_decode_tokens: int, duration_s: float
    ) -> None:
        """Record a step of the decode engine on partition `index`."""
        budget = self.prefill_budget
        self._steps_since_switch = self._steps_since_switch + 1 if index == self._last_index else 0
        self._last_index = index
        self._decay_estimates(index)
        if index == UNPARTITIONED:
            budget.record_step(num_prefill_tokens, num_decode_tokens, duration_s)
        elif num_prefill_tokens:
            return
        elif self._steps_since_switch < _CALIBRATION_STEPS and budget.decode_step_s:
            max_slowdown = 1 / self._decode_fractions[index]
            slowdown = min(max(1, duration_s / budget.decode_step_s), max_slowdown)
            self._slowdowns[index] = update_moving_average(self._slowdowns[index], slowdown)
        else:
            budget.record_step(0, num_decode_tokens, duration_s / self._slowdowns[index])

    def record_prefill_step(self, index: int, num_tokens: int, duration_s: float) -> None:
        """Record a step of the prefill engine on partition `index`."""
        if index == UNPARTITIONED:
            self.prefill_budget.record_step(num_tokens, 0, duration_s)
        else:
            whole_gpu_s = duration_s * (1 - self._decode_fractions[index])
            self._prefill_s = update_moving_average(self._prefill_s, whole_gpu_s)
            self._prefill_tokens = update_moving_average(self._prefill_tokens, num_tokens)

    def _find_smallest_feasible(self, current_index: int) -> int | None:
        for index in self._decode_fractions:
            tolerance = _HYSTERESIS if index == current_index else 1
            if self._estimate_decode_step_s(index) <= self.prefill_budget.target_step_s * tolerance:
                return index
        return None

    def _estimate_decode_step_s(self, index: int) -> float:
        return self.prefill_budget.decode_step_s * self._slowdowns[index]

    def _get_prior(self, index: int) -> float:
        return float(self._decode_fractions[index] ** _SLOWDOWN_EXPONENT)

    def _decay_estimates(self, current_index: int) -> None:
        for index in self._decode_fractions.keys() - {current_index}:
            slowdown = self._slowdowns[index]
            self._slowdowns[index] = slowdown + _DECAY_RATE * (self._get_prior(index) - slowdown)
        if current_index == UNPARTITIONED:
            prior_tokens = self._prefill_s * self.prefill_budget.prefill_tokens_per_s
            self._prefill_tokens += _DECAY_RATE * (prior_tokens - self._prefill_tokens)

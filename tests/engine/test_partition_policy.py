"""The SM partition policy, on step times of an 8B model on an H100."""

import pytest

from kvbaton.engine.multiplexing.partition_policy import UNPARTITIONED, SmPartitionPolicy
from kvbaton.engine.prefill_budget import PrefillBudget

TOTAL_SMS = 132
DECODE_SMS = [24, 32, 48]
# By partition index, measured with a batch of 16 and 8.6 GB of KV.
DECODE_MS = [8.5, 15.9, 14.7, 11.6]
PREFILL_TOKENS_PER_S = [51_400, 38_000, 34_300, 28_800]
# With a large batch, decode is compute-bound like prefill.
COMPUTE_BOUND_DECODE_MS = [25 * TOTAL_SMS / sms for sms in (TOTAL_SMS, *DECODE_SMS)]


def run_decode_only(policy, decode_ms, num_steps=20):
    for _ in range(num_steps):
        policy.record_decode_step(UNPARTITIONED, 0, 16, decode_ms[UNPARTITIONED] / 1000)


def run_multiplexed(policy, decode_ms, index=UNPARTITIONED, num_steps=6):
    """Start on partition `index`, and return the partition index of each prefill step."""
    indices = []
    for _ in range(num_steps):
        indices.append(index := policy.select_partition(index))
        for _ in range(10):
            policy.record_decode_step(index, 0, 16, decode_ms[index] / 1000)
        policy.record_prefill_step(index, 4096, 4096 / PREFILL_TOKENS_PER_S[index])
    return indices


def make_converged_policy(itl_limit_ms, decode_ms):
    """Return the policy, and the partition indices of its last multiplexed steps."""
    budget = PrefillBudget(itl_limit_ms and itl_limit_ms / 1000)
    policy = SmPartitionPolicy(budget, [sms / TOTAL_SMS for sms in DECODE_SMS])
    policy.record_prefill_step(UNPARTITIONED, 4096, 4096 / PREFILL_TOKENS_PER_S[UNPARTITIONED])
    for _ in range(3):
        run_decode_only(policy, decode_ms)
        indices = run_multiplexed(policy, decode_ms)
    return policy, indices


@pytest.mark.parametrize(("itl_limit_ms", "sms"), [(None, 24), (25, 24), (18, 32), (15, 48)])
def test_decode_gets_the_fewest_sms_that_meet_the_itl_limit(itl_limit_ms, sms):
    policy, indices = make_converged_policy(itl_limit_ms, DECODE_MS)
    assert {DECODE_SMS[index - 1] for index in indices} == {sms}
    assert policy.should_partition(indices[-1])


def test_partition_tracks_the_load_without_unpartitioned_steps():
    policy, _ = make_converged_policy(25, DECODE_MS)
    assert run_multiplexed(policy, [1.7 * ms for ms in DECODE_MS], index=1)[-3:] == [3, 3, 3]
    assert run_multiplexed(policy, DECODE_MS, index=3)[-3:] == [1, 1, 1]


def test_load_near_a_threshold_does_not_cause_oscillation():
    policy, _ = make_converged_policy(25, DECODE_MS)
    indices = [1]
    for load in [1.31, 1.37] * 5:
        indices += run_multiplexed(policy, [load * ms for ms in DECODE_MS], indices[-1], 1)
    assert indices == sorted(indices)


def test_infeasible_itl_limit_selects_mixed_batches():
    policy, indices = make_converged_policy(10, DECODE_MS)
    assert set(indices) == {3}
    assert not policy.should_partition(UNPARTITIONED)


def test_compute_bound_decode_selects_mixed_batches_until_the_estimates_decay():
    policy, indices = make_converged_policy(None, COMPUTE_BOUND_DECODE_MS)
    assert not policy.should_partition(indices[-1])
    run_decode_only(policy, DECODE_MS, num_steps=3000)
    assert policy.should_partition(UNPARTITIONED)


def test_high_mixed_batch_throughput_selects_mixed_batches():
    policy, _ = make_converged_policy(25, DECODE_MS)
    for _ in range(20):
        policy.record_decode_step(UNPARTITIONED, 1200, 16, 0.021)
    assert not policy.should_partition(UNPARTITIONED)


@pytest.mark.parametrize("index", [1, 2, 3])
def test_partitioned_decode_step_with_a_chunk_meets_the_itl_limit(index):
    policy, _ = make_converged_policy(25, DECODE_MS)
    tokens_per_ms = PREFILL_TOKENS_PER_S[UNPARTITIONED] * DECODE_SMS[index - 1] / TOTAL_SMS / 1000
    assert 18 < DECODE_MS[index] + policy.get_chunk_tokens(index) / tokens_per_ms < 25

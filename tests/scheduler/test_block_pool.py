"""Edge cases of the block pool and the scheduler that randomized traffic rarely reaches."""

import pytest

from kvbaton.scheduler.block_pool import BlockPool
from kvbaton.scheduler.config import SchedulerConfig
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Sequence, SequenceStatus
from support.fake_runner import FakeKVCache, FakeRunner, make_layout


class SchedulerHarness:
    """A scheduler with `num_blocks` usable blocks of four tokens, and a fake runner."""

    def __init__(self, num_blocks, config, *windows):
        layout = make_layout(*windows)
        self.pool = BlockPool(1 + num_blocks, layout.groups)
        self.scheduler = Scheduler(self.pool, layout, config)
        self._runner = FakeRunner(FakeKVCache(layout))

    def admit_prompt(self, tokens, max_tokens=0, root_hash=b"", **fields):
        sequence = Sequence(list(tokens), len(tokens) + max_tokens, root_hash, **fields)
        self.scheduler.add_sequence(sequence)
        self.scheduler.admit_sequences()
        return sequence

    def complete_step(self, step):
        self._runner.execute_model(step.output)
        self.scheduler.complete_step(step)
        for sequence, prefix in zip(step.decode_sequences, self._runner.prefixes, strict=True):
            assert list(prefix) == sequence.tokens
            sequence.tokens.append(0)

    def run_prompt(self, tokens, **fields):
        sequence = self.admit_prompt(tokens, **fields)
        while step := self.scheduler.schedule(100):
            self.complete_step(step)
        self.scheduler.remove_sequence(sequence)
        return sequence


def test_least_recently_used_prefix_is_evicted_from_its_end():
    harness = SchedulerHarness(6, SchedulerConfig(100, 4))
    older, newer = [0] * 13, [1] * 13
    for prompt in (older, newer, older, [2] * 5):
        harness.run_prompt(prompt)
    assert harness.run_prompt(older).num_cached_tokens == 12
    assert harness.run_prompt(newer).num_cached_tokens == 8


def test_equal_block_with_different_prefix_or_root_hash_is_a_cache_miss():
    harness = SchedulerHarness(20, SchedulerConfig(100, 4))
    harness.run_prompt([0] * 4 + [1] * 5)
    assert harness.run_prompt([2] * 4 + [1] * 5).num_cached_tokens == 0
    assert harness.run_prompt([0] * 4 + [1] * 5, root_hash=b"other weights").num_cached_tokens == 0
    assert harness.run_prompt([0] * 4 + [1] * 5).num_cached_tokens == 8


def test_leased_blocks_are_not_cached_before_the_transfer_completes():
    harness = SchedulerHarness(20, SchedulerConfig(100, 4))
    leased = harness.admit_prompt([1] * 9, 1, max_local_prefill_tokens=0)
    second = harness.admit_prompt([1] * 9, 1)
    assert leased.status is SequenceStatus.WAITING_FOR_REMOTE_KV
    assert second.status is SequenceStatus.WAITING
    harness.scheduler.remove_sequence(leased)
    assert harness.scheduler.admit_sequences() == [second]
    assert second.num_cached_tokens == 0


def test_blocks_of_removed_sequence_are_held_until_its_step_completes():
    harness = SchedulerHarness(3, SchedulerConfig(100, 4))
    sequence = harness.admit_prompt([1] * 12)
    step = harness.scheduler.schedule(100)
    harness.scheduler.remove_sequence(sequence)
    assert harness.pool.num_available_blocks == 0
    harness.complete_step(step)
    assert harness.pool.num_available_blocks == 3


def test_block_outside_its_window_is_not_reallocated_while_a_step_offloads_it():
    harness = SchedulerHarness(10, SchedulerConfig(8, 4, spill_blocks=100), 4)
    sequence = harness.admit_prompt([0, 1, 2] * 11, num_prompt_logprobs=0)
    previous_step = harness.scheduler.schedule(100)
    while step := harness.scheduler.schedule(100):
        harness.complete_step(previous_step)
        available_blocks = harness.pool.allocate(harness.pool.num_available_blocks)
        assert not set(available_blocks) & {block for block, _ in step.output.block_saves}
        harness.pool.release(available_blocks)
        previous_step = step
    harness.complete_step(previous_step)
    assert sequence.is_prefilled


def test_leak_and_double_free_are_detected():
    pool = BlockPool(4, make_layout().groups)
    blocks = pool.allocate(2)
    with pytest.raises(AssertionError, match="reference counts"):
        pool.check_invariants(blocks[:1])
    pool.release(blocks)
    with pytest.raises(AssertionError, match="twice"):
        pool.release(blocks)

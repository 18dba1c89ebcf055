"""Randomized additions, forks, KV transfers and removals, with every KV read verified."""

import random
from collections import Counter, deque

import pytest

from kvbaton.scheduler.block_pool import BlockPool
from kvbaton.scheduler.config import SchedulerConfig
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Sequence, SequenceStatus
from support.fake_runner import VOCAB_SIZE, FakeKVCache, FakeRunner, compute_next_token, make_layout

MAX_LENGTH = 24
NUM_ACTIONS = 60
NUM_SEEDS = 40


class StepLoop:
    """Drives a scheduler as the engine does, but executes each step as late as possible."""

    def __init__(self, simulation, config):
        self.scheduler = Scheduler(simulation.pool, simulation.kv_cache.layout, config)
        self.live_sequences = []
        self.decoded_sequences = set()
        self._steps_in_flight = deque()
        self._simulation = simulation
        self._runner = FakeRunner(simulation.kv_cache)
        self._config = config

    def run_iteration(self):
        """Return whether the loop made progress."""
        scheduler = self.scheduler
        admitted = scheduler.admit_sequences()
        step = scheduler.schedule(self._simulation.rng.randint(1, 8))
        if step:
            self._check_limits(step.output)
            self._steps_in_flight.append(step)
        has_progress = bool(admitted or self._steps_in_flight) or scheduler.evict_idle_sequence()
        if len(self._steps_in_flight) > bool(step):
            self._complete_step(self._steps_in_flight.popleft())
        for sequence in self.live_sequences[:]:
            if sequence.is_prefilled and len(sequence.tokens) == sequence.max_length:
                self.remove_sequence(sequence)
        return has_progress

    def remove_sequence(self, sequence):
        self.live_sequences.remove(sequence)
        self.scheduler.remove_sequence(sequence)

    def _check_limits(self, output):
        decode_slots = output.decode_sequence_slots
        num_tokens = len(decode_slots) + sum(len(chunk.tokens) for chunk in output.chunks)
        assert num_tokens <= self._config.max_step_tokens
        slots = {*decode_slots, *(chunk.sequence_slot for chunk in output.chunks)}
        assert slots <= set(range(1, self._config.max_running_sequences + 1))
        assert len(set(decode_slots)) == len(decode_slots)

    def _complete_step(self, step):
        event_counts = self._simulation.event_counts
        self._runner.execute_model(step.output)
        self.scheduler.complete_step(step)
        event_counts["copies"] += len(step.output.block_copies)
        event_counts["loads"] += len(step.output.block_loads)
        for sequence, prefix in zip(step.decode_sequences, self._runner.prefixes, strict=True):
            if sequence in self.live_sequences:
                assert list(prefix) == sequence.tokens
                self.decoded_sequences.add(sequence)
                sequence.tokens.append(compute_next_token(prefix))
                if len(sequence.tokens) == sequence.max_length:
                    self.remove_sequence(sequence)
                    event_counts["finished"] += 1


class TrafficSimulation:
    """`num_loops` schedulers on one block pool, with a configuration drawn from `seed`."""

    def __init__(self, seed, windows, num_loops):
        self.rng = rng = random.Random(seed)
        self.event_counts = Counter()
        layout = make_layout(*windows, block_size_tokens=rng.choice([1, 3, 4, 8]))
        sequence_blocks = MAX_LENGTH // layout.block_size_tokens * len(windows)
        self.pool = BlockPool(1 + int(sequence_blocks * rng.choice([1, 1.3, 2, 6])), layout.groups)
        self.kv_cache = FakeKVCache(layout)
        max_sequences = rng.choice([1, 2, 3, 8])
        chunked_prefill, prefix_caching = rng.random() < 0.8, rng.random() < 0.8
        config = SchedulerConfig(
            max_step_tokens=max_sequences + (rng.randint(0, 12) if chunked_prefill else MAX_LENGTH),
            max_running_sequences=max_sequences,
            chunked_prefill=chunked_prefill,
            prefix_caching=prefix_caching,
            guaranteed_blocks=sequence_blocks * (rng.random() < 0.2),
            spill_blocks=prefix_caching * rng.choice([0, 3, 100]),
        )
        self.loops = [StepLoop(self, config) for _ in range(num_loops)]
        self._shared_prefixes = [self._draw_tokens(MAX_LENGTH) for _ in range(2)]

    def run(self):
        actions = [self._add_sequence] * 3 + [self._fork_sequence] * 3
        actions += [self._receive_kv, self._remove_sequence, lambda _: None]
        for _ in range(NUM_ACTIONS):
            self.rng.choice(actions)(self.rng.choice(self.loops))
            self._check_invariants()
            self.rng.choice(self.loops).run_iteration()
            self._check_invariants()
        for _ in range(100 * NUM_ACTIONS):
            progress = [self._receive_kv(loop) or loop.run_iteration() for loop in self.loops]
            if not any(progress):
                break
            self._check_invariants()
        assert [sequence for loop in self.loops for sequence in loop.live_sequences] == []
        self.pool.check_invariants([])
        num_preemptions = sum(loop.scheduler.num_preemptions for loop in self.loops)
        self.event_counts["preemptions"] = num_preemptions

    def _check_invariants(self):
        self.pool.check_invariants(
            block for loop in self.loops for block in loop.scheduler.get_held_blocks()
        )

    def _draw_tokens(self, count):
        return self.rng.choices(range(VOCAB_SIZE), k=count)

    def _add_sequence(self, loop):
        rng = self.rng
        tokens = rng.choice(self._shared_prefixes)[: rng.randint(0, MAX_LENGTH - 4)]
        tokens += self._draw_tokens(rng.randint(1, 3))
        sequence = Sequence(tokens, len(tokens), b"root", is_pinned=True)
        # With two loops on one pool, the first is prefill-only.
        if loop is self.loops[-1] and rng.random() < 0.85:
            sequence = Sequence(tokens, rng.randint(len(tokens) + 1, MAX_LENGTH), b"root")
            sequence.max_local_prefill_tokens = rng.choice([None, None, 0, 5])
        sequence.num_prompt_logprobs = 0 if rng.random() < 0.2 else None
        loop.live_sequences.append(sequence)
        loop.scheduler.add_sequence(sequence)

    def _fork_sequence(self, loop):
        if loop.live_sequences:
            parent, decode_loop = self.rng.choice(loop.live_sequences), self.loops[-1]
            # A parent that has decoded can also be forked from before its last decode token.
            num_dropped = self.rng.choice([1, 1 + (parent in decode_loop.decoded_sequences)])
            tokens = parent.tokens[:-num_dropped] + self._draw_tokens(1)
            child = Sequence(tokens, self.rng.randint(len(tokens) + 1, MAX_LENGTH), b"root")
            decode_loop.live_sequences.append(child)
            decode_loop.scheduler.fork_sequence(parent, child)
            self.event_counts["shared forks"] += child.status is SequenceStatus.RUNNING

    def _receive_kv(self, loop):
        receiving = [
            sequence
            for sequence in loop.live_sequences
            if sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV
        ]
        if receiving:
            sequence = self.rng.choice(receiving)
            self.kv_cache.receive_kv(sequence)
            loop.scheduler.finish_kv_receive(sequence)
            self.event_counts["leases"] += 1
            self.event_counts["partly cached leases"] += bool(sequence.num_cached_tokens)
        return bool(receiving)

    def _remove_sequence(self, loop):
        if loop.live_sequences:
            sequence = self.rng.choice(loop.live_sequences)
            self.event_counts["removals in flight"] += loop.scheduler.is_in_flight(sequence)
            loop.remove_sequence(sequence)


@pytest.mark.parametrize("num_loops", [1, 2])
@pytest.mark.parametrize("windows", [(None,), (6,), (5, None), (None, 2, 9)], ids=str)
def test_every_token_reads_its_own_kv_and_every_sequence_finishes(windows, num_loops):
    event_counts = Counter()
    for seed in range(NUM_SEEDS):
        simulation = TrafficSimulation(seed, windows, num_loops)
        try:
            simulation.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        event_counts.update(simulation.event_counts)
    assert min(event_counts.values()) >= 5, f"an event type has too little coverage: {event_counts}"

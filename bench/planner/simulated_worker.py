"""A worker on a virtual clock: the real scheduler and prefill budget, with modeled step times."""

import random
from collections import deque
from collections.abc import Callable
from typing import Protocol

from ...engine.prefill_budget import PrefillBudget
from ...proto.v1 import work_pb2
from ...scheduler.block_pool import BlockPool
from ...scheduler.scheduler import ScheduledStep, Scheduler
from ...scheduler.sequence import Sequence
from ...worker.update_buffer import UpdateBuffer
from .cost_model import StepFeatures
from .profile import Profile
from .virtual_clock import VirtualClock

# Like the engine, schedule the next step while the previous one runs.
_MAX_STEPS_IN_FLIGHT = 2


class SequenceListener(Protocol):
    """Receives the events of one request's sequences."""

    def handle_admission(self, sequence: Sequence) -> None: ...
    def handle_prefill_progress(self, sequence: Sequence) -> None: ...
    def handle_first_token(self) -> None: ...
    def handle_finish(self, sequence: Sequence) -> None: ...


class SimulatedWorker:
    """Passes worker updates to `on_update`. They omit tokens, which routing does not use.

    A sampled token's id is the index of its step in `step_end_times_s`, so no timestamp is stored
    per token. `rng` draws each step's jitter.
    """

    def __init__(
        self,
        profile: Profile,
        itl_limit_ms: float | None,
        clock: VirtualClock,
        rng: random.Random,
        on_update: Callable[[work_pb2.Report], None],
    ) -> None:
        self._update_buffer = UpdateBuffer(self.get_load_stats)
        block_pool = BlockPool(profile.num_blocks, profile.layout.groups)
        block_pool.cache_listeners.append(self._update_buffer.add_cache_event)
        self.scheduler = Scheduler(block_pool, profile.layout, profile.limits)
        self.link_busy_until_s = 0.0
        self.step_end_times_s: list[float] = []
        self.awaiting_first_token: list[Sequence] = []
        self._profile, self._clock, self._rng, self._on_update = profile, clock, rng, on_update
        self._prefill_budget = PrefillBudget(itl_limit_ms / 1000 if itl_limit_ms else None)
        self._listeners: dict[Sequence, SequenceListener] = {}
        self._steps_in_flight: deque[ScheduledStep] = deque()
        self._device_busy_until_s = 0.0
        self._is_update_scheduled = False

    @property
    def pending_update(self) -> work_pb2.Report:
        """The next worker update. Accessing it schedules its delivery."""
        self._schedule_update()
        return self._update_buffer.pending_update

    def get_load_stats(self) -> work_pb2.Load:
        return work_pb2.Load(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            blocks_used=self.scheduler.block_pool.num_used_blocks,
            prefill_tokens_per_s=self._prefill_budget.prefill_tokens_per_s,
        )

    def add_sequence(
        self, sequence: Sequence, listener: SequenceListener, parent: Sequence | None = None
    ) -> None:
        self._listeners[sequence] = listener
        if parent:
            self.scheduler.fork_sequence(parent, sequence)
            return
        self.scheduler.add_sequence(sequence)
        if sequence.max_local_prefill_tokens is not None:
            self._admit_sequences()  # Like the engine, grant a lease without waiting for a step.
        self.notify()

    def remove_sequence(self, sequence: Sequence) -> None:
        del self._listeners[sequence]
        self.scheduler.remove_sequence(sequence)
        self._schedule_update()
        self.notify()

    def notify(self) -> None:
        """Restart the step loop if it is idle."""
        if not self._steps_in_flight:
            self._clock.call_soon(self._launch_steps_if_idle)

    def _launch_steps_if_idle(self) -> None:
        if not self._steps_in_flight:
            self._launch_steps()

    def _launch_steps(self) -> None:
        profile, clock = self._profile, self._clock
        while len(self._steps_in_flight) < _MAX_STEPS_IN_FLIGHT:
            self._admit_sequences()
            if (step := self.scheduler.schedule(self._prefill_budget.get_chunk_tokens())) is None:
                break
            features = StepFeatures.from_scheduler_output(step.output, profile.layout)
            jitter = self._rng.choice(profile.jitter)
            duration_s = profile.costs.predict_duration_s(features) * jitter
            self._device_busy_until_s = max(self._device_busy_until_s, clock.now_s) + duration_s
            clock.call_at(self._device_busy_until_s, self._complete_step, features, duration_s)
            self._steps_in_flight.append(step)

    def _admit_sequences(self) -> None:
        for sequence in self.scheduler.admit_sequences():
            self._listeners[sequence].handle_admission(sequence)

    def _complete_step(self, features: StepFeatures, duration_s: float) -> None:
        step = self._steps_in_flight[0]
        num_prefill_tokens = features.num_tokens - features.num_decode_tokens
        self._prefill_budget.record_step(num_prefill_tokens, features.num_decode_tokens, duration_s)
        self.scheduler.complete_step(step)
        for sequence in step.prefill_sequences:
            if listener := self._listeners.get(sequence):
                listener.handle_prefill_progress(sequence)
        self._sample_tokens(step.decode_sequences)
        if step.prefill_sequences or step.blocks_to_release:
            self._schedule_update()
        self._steps_in_flight.popleft()
        self._launch_steps()

    def _sample_tokens(self, sequences: list[Sequence]) -> None:
        step_index, finished = len(self.step_end_times_s), []
        self.step_end_times_s.append(self._clock.now_s)
        for sequence in sequences:
            sequence.tokens.append(step_index)
            if len(sequence.tokens) == sequence.max_length:
                finished.append(sequence)
        for sequence in [each for each in self.awaiting_first_token if each in sequences]:
            self.awaiting_first_token.remove(sequence)
            self._listeners[sequence].handle_first_token()
        for sequence in finished:
            self._listeners[sequence].handle_finish(sequence)

    def _schedule_update(self) -> None:
        if not self._is_update_scheduled:
            self._is_update_scheduled = True
            self._clock.call_soon(self._send_update)

    def _send_update(self) -> None:
        self._is_update_scheduled = False
        self._on_update(self._update_buffer.pop_update())

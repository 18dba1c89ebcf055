"""Queues requests, starts them on workers, and moves them when a worker drains or fails.

Disaggregated prefill, migration and failover are one mechanism: a new attempt receives the prompt
and each choice's output so far, and gets their KV from a context worker, from the previous
generation worker, or by computing it.
"""

import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable

from ...core.errors import (
    GenerationError,
    InvalidRequestError,
    KvbatonError,
    OverloadedError,
    UnavailableError,
)
from ...core.request import TokenizedRequest
from ...core.settings.roles import RouterSettings
from ...proto.v1 import control_pb2, work_pb2
from .crash_isolator import CrashIsolator
from .request_state import Attempt, RequestState
from .token_stream import TokenStream
from .wakeup_batcher import WakeupBatcher
from .worker_handle import WorkerHandle
from .worker_registry import WorkerRegistry
from .worker_selector import MAX_FAILED_TRANSFERS, RoutingDecision, WorkerSelector

# How long a pair of workers is avoided after a request reaches MAX_FAILED_TRANSFERS on it.
_TRANSFER_COOLDOWN_S = 15.0


class Dispatcher:
    """A synchronous state machine, driven by `submit`, `tick` and `handle_worker_update`.

    Args:
        settings: The queue limits, the timeouts and `local_prefill_max_tokens`.
        registry: The workers to dispatch to.
        clock: Returns monotonic time in seconds. A simulation passes its virtual clock.
    """

    def __init__(
        self,
        settings: RouterSettings,
        registry: WorkerRegistry,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.registry = registry
        self.num_failovers = 0
        # The worker counts that a launcher should maintain; None until the first scale or drain.
        self.target_counts: control_pb2.WorkerCounts | None = None
        # For each worker, the attempts that it decodes or sends KV for, by attempt id.
        self.attempts: dict[WorkerHandle, dict[int, Attempt]] = defaultdict(dict)
        self._settings = settings
        self._clock = clock
        self._queue: OrderedDict[RequestState, None] = OrderedDict()
        self._crash_isolator = CrashIsolator()
        self._selector = WorkerSelector(
            registry, self._crash_isolator, settings.local_prefill_max_tokens
        )
        self._wakeup_batcher = WakeupBatcher()
        self._attempt_ids = itertools.count(1)
        self._last_healthy_time: float | None = None

    @property
    def max_model_len(self) -> int | None:
        return self.registry.max_model_len

    @property
    def is_healthy(self) -> bool:
        return bool(self.registry.get_routable_workers("gen"))

    def get_status(self) -> control_pb2.StatusResponse:
        return control_pb2.StatusResponse(
            workers=[worker.get_status() for worker in self.registry.workers.values()],
            refusals=self.registry.rejections,
            target=self.target_counts,
            queued_requests=len(self._queue) + len(self._crash_isolator.waiting),
            max_model_len=self.max_model_len or 0,
            model=self._settings.model,
        )

    def submit(self, request: TokenizedRequest) -> TokenStream:
        """Start or queue `request`, and return its output stream, which the caller must close."""
        if self._is_failover_expired():
            raise UnavailableError("no generation worker is available; try again later")
        if len(self._queue) >= self._settings.max_queued_requests:
            raise OverloadedError(f"{len(self._queue)} requests are waiting; try again later")
        self._validate_prompt_length(request)
        state = RequestState(request, self._wakeup_batcher, self._clock, self.release_request)
        # A request that is prefilled locally may bypass a queue that waits for context workers.
        head = next(iter(self._queue), None)
        can_bypass = head is None or self._selector.select_gen_worker(head) is not None
        if not (can_bypass and self._try_dispatch(state, allow_remote_prefill=head is None)):
            self._queue[state] = None
        return state.stream

    def dispatch_queued_requests(self) -> None:
        """Route queued requests in FIFO order until no worker has capacity."""
        gen_workers = self.registry.get_routable_workers("gen")
        if isolated := self._crash_isolator.admit_next_request(gen_workers):
            state, gen = isolated
            self._start_attempt(state, RoutingDecision(gen, work_pb2.KV_SOURCE_LOCAL))
        while self._queue:
            head = next(iter(self._queue))
            if not self._try_dispatch(head, allow_remote_prefill=True):
                break
            del self._queue[head]

    def tick(self) -> None:
        """Enforce timeouts, and advance drains and the queue. Must be called periodically."""
        is_failover_expired, now = self._is_failover_expired(), self._clock()
        settings = self._settings
        for state in [*self._queue, *self._crash_isolator.waiting]:
            if is_failover_expired:
                timeout = f"failover_timeout_s ({settings.failover_timeout_s:g} s)"
                message = f"no generation worker became available within {timeout}"
                self.fail_request(state, UnavailableError(message))
            elif now - state.enqueue_time > settings.queue_timeout_s:
                timeout = f"queue_timeout_s ({settings.queue_timeout_s:g} s)"
                message = f"no worker had capacity within {timeout}"
                self.fail_request(state, OverloadedError(message))
        for worker in list(self.registry.workers.values()):
            worker.unreachable_until = {
                sender_id: end_time
                for sender_id, end_time in worker.unreachable_until.items()
                if end_time > now
            }
            self.advance_drain(worker)
        self.dispatch_queued_requests()

    def add_worker(self, worker: WorkerHandle) -> None:
        if stale_worker := self.registry.workers.get(worker.id):
            self.remove_worker(stale_worker)
        self.registry.add_worker(worker)
        self.tick()

    def remove_worker(self, worker: WorkerHandle) -> None:
        """Unregister `worker` and fail over its requests. Idempotent."""
        if worker.disconnected.is_set():
            return
        # If this is the last generation worker, the failover timeout starts now.
        self._is_failover_expired()
        self.registry.remove_worker(worker)
        worker.should_disconnect.set()
        worker.disconnected.set()
        self._crash_isolator.remove_worker(worker)
        # Each request is requeued at the front, so reversed iteration preserves their order.
        for state in dict.fromkeys(a.state for a in reversed(self.attempts[worker].values())):
            self._fail_over_request(state, worker)
        del self.attempts[worker]
        self.dispatch_queued_requests()

    def advance_drain(self, worker: WorkerHandle) -> None:
        """If `worker` is draining, migrate what fits elsewhere; disconnect it once it is idle."""
        if not worker.draining:
            return
        for attempt in list(self.attempts[worker].values()):
            state = attempt.state
            if attempt is not state.attempt or attempt.gen is not worker or attempt.is_pausing:
                continue
            if (migration_target := self._selector.select_gen_worker(state)) is None:
                continue
            if attempt.is_prefill_pending or state.request.sampling.searches_beams:
                self.retry_request(state)
                self.dispatch_queued_requests()
            else:
                attempt.pause(migration_target)
        if not self.attempts[worker]:
            worker.should_disconnect.set()

    def handle_paused_attempt(self, attempt: Attempt) -> None:
        """Migrate a paused request without queueing it, or else restart it on the same worker."""
        state, target = attempt.state, attempt.release_migration_target()
        if state.attempt is not attempt or state.stream.is_finished:
            return
        state.start_stage("queue_s")
        if target not in self.registry.get_routable_workers("gen"):
            target = self._selector.select_gen_worker(state)
        if target:
            state.paused_attempt = attempt
            decision = RoutingDecision(target, work_pb2.KV_SOURCE_TRANSFER, kv_sender=attempt.gen)
            self._start_attempt(state, decision)
        elif attempt.gen.suspended:
            self.retry_request(state)
        else:
            self._release_attempts(state, cancel=True)
            self._start_attempt(state, RoutingDecision(attempt.gen, work_pb2.KV_SOURCE_LOCAL))

    def handle_failed_transfer(self, attempt: Attempt) -> None:
        state = attempt.state
        state.num_failed_transfers += 1
        if attempt.kv_sender and state.num_failed_transfers >= MAX_FAILED_TRANSFERS:
            end_time = self._clock() + _TRANSFER_COOLDOWN_S
            attempt.gen.unreachable_until[attempt.kv_sender.id] = end_time
        self.retry_request(state)

    def release_kv_sender(self, attempt: Attempt) -> None:
        """If the prefill of `attempt` is complete, release its KV sender and any paused attempt."""
        if attempt.is_prefill_pending:
            return
        if attempt.kv_sender:
            self.attempts[attempt.kv_sender].pop(attempt.id, None)
            attempt.kv_sender = None
        state = attempt.state
        if state.paused_attempt is not attempt:
            self._release_attempt(state.paused_attempt, cancel=True)
            state.paused_attempt = None

    def retry_request(self, state: RequestState) -> None:
        """Cancel the attempts of `state`, and put it at the front of the queue."""
        self._release_attempts(state, cancel=True)
        if state.stream.is_waiting_for_prompt_logprobs:
            state.stream.discard_output()
        self._requeue_request(state)

    def pause_for_backpressure(self, state: RequestState) -> None:
        """Cancel the attempts of `state`, and requeue it when its stream is next read."""

        def resume_request() -> None:
            self._requeue_request(state)
            self.dispatch_queued_requests()

        self.release_request(state)
        state.stream.on_next_read = resume_request

    def fail_request(self, state: RequestState, error: KvbatonError) -> None:
        state.stream.fail(error)
        self.release_request(state)

    def release_request(self, state: RequestState, *, cancel: bool = True) -> None:
        """Dequeue `state` and release its attempts; `cancel` also cancels them on the workers."""
        self._queue.pop(state, None)
        self._crash_isolator.waiting.pop(state, None)
        state.stream.on_next_read = None
        if state.attempt:
            state.start_stage(state.stage)  # Records the duration of the final stage.
            self._release_attempts(state, cancel=cancel)

    def _validate_prompt_length(self, request: TokenizedRequest) -> None:
        # Without this check, the longest prompts would silently be prefilled on generation workers.
        workers, length = self.registry.get_routable_workers("ctx"), len(request.prompt)
        if workers and all(worker.max_sequence_tokens < length for worker in workers):
            limit = max(worker.max_sequence_tokens for worker in workers)
            raise InvalidRequestError(
                "prompt",
                f"has {length} tokens, but the context workers' limit (max_model_len) is "
                f"{limit}; shorten it, or raise their buffer_size_gb",
            )

    def _is_failover_expired(self) -> bool:
        """Return whether `failover_timeout_s` has passed since a call found a generation worker."""
        now = self._clock()
        # A suspended worker will resume, so requests wait for it as they do for a busy one.
        if self.is_healthy or any(
            worker.suspended for worker in self.registry.get_non_draining_workers("gen")
        ):
            self._last_healthy_time = now
            return False
        healthy_time = self._last_healthy_time
        return healthy_time is None or now - healthy_time >= self._settings.failover_timeout_s

    def _fail_over_request(self, state: RequestState, crashed_worker: WorkerHandle) -> None:
        self.num_failovers += 1
        if self._crash_isolator.is_crash_cause(state):
            error = GenerationError("this request keeps crashing workers, even in isolation")
            self.fail_request(state, error)
            return
        state.record_crash(crashed_worker)
        self.retry_request(state)

    def _requeue_request(self, state: RequestState) -> None:
        if state.stream.is_finished:
            self.release_request(state)
            return
        state.start_stage("queue_s")
        state.enqueue_time = self._clock()
        queue = self._crash_isolator.waiting if state.is_suspected else self._queue
        queue[state] = None
        queue.move_to_end(state, last=False)

    def _try_dispatch(self, state: RequestState, *, allow_remote_prefill: bool) -> bool:
        decision = self._selector.route_request(state, allow_remote_prefill=allow_remote_prefill)
        if decision:
            self._start_attempt(state, decision)
        return decision is not None

    def _start_attempt(self, state: RequestState, decision: RoutingDecision) -> None:
        gen, kv_sender = decision.gen, decision.kv_sender
        prompt = self._selector.get_hashed_prompt(state)
        attempt = state.attempt = Attempt(next(self._attempt_ids), state, prompt, gen, kv_sender)
        for worker in filter(None, (gen, kv_sender)):
            self.attempts[worker][attempt.id] = attempt
        attempt.start(decision.kv_source, decision.local_prefill_max_tokens)

    def _release_attempts(self, state: RequestState, *, cancel: bool) -> None:
        self._release_attempt(state.attempt, cancel=cancel)
        self._release_attempt(state.paused_attempt, cancel=True)
        state.attempt = state.paused_attempt = None
        self._crash_isolator.release_request(state)

    def _release_attempt(self, attempt: Attempt | None, *, cancel: bool) -> None:
        if attempt:
            attempt.release(cancel=cancel)
            for worker in filter(None, (attempt.gen, attempt.kv_sender)):
                self.attempts[worker].pop(attempt.id, None)

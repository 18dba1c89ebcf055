"""The router's state for one request, and for each attempt to run it on a generation worker."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from ...core.errors import WireError
from ...core.handshake import WeightsVersion
from ...core.request import TokenizedRequest
from ...proto.codec import decode_logprobs, encode_tokenized_request
from ...proto.v1 import work_pb2
from ...scheduler.block_hash import compute_root_hash
from .token_stream import TokenStream
from .wakeup_batcher import WakeupBatcher
from .worker_handle import WorkerHandle
from .worker_load import HashedPrompt

# The field names of `StageTimes`.
RequestStage = Literal["queue_s", "prefill_s", "transfer_s", "decode_s"]

# A generated token resets the consecutive crash count, so a request that only shares a worker with
# the cause of a crash rarely reaches this limit.
_MAX_CONSECUTIVE_CRASHES = 2
# Catches a request that generates some tokens between the crashes that it causes.
_MAX_TOTAL_CRASHES = 8
# The weight of a new sample in the moving average `WorkerLoad.transfer_tail_s`.
_TRANSFER_TAIL_SMOOTHING = 0.2


class RequestState:
    """The state of a request that persists across retries, migrations and failovers.

    Args:
        request: The validated request.
        wakeup_batcher: Passed to the request's `TokenStream`.
        clock: Returns the current time in seconds.
        on_close: Called with this object when the reader closes the stream.
    """

    def __init__(
        self,
        request: TokenizedRequest,
        wakeup_batcher: WakeupBatcher,
        clock: Callable[[], float],
        on_close: Callable[["RequestState"], None],
    ) -> None:
        self.request = request
        self.stream = TokenStream(
            request, wakeup_batcher, self._cancel_choice, lambda: on_close(self)
        )
        self.attempt: Attempt | None = None
        # During a migration: the previous attempt, whose draining worker still holds the KV.
        self.paused_attempt: Attempt | None = None
        self.enqueue_time = clock()
        self.num_failed_transfers = 0
        self.num_consecutive_crashes = 0
        self.stage: RequestStage = "queue_s"
        self._clock = clock
        self._stage_start_time = self.enqueue_time
        self._num_total_crashes = 0
        self._last_crashed_worker: WorkerHandle | None = None
        self._hashed_prompt: tuple[WeightsVersion, HashedPrompt] | None = None

    @property
    def is_suspected(self) -> bool:
        """Whether the request is suspected of crashing workers, and must run in isolation."""
        return self.num_consecutive_crashes >= _MAX_CONSECUTIVE_CRASHES or (
            self.num_consecutive_crashes > 0 and self._num_total_crashes >= _MAX_TOTAL_CRASHES
        )

    @property
    def sequence_length(self) -> int:
        """The prompt length plus the output length of the longest unfinished choice."""
        outputs = self.get_unfinished_outputs().values()
        return len(self.request.prompt) + max(map(len, outputs), default=0)

    @property
    def max_sequence_length(self) -> int:
        return len(self.request.prompt) + (self.request.sampling.max_tokens or 0)

    def get_unfinished_outputs(self) -> dict[int, list[int]]:
        """Return the output token ids of each unfinished choice, by choice index."""
        return {c.index: c.token_ids for c in self.stream.choices if c.finish_reason is None}

    def get_hashed_prompt(self, weights: WeightsVersion) -> HashedPrompt:
        """Return the prompt as hashed for `weights`. The result is cached until they change."""
        if self._hashed_prompt is None or self._hashed_prompt[0] != weights:
            sampling = self.request.sampling
            num_sequences = max(sampling.widest_beam, sampling.num_return_sequences)
            root_hash = compute_root_hash(weights, sampling.cache_salt)
            prompt = HashedPrompt(self.request.prompt, root_hash, num_sequences)
            self._hashed_prompt = (weights, prompt)
        return self._hashed_prompt[1]

    def record_crash(self, worker: WorkerHandle) -> None:
        # A process with both roles disconnects twice, which counts as one crash.
        last, self._last_crashed_worker = self._last_crashed_worker, None
        if last is None or last.instance_id != worker.instance_id or last.role == worker.role:
            self._last_crashed_worker = worker
            self.num_consecutive_crashes += 1
            self._num_total_crashes += 1

    def start_stage(self, stage: RequestStage) -> float:
        """Add the duration of the current stage to `stream.times`, return it, and start `stage`."""
        now, times = self._clock(), self.stream.times
        elapsed_s = now - self._stage_start_time
        setattr(times, self.stage, getattr(times, self.stage) + elapsed_s)
        self.stage, self._stage_start_time = stage, now
        return elapsed_s

    def _cancel_choice(self, choice_index: int) -> None:
        if attempt := self.attempt:
            attempt.record_finished_choice()
            cancel = work_pb2.Cancel(choice=choice_index)
            attempt.gen.send_command(work_pb2.Order(request_id=attempt.id, cancel=cancel))


class Attempt:
    """One run of a request on a generation worker.

    An attempt adds its load to the `WorkerLoad` of each worker involved, and subtracts it as the
    workers report progress. `release` subtracts whatever remains.

    Args:
        attempt_id: The `request_id` of this attempt in the wire protocol.
        state: The request.
        prompt: The request's prompt, hashed for the current weights.
        gen: The generation worker.
        kv_sender: The context worker or draining worker that sends KV to `gen`, if any.
    """

    def __init__(
        self,
        attempt_id: int,
        state: RequestState,
        prompt: HashedPrompt,
        gen: WorkerHandle,
        kv_sender: WorkerHandle | None,
    ) -> None:
        self.id = attempt_id
        self.state = state
        self.gen = gen
        # Reset to None once the attempt no longer needs it.
        self.kv_sender = kv_sender
        self.weight_version = gen.weights.version
        self.is_pausing = False
        self._prompt = prompt
        self._initial_outputs = {
            index: token_ids[:] for index, token_ids in state.get_unfinished_outputs().items()
        }
        self._is_waiting_for_kv = True
        self._has_requested_transfer = False
        self._migration_target: WorkerHandle | None = None
        self._prefill_worker: WorkerHandle | None = None
        self._backlog_tokens = 0
        self._unadmitted_tokens = gen.count_uncached_tokens(prompt)
        self._num_sequences = prompt.num_sequences
        gen.num_sequences += self._num_sequences
        gen.unadmitted_tokens += self._unadmitted_tokens
        gen.add_pending_blocks(prompt)

    @property
    def is_prefill_pending(self) -> bool:
        """Whether the prompt's KV or its logprobs have yet to arrive."""
        return self._is_waiting_for_kv or self._needs_prompt_logprobs

    @property
    def _needs_prompt_logprobs(self) -> bool:
        return self.state.stream.is_waiting_for_prompt_logprobs

    def start(self, kv_source: work_pb2.KVSource.ValueType, local_prefill_max_tokens: int) -> None:
        """Send the `Start` command, whose fields the parameters set, to the generation worker."""
        state, request = self.state, self.state.request
        if request.sampling.prompt_logprobs is not None and not self._needs_prompt_logprobs:
            sampling = request.sampling.model_copy(update={"prompt_logprobs": None})
            request = replace(request, sampling=sampling)
        start = encode_tokenized_request(request)
        if state.sequence_length < self.gen.max_sequence_tokens < state.max_sequence_length:
            # No remaining worker fits the whole sequence. Truncate the output instead of failing.
            start.sampling.max_tokens = self.gen.max_sequence_tokens - len(request.prompt)
            start.sampling.min_tokens = min(start.sampling.min_tokens, start.sampling.max_tokens)
        start.kv_source, start.local_prefill_max_tokens = kv_source, local_prefill_max_tokens
        start.weight_version = self.weight_version
        for choice_index, token_ids in self._initial_outputs.items():
            start.outputs.add(choice=choice_index, token_ids=token_ids)
        self.gen.send_command(work_pb2.Order(request_id=self.id, start=start))
        is_local = self._unadmitted_tokens <= local_prefill_max_tokens
        self._reserve_prefill(self.gen if is_local else self.kv_sender or self.gen)

    def handle_lease(self, lease: work_pb2.Lease) -> None:
        """Tell the KV sender to transfer into the blocks that the generation worker leased."""
        if self.kv_sender is None or lease.choice not in self._initial_outputs:
            raise WireError(
                f"Lease: no KV transfer is expected for choice {lease.choice} of request {self.id}"
            )
        request, paused_attempt = self.state.request, self.state.paused_attempt
        sampling = request.sampling
        send_kv = work_pb2.Ship(
            cache_salt=sampling.cache_salt,
            lease=lease,
            destination_id=self.gen.instance_id,
            destination_addresses=self.gen.registration.rank_addresses,
            prompt_logprobs=sampling.prompt_logprobs if self._needs_prompt_logprobs else None,
            paused_request_id=paused_attempt.id if paused_attempt else None,
        )
        command = work_pb2.Order(request_id=self.id, ship=send_kv)
        # The constructor above copies `send_kv`, so the tokens are added after it.
        command.ship.tokens.extend(request.prompt + self._initial_outputs[lease.choice])
        self._has_requested_transfer = True
        self.kv_sender.send_command(command)

    def handle_started(self, started: work_pb2.Started) -> None:
        self._release_unadmitted_tokens()
        self._record_cached_tokens(started.cached_tokens)
        if self.state.stage == "queue_s":
            self.state.start_stage("prefill_s")

    def handle_prefilled(self, worker: WorkerHandle, prefilled: work_pb2.Prefilled) -> None:
        """Record that `worker`, the KV sender or the generation worker, has the prompt's KV."""
        state = self.state
        self._record_cached_tokens(prefilled.cached_tokens)
        self._release_prefill()
        if prefilled.HasField("prompt_logprobs") and self._needs_prompt_logprobs:
            state.stream.set_prompt_logprobs(decode_logprobs(prefilled.prompt_logprobs))
        if worker is not self.gen:
            if state.stage == "prefill_s":
                state.start_stage("transfer_s")
            return
        was_transferring = state.stage == "transfer_s"
        elapsed_s = state.start_stage("decode_s")
        if was_transferring and (sender := self.kv_sender):
            error_s = elapsed_s - sender.transfer_tail_s
            sender.transfer_tail_s += _TRANSFER_TAIL_SMOOTHING * error_s
        self._release_pending_blocks()

    def record_finished_choice(self) -> None:
        # The last sequence stays reserved until `release`.
        if self._num_sequences > 1:
            self._num_sequences -= 1
            self.gen.num_sequences -= 1

    def pause(self, migration_target: WorkerHandle) -> None:
        """Pause decoding, and reserve capacity on `migration_target` so that it can resume."""
        self.is_pausing, self._migration_target = True, migration_target
        migration_target.num_sequences += self._prompt.num_sequences
        migration_target.unadmitted_tokens += self._prompt.num_prefill_tokens
        self.gen.send_command(work_pb2.Order(request_id=self.id, pause=work_pb2.Pause()))

    def release_migration_target(self) -> WorkerHandle | None:
        """Release the capacity that `pause` reserved, and return the worker that it was on."""
        target, self._migration_target = self._migration_target, None
        if target:
            target.num_sequences -= self._prompt.num_sequences
            target.unadmitted_tokens -= self._prompt.num_prefill_tokens
        return target

    def release(self, *, cancel: bool) -> None:
        """Release all reserved load. If `cancel` is set, also cancel the attempt on its workers."""
        if cancel:
            command = work_pb2.Order(request_id=self.id, cancel=work_pb2.Cancel())
            self.gen.send_command(command)
            if self.kv_sender and self._has_requested_transfer:
                self.kv_sender.send_command(command)
        self.release_migration_target()
        self._release_unadmitted_tokens()
        self._release_prefill()
        self._release_pending_blocks()
        self.gen.num_sequences -= self._num_sequences

    def _record_cached_tokens(self, cached_tokens: int) -> None:
        # A resumed attempt also hits the request's own output, which is not prompt cache usage.
        if not any(self._initial_outputs.values()):
            stream = self.state.stream
            stream.cached_tokens = max(stream.cached_tokens, cached_tokens)

    def _reserve_prefill(self, worker: WorkerHandle) -> None:
        self._prefill_worker = worker
        if worker is self.gen:
            self._backlog_tokens = self._unadmitted_tokens
        else:
            self._backlog_tokens = worker.count_uncached_tokens(self._prompt)
            worker.add_pending_blocks(self._prompt)
        worker.backlog_tokens += self._backlog_tokens

    def _release_prefill(self) -> None:
        worker, self._prefill_worker = self._prefill_worker, None
        if worker:
            worker.backlog_tokens -= self._backlog_tokens
            if worker is not self.gen:
                worker.remove_pending_blocks(self._prompt)

    def _release_unadmitted_tokens(self) -> None:
        self.gen.unadmitted_tokens -= self._unadmitted_tokens
        self._unadmitted_tokens = 0

    def _release_pending_blocks(self) -> None:
        if self._is_waiting_for_kv:
            self._is_waiting_for_kv = False
            self.gen.remove_pending_blocks(self._prompt)

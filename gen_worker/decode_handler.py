"""The commands of the generation role."""

from dataclasses import dataclass

from ..core.errors import InterruptedWorkError, TransferError, WireError
from ..core.request import FinishReason, TokenizedRequest, TokenLogprob
from ..core.tasks import gather_or_cancel
from ..ctx_worker.kv_send import send_kv
from ..ctx_worker.prefill import report_prefill_completion, start_prefill
from ..engine.sequence_groups.sequence_group import SequenceGroup
from ..engine.sequence_handle import SequenceHandle
from ..proto.codec import FINISH_REASON_TO_WIRE, decode_tokenized_request, require_fields
from ..proto.v1 import work_pb2
from ..scheduler.sequence import SequenceStatus
from ..worker.command_handler import CommandHandler
from ..worker.runtime import WorkerRuntime
from ..worker.update_buffer import UpdateBuffer
from .kv_receive import receive_kv
from .sequence_group_factory import create_sequence_group


@dataclass
class _RouterOutputSink:
    updates: UpdateBuffer
    request_id: int

    def add_token(self, choice: int, token: int, logprob: TokenLogprob | None) -> None:
        self.updates.add_token(self.request_id, choice, token, logprob)

    def finish_choice(self, choice: int, reason: FinishReason) -> None:
        self.updates.pending_update.finished.add(
            request_id=self.request_id, choice=choice, reason=FINISH_REASON_TO_WIRE[reason]
        )


class DecodeHandler(CommandHandler):
    """Acquires each request's prompt KV, decodes it, and migrates it when the worker drains."""

    role = "gen"

    def __init__(self, runtime: WorkerRuntime) -> None:
        super().__init__(runtime)
        self._groups_by_request: dict[int, SequenceGroup] = {}

    def handle_command(self, command: work_pb2.Order) -> None:
        request_id = command.request_id
        group = self._groups_by_request.get(request_id)
        match command.WhichOneof("kind"):
            case "start":
                self.start_task(request_id, self._run_request(request_id, command.start))
            case "cancel" if command.cancel.HasField("choice"):
                if group:
                    group.cancel_choice(command.cancel.choice)
            case "pause":
                self.start_task(request_id, self._pause_request(request_id, group))
            case "ship":
                self.start_task(request_id, self._migrate_kv(command.ship))
            case _:
                super().handle_command(command)

    async def _run_request(self, request_id: int, command: work_pb2.Start) -> None:
        require_fields(command, "outputs", "kv_source")
        local_version = self.runtime.weights_version.version
        if command.weight_version != local_version:
            raise InterruptedWorkError(
                f"Start.weight_version is {command.weight_version}, "
                f"but the worker's weights are version {local_version}"
            )
        request = decode_tokenized_request(command)
        outputs = {output.choice: list(output.token_ids) for output in command.outputs}
        self._validate_request(request, outputs)
        sink = _RouterOutputSink(self.updates, request_id)
        group = await create_sequence_group(self.runtime, request, outputs, sink)
        self._groups_by_request[request_id] = group
        try:
            await gather_or_cancel(
                *(
                    self._acquire_kv(request_id, command, choice, handle)
                    for choice, handle in group.parent_handles.items()
                )
            )
            first_handle = next(iter(group.parent_handles.values()))
            # After a KV transfer, the sender reports the prompt logprobs.
            has_prompt_logprobs = (
                request.sampling.prompt_logprobs is not None
                and not first_handle.sequence.missing_ranges
            )
            await report_prefill_completion(
                self.updates, request_id, first_handle, has_prompt_logprobs=has_prompt_logprobs
            )
            if request.sampling.max_tokens:
                await group.wait_until_finished()
            else:
                for choice in outputs:
                    sink.finish_choice(choice, "length")
        finally:
            group.close()
            del self._groups_by_request[request_id]

    def _validate_request(self, request: TokenizedRequest, outputs: dict[int, list[int]]) -> None:
        sampling = request.sampling
        max_tokens = sampling.max_tokens or 0
        token_ids = [*request.prompt, *sampling.logit_bias, *sampling.stop_token_ids]
        for sequence in (*request.banned_sequences, *outputs.values()):
            token_ids += sequence
        self.runtime.validate_tokens(token_ids, len(request.prompt) + max_tokens)
        for choice, output in outputs.items():
            if output and len(output) >= max_tokens:
                raise WireError(
                    f"Start.outputs: choice {choice} has {len(output)} tokens; "
                    f"expected fewer than max_tokens={max_tokens}"
                )

    async def _acquire_kv(
        self, request_id: int, command: work_pb2.Start, choice: int, handle: SequenceHandle
    ) -> None:
        """Add a parent sequence to the decode engine, with KV from `command.kv_source`."""
        runtime, sequence, sampling = self.runtime, handle.sequence, command.sampling
        num_prompt_logprobs = (
            sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None
        )
        prefill_engine = runtime.engine
        if command.kv_source == work_pb2.KV_SOURCE_PARTNER:
            prefill_engine = runtime.engines.select_prefill_engine(len(sequence.tokens))
        if prefill_engine is not runtime.engine:
            # Prefill on the colocated prefill engine, then fork its blocks into the decode engine.
            with start_prefill(
                runtime,
                prefill_engine,
                sequence.tokens[:],
                sampling.cache_salt,
                num_prompt_logprobs,
            ) as prefill_handle:
                await self._report_admission(request_id, prefill_handle)
                await prefill_handle.wait_until(lambda: prefill_handle.is_prefilled)
                handle.prompt_logprobs = prefill_handle.prompt_logprobs
                runtime.engine.add_sequence(handle, parent=prefill_handle.sequence)
            return
        # The decode engine needs no fork, and samples the first token in the last chunk's step.
        sequence.num_prompt_logprobs = num_prompt_logprobs
        if command.kv_source == work_pb2.KV_SOURCE_TRANSFER:
            sequence.max_local_prefill_tokens = command.local_prefill_max_tokens
        runtime.engine.add_sequence(handle)
        await self._report_admission(request_id, handle)
        if sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV:
            await receive_kv(runtime, self.updates, request_id, choice, handle)

    async def _report_admission(self, request_id: int, handle: SequenceHandle) -> None:
        await handle.wait_until(lambda: handle.is_admitted)
        num_cached_tokens = handle.sequence.num_cached_tokens
        self.runtime.num_cached_tokens += num_cached_tokens
        self.updates.pending_update.started.add(
            request_id=request_id, cached_tokens=num_cached_tokens
        )

    async def _pause_request(self, request_id: int, group: SequenceGroup | None) -> None:
        if group:
            await group.pause()
        self.updates.pending_update.paused.append(request_id)

    async def _migrate_kv(self, command: work_pb2.Ship) -> None:
        """Send the KV of a paused request's choice to its migration target."""
        tokens = list(command.tokens)
        group = self._groups_by_request.get(command.paused_request_id)
        for handle in group.handles if group else ():
            if handle.sequence.tokens == tokens and handle.sequence.is_prefilled:
                break
        else:
            raise TransferError(
                f"this worker no longer holds the KV of paused request {command.paused_request_id}"
            )
        # The transfer holds its own reference, because the request may be cancelled during a read.
        engine = self.runtime.engine
        blocks = engine.retain_blocks(handle.sequence)
        try:
            await send_kv(self.runtime, handle, command)
        finally:
            engine.release_blocks(blocks)

"""The step loop, with overlap scheduling: step n + 1 is launched before step n's output is read.

All methods run on one asyncio loop, so the scheduler and the block pool need no locks. One thread
launches device work, and another waits for it.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from ..core.errors import GenerationError, sanitize_error
from ..core.layout import BlockSpan, TokenRange
from ..scheduler.output import SchedulerOutput
from ..scheduler.scheduler import ScheduledStep, Scheduler
from ..scheduler.sequence import Sequence, SequenceStatus
from .outputs import ModelRunnerOutput
from .prefill_budget import PrefillBudget
from .runner_protocol import StepRunner
from .sampling.metadata import SamplingMetadata
from .sequence_handle import SequenceHandle


@dataclass
class _InFlightStep:
    step: ScheduledStep
    launch_time: float
    forward_future: Future[None]
    output_future: asyncio.Future[ModelRunnerOutput] | None = None


class Engine:
    """Runs the steps of `scheduler` on `runner`, and passes their outputs to sequence handles."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        prefill_budget: PrefillBudget,
        step_timeout_s: float,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.prefill_budget = prefill_budget
        self.num_prefilled_tokens = 0
        self.num_generated_tokens = 0
        self._step_timeout_s = step_timeout_s
        self._handles: dict[Sequence, SequenceHandle] = {}
        self._work_available = asyncio.Event()
        self._step_completed = asyncio.Event()
        self._last_completion_time = 0.0
        self._launch_thread = ThreadPoolExecutor(1, "launch")
        self._output_thread = ThreadPoolExecutor(1, "wait")
        scheduler.block_pool.release_listeners.append(self._work_available.set)

    def add_sequence(self, handle: SequenceHandle, parent: Sequence | None = None) -> None:
        """Queue `handle`, or fork it from `parent`, which may be in any engine on this pool."""
        sequence = handle.sequence
        self._handles[sequence] = handle
        if parent is None:
            self.scheduler.add_sequence(sequence)
        else:
            self.scheduler.fork_sequence(parent, sequence)
        if sequence.status is SequenceStatus.RUNNING:
            handle.record_progress()
        elif sequence.max_local_prefill_tokens is not None:
            self._admit_sequences()  # A lease must not wait for the in-flight step.
        self._work_available.set()

    def finish_kv_receive(self, handle: SequenceHandle) -> None:
        """Start decoding `handle`, whose KV transfer is complete and verified."""
        if handle.sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV:
            self.scheduler.finish_kv_receive(handle.sequence)
            handle.record_progress()
            self._work_available.set()

    def remove_sequence(self, handle: SequenceHandle) -> None:
        """Idempotent. The blocks are released once no in-flight step accesses them."""
        if self._handles.pop(handle.sequence, None):
            self.scheduler.remove_sequence(handle.sequence)
            self._work_available.set()

    def get_block_span(self, sequence: Sequence, token_range: TokenRange) -> BlockSpan:
        return self.scheduler.kv_cache_manager.get_block_span(sequence, token_range)

    def retain_blocks(self, sequence: Sequence) -> list[int]:
        """Keep the blocks of `sequence` allocated, even after its removal, for a KV transfer.

        Pass the result to `release_blocks`.
        """
        blocks = sequence.blocks
        self.scheduler.block_pool.retain(blocks)
        return blocks

    def release_blocks(self, blocks: list[int]) -> None:
        self.scheduler.block_pool.release(blocks)

    def notify(self) -> None:
        """Make an idle step loop try to schedule again."""
        self._work_available.set()

    def run_on_device[T](self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Run `work` on the launch thread, which orders its collectives with those of the steps."""
        return asyncio.get_running_loop().run_in_executor(self._launch_thread, work)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Recheck `condition` after each completed step."""
        while not condition():
            await self._step_completed.wait()

    async def wait_until_idle(self) -> None:
        await self.wait_until(lambda: not self.scheduler.num_steps_in_flight)

    async def run(self) -> None:
        """Run until cancelled. Raises if a step fails or exceeds `step_timeout_s`."""
        in_flight: _InFlightStep | None = None
        try:
            while True:
                in_flight = await self._run_step(in_flight)
        finally:
            self._launch_thread.shutdown(wait=False, cancel_futures=True)
            self._output_thread.shutdown(wait=False, cancel_futures=True)

    async def _run_step(self, previous: _InFlightStep | None) -> _InFlightStep | None:
        """Launch the next step, complete `previous`, and return the step that is now in flight."""
        self._work_available.clear()
        self._admit_sequences()
        can_launch = self._can_launch()
        step = self.scheduler.schedule(self._get_chunk_tokens()) if can_launch else None
        if step is None:
            if previous:
                await self._complete_step(previous)
            elif not (can_launch and self.scheduler.evict_idle_sequence()):
                self.runner.release_cpu_cores()
                await self._work_available.wait()
            return None
        forward_future = self._launch_forward(step.output)
        current = _InFlightStep(step, time.monotonic(), forward_future)
        for sequence in step.new_sequences:
            handle = self._handles[sequence]
            handle.needs_prepare_sampling = handle.needs_params_upload = True
        handles = self._get_handles_to_prepare(step)
        if previous and any(handle.has_logits_processor for _, handle in handles):
            # Logits processors need the previous token. Their host work overlaps the forward pass.
            await self._complete_step(previous)
            previous, handles = None, self._get_handles_to_prepare(step)
        self._launch_sampling(current, handles)
        if previous:
            await self._complete_step(previous)
        return current

    # The engines of `PrefillDecodeMultiplexer` override the next four methods.

    def _can_launch(self) -> bool:
        return True

    def _get_chunk_tokens(self) -> int:
        return self.prefill_budget.get_chunk_tokens()

    def _launch_forward(self, scheduler_output: SchedulerOutput) -> Future[None]:
        return self._launch_thread.submit(self.runner.execute_model, scheduler_output)

    def _record_step(
        self, num_prefill_tokens: int, num_decode_tokens: int, duration_s: float
    ) -> None:
        self.prefill_budget.record_step(num_prefill_tokens, num_decode_tokens, duration_s)

    def _admit_sequences(self) -> None:
        for sequence in self.scheduler.admit_sequences():
            self._handles[sequence].record_progress()

    def _get_handles_to_prepare(self, step: ScheduledStep) -> list[tuple[int, SequenceHandle]]:
        return [
            (batch_index, handle)
            for batch_index, handle in enumerate(map(self._handles.get, step.decode_sequences))
            if handle and handle.needs_prepare_sampling
        ]

    def _launch_sampling(
        self, in_flight: _InFlightStep, handles: list[tuple[int, SequenceHandle]]
    ) -> None:
        metadata = SamplingMetadata()
        for batch_index, handle in handles:
            try:
                handle.prepare_sampling(batch_index, metadata)
            except Exception as error:
                self._fail_sequence(handle, error)
        sampling_future = self._launch_thread.submit(self.runner.sample_tokens, metadata)

        def wait_for_output() -> ModelRunnerOutput:
            in_flight.forward_future.result()
            return sampling_future.result().get_output()

        loop = asyncio.get_running_loop()
        in_flight.output_future = loop.run_in_executor(self._output_thread, wait_for_output)

    async def _complete_step(self, in_flight: _InFlightStep) -> None:
        assert in_flight.output_future is not None
        try:
            async with asyncio.timeout(self._step_timeout_s):
                output = await in_flight.output_future
        except TimeoutError:
            raise GenerationError(
                f"a step took longer than step_timeout_s ({self._step_timeout_s} s)"
            ) from None
        step = in_flight.step
        self._update_stats(in_flight)
        self.scheduler.complete_step(step)
        self._process_prefill_outputs(step, output)
        self._process_decode_outputs(step, output)
        self._step_completed.set()
        self._step_completed.clear()

    def _update_stats(self, in_flight: _InFlightStep) -> None:
        step, now = in_flight.step, time.monotonic()
        num_prefill_tokens = sum(len(chunk.tokens) for chunk in step.output.chunks)
        num_decode_tokens = len(step.decode_sequences)
        # The device starts a step only after it has finished the previous one.
        start_time = max(in_flight.launch_time, self._last_completion_time)
        self._record_step(num_prefill_tokens, num_decode_tokens, now - start_time)
        self._last_completion_time = now
        self.num_prefilled_tokens += num_prefill_tokens
        self.num_generated_tokens += num_decode_tokens

    def _process_prefill_outputs(self, step: ScheduledStep, output: ModelRunnerOutput) -> None:
        for chunk_index, sequence in enumerate(step.prefill_sequences):
            if (handle := self._handles.get(sequence)) is None:
                continue
            if chunk_index in output.failed_chunks:
                self._fail_non_finite(handle, "the model's activations are not finite")
                continue
            chunk = step.output.chunks[chunk_index]
            if chunk_index in output.prompt_logprobs:
                handle.prompt_logprobs[chunk.start :] = output.prompt_logprobs[chunk_index]
            handle.record_progress(chunk.start + len(chunk.tokens))

    def _process_decode_outputs(self, step: ScheduledStep, output: ModelRunnerOutput) -> None:
        for batch_index, sequence in enumerate(step.decode_sequences):
            if (handle := self._handles.get(sequence)) is None:
                continue
            if not output.tokens[batch_index]:
                self._fail_non_finite(
                    handle, "the logits are not finite, or the sampling options ban every token"
                )
                continue
            try:
                handle.process_output(batch_index, output)
            except Exception as error:
                self._fail_sequence(handle, error)

    def _fail_non_finite(self, handle: SequenceHandle, reason: str) -> None:
        # The KV may contain NaN, which must not reach other requests through the prefix cache.
        self.scheduler.evict_cached_blocks(handle.sequence)
        self._fail_sequence(handle, GenerationError(reason))

    def _fail_sequence(self, handle: SequenceHandle, error: Exception) -> None:
        self.remove_sequence(handle)
        handle.fail(sanitize_error(error, "a request"))

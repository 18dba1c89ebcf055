"""Connects a sequence in an engine to the code that waits for it and consumes its outputs."""

import asyncio
from collections.abc import Callable

from ..core.errors import KvbatonError
from ..core.request import TokenLogprob
from ..scheduler.sequence import Sequence
from .outputs import ModelRunnerOutput
from .sampling.metadata import SamplingMetadata


class SequenceHandle:
    """A prefill-only sequence. To decode, override `prepare_sampling` and `process_output`."""

    # If set, the engine processes the previous token on the host before it samples the next.
    has_logits_processor = False

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.is_admitted = False
        self.is_prefilled = False
        self.prompt_logprobs: list[TokenLogprob] = []
        # If set, the engine calls `prepare_sampling` before it samples the next token.
        self.needs_prepare_sampling = False
        # If set, the sequence slot's sampler parameters on the device are stale.
        self.needs_params_upload = False
        self._error: KvbatonError | None = None
        self._progress_event = asyncio.Event()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Recheck `condition` after admission and each chunk. Raises if the sequence fails."""
        while not condition():
            if self._error:
                raise self._error
            await self._progress_event.wait()

    def record_progress(self, chunk_end: int = 0) -> None:
        """Record admission or, with `chunk_end`, a completed chunk that ends at that position."""
        self.is_admitted = True
        # The last chunk completes prefill even if the sequence was preempted while it ran.
        if self.sequence.is_prefilled or 0 < chunk_end == len(self.sequence.tokens) - 1:
            self.is_prefilled = True
            self.sequence.num_prompt_logprobs = None
        self._notify_waiters()

    def fail(self, error: KvbatonError) -> None:
        self._error = error
        self._notify_waiters()

    def prepare_sampling(self, batch_index: int, metadata: SamplingMetadata) -> None:
        """Add this sequence's sampling inputs to `metadata`."""
        self.needs_prepare_sampling = False

    def process_output(self, batch_index: int, output: ModelRunnerOutput) -> None:
        """Consume the tokens that were sampled at `batch_index`."""
        raise AssertionError("a decode token was scheduled for a prefill-only sequence")

    def _notify_waiters(self) -> None:
        self._progress_event.set()
        self._progress_event.clear()

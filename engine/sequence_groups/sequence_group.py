"""The state that all sequences of one request share, for any decoding strategy."""

import asyncio
from typing import Protocol

from ...core.errors import KvbatonError
from ...core.request import FinishReason, TokenizedRequest, TokenLogprob
from ...scheduler.sequence import Sequence
from ..engine import Engine
from ..sampling.metadata import LogprobsRequest
from ..sequence_handle import SequenceHandle


class OutputSink(Protocol):
    """Receives a request's output, by choice index."""

    def add_token(self, choice: int, token: int, logprob: TokenLogprob | None) -> None: ...
    def finish_choice(self, choice: int, reason: FinishReason) -> None: ...


class SequenceGroup:
    """The sequences of `request`, which fail together.

    `parent_handles` has, by choice index, the sequences that need a prefill or a KV transfer; all
    others are forked from them. The caller adds the parents to `engine`, awaits
    `wait_until_finished`, and always calls `close`.
    """

    def __init__(
        self, engine: Engine, request: TokenizedRequest, sink: OutputSink, root_hash: bytes
    ) -> None:
        sampling = request.sampling
        assert sampling.max_tokens is not None
        self.engine = engine
        self.request = request
        self.sink = sink
        self.parent_handles: dict[int, SequenceHandle] = {}
        self.handles: set[SequenceHandle] = set()
        self.max_length = len(request.prompt) + sampling.max_tokens
        self.stop_token_ids = frozenset(sampling.stop_token_ids)
        self.logprobs_request = None
        if sampling.logprobs is not None:
            is_greedy_or_beam = sampling.temperature == 0 or sampling.searches_beams
            is_raw = is_greedy_or_beam or sampling.logprobs_mode == "raw"
            self.logprobs_request = LogprobsRequest(sampling.logprobs, is_raw)
        self._root_hash = root_hash
        self._error: KvbatonError | None = None
        self._finished = asyncio.Event()

    def create_sequence(self, output_tokens: list[int], max_length: int) -> Sequence:
        return Sequence(self.request.prompt + output_tokens, max_length, self._root_hash)

    async def wait_until_finished(self) -> None:
        """Raises the group's error, if it failed."""
        await self._finished.wait()
        if self._error:
            raise self._error

    def cancel_choice(self, choice: int) -> None:
        """Stop `choice`, in which the router matched a stop string. Beam search ignores this."""

    def remove_sequence(self, handle: SequenceHandle) -> None:
        self.handles.discard(handle)
        self.engine.remove_sequence(handle)
        if not self.handles:
            self._finished.set()

    def fail(self, error: KvbatonError) -> None:
        self._error = error
        self.close()
        for handle in self.parent_handles.values():
            # The base method wakes the handle's waiters; the override would recurse.
            SequenceHandle.fail(handle, error)

    def close(self) -> None:
        for handle in list(self.handles):
            self.remove_sequence(handle)

    async def pause(self) -> None:
        """Stop decoding and pin the KV. Returns once the sink has received the last token."""
        for handle in self.handles:
            handle.sequence.max_length = len(handle.sequence.tokens)
            handle.sequence.is_pinned = True
        await self.engine.wait_until(self._has_no_decode_in_flight)

    def _has_no_decode_in_flight(self) -> bool:
        return all(
            handle.sequence.num_planned_tokens < len(handle.sequence.tokens)
            for handle in self.handles
        )


class GroupSequence(SequenceHandle):
    """A sequence whose failure fails its whole `group`."""

    def __init__(self, group: SequenceGroup, sequence: Sequence) -> None:
        super().__init__(sequence)
        self.group = group
        group.handles.add(self)

    def fail(self, error: KvbatonError) -> None:
        self.group.fail(error)

"""Batches a worker's events into updates for one router."""

import asyncio
from collections.abc import Callable

from ..core.errors import InterruptedWorkError, InvalidRequestError, KvbatonError, TransferError
from ..core.request import TokenLogprob
from ..proto.codec import encode_logprobs
from ..proto.v1 import work_pb2
from ..scheduler.block_hash import truncate_block_hash


class UpdateBuffer:
    """Accumulates events until the next update, which also carries `get_load_stats()`."""

    def __init__(self, get_load_stats: Callable[[], work_pb2.Load]) -> None:
        self._get_load_stats = get_load_stats
        self._flush_event = asyncio.Event()
        self._update = work_pb2.Report()
        # (request id, choice, token id)
        self._tokens: list[tuple[int, int, int]] = []
        # By index in `_tokens`.
        self._logprobs: dict[int, TokenLogprob] = {}
        # By block hash: True if the block was last stored, False if it was last evicted.
        self._cache_events: dict[bytes, bool] = {}

    @property
    def pending_update(self) -> work_pb2.Report:
        """The next update, to add events to. Accessing it requests a flush."""
        self._flush_event.set()
        return self._update

    def request_flush(self) -> None:
        self._flush_event.set()

    def add_token(
        self, request_id: int, choice: int, token_id: int, logprob: TokenLogprob | None
    ) -> None:
        if logprob is not None:
            self._logprobs[len(self._tokens)] = logprob
        self._tokens.append((request_id, choice, token_id))
        self._flush_event.set()

    def add_cache_event(self, block_hash: bytes, stored: bool) -> None:
        """Record that a block entered or left the prefix cache. This requests no flush."""
        self._cache_events[block_hash] = stored

    def add_failure(self, request_id: int, error: KvbatonError) -> None:
        failure = self.pending_update.failures.add(request_id=request_id, message=str(error))
        if isinstance(error, InvalidRequestError):
            failure.kind = work_pb2.FAILURE_KIND_INVALID
            failure.field, failure.message = error.field, error.problem
        elif isinstance(error, TransferError):
            failure.kind = work_pb2.FAILURE_KIND_TRANSFER
        elif isinstance(error, InterruptedWorkError):
            failure.kind = work_pb2.FAILURE_KIND_INTERRUPTED
        else:
            failure.kind = work_pb2.FAILURE_KIND_GENERATION

    async def wait_for_update(self, heartbeat_interval_s: float) -> work_pb2.Report:
        """Return the next update once a flush is requested, or after `heartbeat_interval_s`."""
        timer = asyncio.get_running_loop().call_later(heartbeat_interval_s, self._flush_event.set)
        try:
            await self._flush_event.wait()
        finally:
            timer.cancel()
        return self.pop_update()

    def pop_update(self) -> work_pb2.Report:
        """Return all buffered events as one update, and clear the buffer."""
        self._flush_event.clear()
        update, self._update = self._update, work_pb2.Report()
        if self._tokens:
            request_ids, choices, token_ids = zip(*self._tokens, strict=True)
            update.tokens.request_ids.extend(request_ids)
            update.tokens.choices.extend(choices)
            update.tokens.token_ids.extend(token_ids)
            self._tokens.clear()
        if self._logprobs:
            update.tokens.scored.extend(self._logprobs)
            update.tokens.logprobs.CopyFrom(encode_logprobs(self._logprobs.values()))
            self._logprobs.clear()
        for block_hash, stored in self._cache_events.items():
            hashes = update.cache.stored if stored else update.cache.evicted
            hashes.append(truncate_block_hash(block_hash))
        self._cache_events.clear()
        update.load.CopyFrom(self._get_load_stats())
        return update

"""Runs each KV transfer on all ranks. Only block ids, never KV, pass through the driver."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from ...core.handshake import KVEndpoint, PeerInfo, TransferKey, WeightsVersion
from ...core.layout import BlockSpan
from ...kvtransfer.transceiver import KVTransceiver
from .messages import (
    AppendSpansCommand,
    CancelCallCommand,
    PostReceiveCommand,
    RankCall,
    StartSendCommand,
    TransceiverStats,
)
from .multiprocess_executor import MultiprocessExecutor
from .rank_process import PendingCall, RankProcess

_CallsByRank = dict[RankProcess, PendingCall]


class MultiRankTransceiver:
    """Has the methods and guarantees of KVTransceiver. `local` is the driver rank's transceiver.

    The counters include another rank's part of a transfer only once that part has ended.
    """

    def __init__(
        self,
        local: KVTransceiver,
        executor: MultiprocessExecutor,
        get_peer_info: Callable[[], PeerInfo],
    ) -> None:
        self._local = local
        self._executor = executor
        self._get_peer_info = get_peer_info

    @property
    def bytes_sent(self) -> int:
        return self._local.bytes_sent + sum(stats.bytes_sent for stats in self._rank_stats)

    @property
    def bytes_received(self) -> int:
        return self._local.bytes_received + sum(stats.bytes_received for stats in self._rank_stats)

    @property
    def num_failures(self) -> int:
        return self._local.num_failures + sum(stats.num_failures for stats in self._rank_stats)

    @property
    def transports(self) -> dict[str, str]:
        items = (item for stats in self._rank_stats for item in stats.transports.items())
        return dict(items) | self._local.transports

    async def start(self) -> str:
        """Start the driver's transceiver; the executor's `start_transceivers` starts the rest."""
        return await self._local.start()

    async def close(self) -> None:
        await self._local.close()
        await self._executor.close()

    def post_receive(self, key: TransferKey, spans: list[BlockSpan]) -> asyncio.Future[None]:
        """Await the executor's `barrier` before `key` is given to a sender."""
        local_task = self._local.post_receive(key, spans)
        calls = self._start_calls(PostReceiveCommand(self._get_weights_version(), key, spans))
        return _AllRanksFuture(local_task, calls)

    async def send(
        self, key: TransferKey, endpoint: KVEndpoint, span_batches: AsyncIterator[list[BlockSpan]]
    ) -> None:
        calls = self._start_calls(StartSendCommand(self._get_weights_version(), key, endpoint))

        def broadcast_spans(spans: list[BlockSpan] | None) -> None:
            for process, call in calls.items():
                process.send_message(call.call_id, AppendSpansCommand(spans))

        async def tee_span_batches() -> AsyncIterator[list[BlockSpan]]:
            async for spans in span_batches:
                broadcast_spans(spans)
                yield spans
            broadcast_spans(None)

        local_task = asyncio.create_task(self._local.send(key, endpoint, tee_span_batches()))
        await _AllRanksFuture(local_task, calls)

    @property
    def _rank_stats(self) -> list[TransceiverStats]:
        return [process.stats for process in self._executor.rank_processes]

    def _get_weights_version(self) -> WeightsVersion:
        weights_version = self._get_peer_info().weights
        assert weights_version is not None
        return weights_version

    def _start_calls(self, command: RankCall) -> _CallsByRank:
        return {process: process.start_call(command) for process in self._executor.rank_processes}


class _AllRanksFuture(asyncio.Future[None]):
    """Completes only after every rank's part has. A failure or cancellation cancels the others."""

    def __init__(self, local_task: asyncio.Task[None], calls: _CallsByRank) -> None:
        super().__init__()
        self._local_task = local_task
        self._calls = calls
        self._pending_parts: set[asyncio.Future[Any]] = {local_task}
        self._pending_parts.update(call.future for call in calls.values())
        self._error: BaseException | None = None
        for part in self._pending_parts:
            part.add_done_callback(self._handle_part_done)

    def cancel(self, msg: object = None) -> bool:
        if self.done():
            return False
        self._cancel_parts(asyncio.CancelledError())
        # Replaces an earlier failure, or the awaiting task would miss its cancellation.
        self._error = asyncio.CancelledError()
        return True

    def _cancel_parts(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            self._local_task.cancel()
            for process, call in self._calls.items():
                process.send_message(call.call_id, CancelCallCommand())

    def _handle_part_done(self, part: asyncio.Future[Any]) -> None:
        self._pending_parts.remove(part)
        if error := asyncio.CancelledError() if part.cancelled() else part.exception():
            self._cancel_parts(error)
        if self._pending_parts:
            return
        if self._error is None:
            self.set_result(None)
        elif isinstance(self._error, asyncio.CancelledError):
            super().cancel()
        else:
            self.set_exception(self._error)

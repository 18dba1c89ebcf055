"""A non-driver rank: one thread executes the driver's steps, and the event loop transfers KV."""

import asyncio
import gc
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, assert_never

from ...core.errors import KvbatonError
from ...core.handshake import PeerInfo, WeightsVersion
from ...core.layout import BlockSpan
from ...core.settings.roles import WorkerSettings
from ...engine.distributed.tensor_parallel_group import TensorParallelGroup
from ...engine.executor import Executor
from ...engine.rank_loop import run_rank_loop
from ...kvtransfer.transceiver import KVTransceiver
from ...proto.codec import decode_peer_info
from ...proto.v1 import hello_pb2
from .messages import (
    AppendSpansCommand,
    CancelCallCommand,
    InitializeCommand,
    PingCommand,
    PostReceiveCommand,
    RankCall,
    RankMessage,
    RankReply,
    StartSendCommand,
    StartTransceiverCommand,
    TransceiverStats,
)
from .rank_channel import RankChannel

# When one rank dies, the others' collectives fail. They delay their exit, so that the driver
# reports the rank that failed first.
_EXIT_DELAY_S = 2.0

_SpanQueue = asyncio.Queue[list[BlockSpan] | None]


async def serve_rank(driver_socket: socket.socket) -> None:
    """Returns when the driver rank has exited."""
    driver_socket.sendall(b"!")  # The ready byte that `RankProcess.initialize` waits for.
    channel = await RankChannel.open(driver_socket)
    messages = channel.receive_messages()
    _, command = await anext(messages, (0, None))
    if not isinstance(command, InitializeCommand):
        return
    server = _RankServer(channel, command)
    message_task = asyncio.create_task(server.handle_messages(messages))
    device_task = asyncio.create_task(server.run_device_loop())
    await asyncio.wait([message_task, device_task], return_when=asyncio.FIRST_COMPLETED)
    if device_task.done() and isinstance(device_task.exception(), RuntimeError):
        await asyncio.wait([message_task], timeout=_EXIT_DELAY_S)
    (message_task if message_task.done() else device_task).result()


class _RankServer:
    _peer_info: PeerInfo

    def __init__(self, channel: RankChannel, command: InitializeCommand) -> None:
        self._channel = channel
        self._rank, self._token = command.rank, command.token
        self._settings = WorkerSettings.model_validate_json(command.settings_json)
        self._transceiver: KVTransceiver | None = None
        self._calls: dict[int, asyncio.Future[Any]] = {}
        # By call id. A queue is bounded by the prompt's number of chunks and the transfer timeout.
        self._span_queues: dict[int, _SpanQueue] = {}
        loop = asyncio.get_running_loop()
        self._run_on_device = partial(loop.run_in_executor, ThreadPoolExecutor(1))
        self._executor_future = self._run_on_device(self._build_executor, command)

    async def run_device_loop(self) -> None:
        await self._run_on_device(run_rank_loop, await self._executor_future)

    async def handle_messages(self, messages: AsyncIterator[tuple[int, RankMessage]]) -> None:
        async for call_id, message in messages:
            match message:
                case AppendSpansCommand(spans):
                    if call_id in self._span_queues:
                        self._span_queues[call_id].put_nowait(spans)
                case CancelCallCommand():
                    if call_id in self._calls:
                        self._calls[call_id].cancel()
                case _:
                    assert isinstance(message, RankCall)
                    call = self._calls[call_id] = self._start_call(call_id, message)
                    call.add_done_callback(partial(self._send_reply, call_id))

    def _build_executor(self, command: InitializeCommand) -> Executor:
        settings, rendezvous_path = self._settings, Path(command.rendezvous_path)
        group = TensorParallelGroup(settings, self._rank, rendezvous_path, settings.start_timeout_s)
        return Executor(settings, Path(command.model_directory), group)

    def _start_call(self, call_id: int, command: RankCall) -> asyncio.Future[Any]:
        match command:
            case PingCommand():
                return asyncio.create_task(asyncio.sleep(0))
            case StartTransceiverCommand(serialized_peer_info):
                return asyncio.create_task(self._start_transceiver(serialized_peer_info))
            case PostReceiveCommand(weights_version, key, spans):
                return self._prepare_transceiver(weights_version).post_receive(key, spans)
            case StartSendCommand(weights_version, key, endpoint):
                transceiver = self._prepare_transceiver(weights_version)
                queue = self._span_queues[call_id] = _SpanQueue()
                return asyncio.create_task(transceiver.send(key, endpoint, _iterate_spans(queue)))
            case _:
                assert_never(command)

    async def _start_transceiver(self, serialized_peer_info: bytes) -> str:
        self._peer_info = decode_peer_info(hello_pb2.Hello.FromString(serialized_peer_info))
        executor = await self._executor_future
        self._transceiver = KVTransceiver(
            executor.kv_cache.paged_cache,
            lambda: self._peer_info,
            self._settings,
            self._token,
            self._rank,
            self._settings.tensor_parallel_size,
        )
        gc.freeze()  # A full collection during a step would stall every rank.
        return await self._transceiver.start()

    def _prepare_transceiver(self, weights_version: WeightsVersion) -> KVTransceiver:
        """Return the transceiver, with `weights_version` in its peer info."""
        assert self._transceiver is not None
        self._peer_info = replace(self._peer_info, weights=weights_version)
        return self._transceiver

    def _send_reply(self, call_id: int, call: asyncio.Future[Any]) -> None:
        del self._calls[call_id]
        self._span_queues.pop(call_id, None)
        reply = RankReply(self._get_stats())
        if error := asyncio.CancelledError() if call.cancelled() else call.exception():
            reply.error = str(error) if isinstance(error, KvbatonError) else repr(error)
        else:
            reply.address = call.result()
        self._channel.send_message(call_id, reply)

    def _get_stats(self) -> TransceiverStats:
        if (transceiver := self._transceiver) is None:
            return TransceiverStats()
        return TransceiverStats(
            transceiver.bytes_sent,
            transceiver.bytes_received,
            transceiver.num_failures,
            transceiver.transports,
        )


async def _iterate_spans(queue: _SpanQueue) -> AsyncIterator[list[BlockSpan]]:
    while (spans := await queue.get()) is not None:
        yield spans

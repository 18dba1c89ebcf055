"""The send side of one connection, which multiplexes any number of transfers."""

import asyncio
import logging
from contextlib import AsyncExitStack
from functools import partial

import grpc

from ..core.errors import KvbatonError, TransferError, WireError
from ..core.handshake import TransferKey
from ..core.tasks import gather_or_cancel
from ..proto.codec import parse_message
from ..proto.rpc import open_channel
from ..proto.v1.transfer_pb2 import CarryRequest, CarryResponse
from .context import TransceiverContext
from .frames import KVRegion, decode_transfer_key, encode_transfer_key
from .handshake import initiate_handshake, negotiate_transport
from .stream import MessageStream, open_client_stream
from .transports.base import TransportSender

MAX_QUEUED_REQUESTS = 1 << 16

logger = logging.getLogger(__name__)


class SendConnection:
    """Connects in the background to the rank of worker `peer_instance_id` at `address`.

    When the connection closes, all transfers on it fail with `close_reason`.
    """

    def __init__(self, context: TransceiverContext, peer_instance_id: str, address: str) -> None:
        self.context = context
        self.peer_instance_id = peer_instance_id
        self.address = address
        # None unless the connection is established.
        self.transport_name: str | None = None
        self.close_reason: str | None = None
        # Each future resolves to a rejection reason, or to None if the commit was acknowledged.
        self.results: dict[TransferKey, asyncio.Future[str | None]] = {}
        self._transport: TransportSender
        self._connected_event = asyncio.Event()
        self._send_queue: asyncio.Queue[CarryRequest] = asyncio.Queue(MAX_QUEUED_REQUESTS)
        self._free_buffers: list[int] = []
        self._in_flight_buffers: set[int] = set()
        # Waiters acquire in FIFO order, so a long transfer cannot starve a short one.
        self._buffer_semaphore = asyncio.Semaphore(0)
        self.task = asyncio.create_task(self._run())

    def close(self, reason: str) -> None:
        self._mark_closed(reason)
        self.task.cancel()

    def enqueue_request(self, request: CarryRequest) -> None:
        if self._send_queue.full():
            self.close(
                f"the receiver has stopped reading; {MAX_QUEUED_REQUESTS} requests are unsent"
            )
        else:
            self._send_queue.put_nowait(request)

    async def get_buffer_bytes(self) -> int:
        """Return the size of a staging buffer, once the transport has been negotiated."""
        await self._connected_event.wait()
        return self._transport.offer.slot_bytes

    async def pack_frame(
        self, key: TransferKey, region: KVRegion, blocks: list[int]
    ) -> CarryRequest:
        """Wait for a free staging buffer, and copy `region` from `blocks` into it.

        The caller must enqueue the returned request; otherwise the buffer leaks.
        """
        await self._buffer_semaphore.acquire()
        buffer_index = self._free_buffers.pop()
        try:
            if self.close_reason:
                raise TransferError(self.close_reason)
            copier, buffers = self.context.copier, self._transport.buffers
            frame = await copier.run(
                partial(copier.pack_frame, key, region, blocks, buffers, buffer_index)
            )
        except BaseException:
            self._release_buffer(buffer_index)
            raise
        return CarryRequest(ticket=encode_transfer_key(key), frame=frame)

    def _release_buffer(self, buffer_index: int) -> None:
        self._free_buffers.append(buffer_index)
        self._buffer_semaphore.release()

    def _mark_closed(self, reason: str) -> None:
        self.close_reason = self.close_reason or reason
        self.transport_name = None
        for result in self.results.values():
            if not result.done():
                result.set_result(self.close_reason)

    async def _run(self) -> None:
        async with AsyncExitStack() as exit_stack:
            try:
                stream = await self._connect(exit_stack)
                await gather_or_cancel(self._write_requests(stream), self._read_responses(stream))
            except grpc.aio.AioRpcError as error:
                self._mark_closed(f"{error.code().name}: {error.details()}")
            except TimeoutError:
                self._mark_closed("timed out waiting for the receiver")
            except KvbatonError as error:
                self._mark_closed(str(error))
            except Exception as error:
                logger.exception("the KV connection to %s failed", self.address)
                self._mark_closed(repr(error))

    async def _connect(self, exit_stack: AsyncExitStack) -> MessageStream:
        context, settings = self.context, self.context.settings
        channel = await exit_stack.enter_async_context(open_channel(self.address, settings))
        stream = open_client_stream(channel, context.cluster_token)
        async with asyncio.timeout(settings.peer_timeout_s):
            await initiate_handshake(context, stream, self.peer_instance_id)
        async with asyncio.timeout(settings.transfer_timeout_s):
            self._transport = await negotiate_transport(context, stream, self.address, exit_stack)
        for buffer_index in range(self._transport.offer.num_slots):
            self._release_buffer(buffer_index)
        self.transport_name = self._transport.offer.transport
        self._connected_event.set()
        return stream

    async def _write_requests(self, stream: MessageStream) -> None:
        while True:
            request = await self._send_queue.get()
            async with asyncio.timeout(self.context.settings.transfer_timeout_s):
                if not request.HasField("frame"):
                    await stream.write(request.SerializeToString())
                    continue
                frame = request.frame
                self._in_flight_buffers.add(frame.slot)
                self.context.bytes_sent += frame.payload_bytes
                await stream.write(request.SerializeToString())
                await self._transport.send_payload(frame.slot, frame.payload_bytes)

    async def _read_responses(self, stream: MessageStream) -> None:
        while True:
            response = parse_message(CarryResponse, await stream.read())
            for buffer_index in response.released_slots:
                if buffer_index not in self._in_flight_buffers:
                    raise WireError(
                        f"the receiver released buffer {buffer_index}, which is not in flight"
                    )
                self._in_flight_buffers.remove(buffer_index)
                self._release_buffer(buffer_index)
            for outcome in response.outcomes:
                result = self.results.get(decode_transfer_key(outcome.ticket))
                if result and not result.done():
                    reason = outcome.refusal or "the receiver gave no rejection reason"
                    result.set_result(None if outcome.HasField("committed") else reason)

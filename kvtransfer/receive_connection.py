"""The receive side of one connection, which demultiplexes messages by transfer key."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack

from ..core.errors import TransferError, WireError
from ..core.handshake import TransferKey
from ..core.tasks import gather_or_cancel
from ..proto.codec import parse_message, require_fields
from ..proto.v1.transfer_pb2 import CarryRequest, CarryResponse, Commit, Frame, Offer, Outcome
from .context import TransceiverContext
from .frames import decode_index_range, decode_transfer_key, encode_transfer_key
from .handshake import MAX_BUFFERS, accept_handshake, accept_transport
from .receiver import KVReceiver
from .stream import MessageStream
from .transports.base import TransportReceiver

MAX_UNSENT_RESULTS = 1 << 16


class ReceiveConnection:
    """Serves one sending rank. `receivers` holds the posted receives, by transfer id."""

    def __init__(
        self,
        context: TransceiverContext,
        stream: MessageStream,
        receivers: Mapping[bytes, KVReceiver],
    ) -> None:
        self.peer_instance_id = ""
        # None unless the connection is established.
        self.transport_name: str | None = None
        self._context = context
        self._stream = stream
        self._receivers = receivers
        self._open_transfers: dict[TransferKey, KVReceiver] = {}
        self._busy_buffers: set[int] = set()
        # The read loop runs ahead of the dispatch loop, so several payloads can be in flight.
        self._requests: asyncio.Queue[CarryRequest] = asyncio.Queue(MAX_BUFFERS)
        self._pending_response = CarryResponse()
        self._flush_event = asyncio.Event()

    async def run(self) -> None:
        """Serve the connection until it fails or is cancelled."""
        async with AsyncExitStack() as exit_stack:
            async with asyncio.timeout(self._context.settings.transfer_timeout_s):
                self.peer_instance_id = await accept_handshake(self._context, self._stream)
                transport, offer = await accept_transport(self._context, self._stream, exit_stack)
            self.transport_name = offer.transport
            try:
                await gather_or_cancel(
                    self._read_requests(transport, offer),
                    self._dispatch_requests(transport),
                    self._write_responses(),
                )
            finally:
                self.transport_name = None
                for receiver in self._open_transfers.values():
                    receiver.fail(f"the connection from {self.peer_instance_id} closed")

    def release_buffer(self, buffer_index: int) -> None:
        """Allow the sender to reuse a staging buffer."""
        self._busy_buffers.remove(buffer_index)
        self._pending_response.released_slots.append(buffer_index)
        self._flush_event.set()

    def send_result(self, key: TransferKey, rejection_reason: str | None) -> None:
        """End the transfer on this connection. A `rejection_reason` of None acknowledges it."""
        self._open_transfers.pop(key, None)
        if rejection_reason is None:
            result = Outcome(ticket=encode_transfer_key(key), committed=Commit())
        else:
            result = Outcome(ticket=encode_transfer_key(key), refusal=rejection_reason)
        self._pending_response.outcomes.append(result)
        self._flush_event.set()

    async def _read_requests(self, transport: TransportReceiver, offer: Offer) -> None:
        while True:
            request = parse_message(CarryRequest, await self._stream.read())
            require_fields(request, "ticket")
            if len(self._pending_response.outcomes) > MAX_UNSENT_RESULTS:
                raise TransferError(
                    f"the sender has stopped reading; over {MAX_UNSENT_RESULTS} results are unsent"
                )
            if request.HasField("frame"):
                self._reserve_buffer(request.frame, offer)
                async with asyncio.timeout(self._context.settings.transfer_timeout_s):
                    await transport.start_receive(request.frame.slot, request.frame.payload_bytes)
            await self._requests.put(request)

    def _reserve_buffer(self, frame: Frame, offer: Offer) -> None:
        if frame.slot >= offer.num_slots or frame.slot in self._busy_buffers:
            raise WireError(
                f"Frame.slot is {frame.slot}; expected a free buffer index below {offer.num_slots}"
            )
        if not 0 < frame.payload_bytes <= offer.slot_bytes:
            raise WireError(
                f"Frame.payload_bytes is {frame.payload_bytes}; "
                f"expected 1 to slot_bytes={offer.slot_bytes}"
            )
        self._busy_buffers.add(frame.slot)

    async def _dispatch_requests(self, transport: TransportReceiver) -> None:
        while True:
            request = await self._requests.get()
            key = decode_transfer_key(request.ticket)
            if request.HasField("open"):
                self._handle_open(key, decode_index_range(request.open.heads))
            elif request.HasField("frame"):
                await self._handle_frame(key, request.frame, transport)
            elif (receiver := self._open_transfers.get(key)) is None:
                if request.HasField("commit"):
                    self._reject_closed_transfer(key)
            elif request.HasField("commit"):
                receiver.enqueue_commit(self)
            elif request.HasField("abort"):
                receiver.fail("the sender aborted the transfer")
            else:  # A request with only a key is a keepalive.
                receiver.record_progress()

    def _handle_open(self, key: TransferKey, heads: range) -> None:
        if key in self._open_transfers:
            self._open_transfers[key].fail("the sender opened the transfer twice")
            return
        try:
            receiver = self._receivers.get(key.transfer_id)
            if receiver is None:
                raise TransferError("the transfer id is unknown, used or expired")
            if receiver.key != key:
                raise TransferError(
                    "content_digest differs: the KV is for other tokens, cache_salt or weights"
                )
            receiver.add_source(self, heads)
            self._open_transfers[key] = receiver
        except TransferError as error:
            self._context.num_failures += 1
            self.send_result(key, str(error))

    async def _handle_frame(
        self, key: TransferKey, frame: Frame, transport: TransportReceiver
    ) -> None:
        async with asyncio.timeout(self._context.settings.transfer_timeout_s):
            payload = await transport.wait_for_payload(frame.slot, frame.payload_bytes)
        if receiver := self._open_transfers.get(key):
            receiver.enqueue_frame(self, frame, payload)
        else:
            self.release_buffer(frame.slot)
            self._reject_closed_transfer(key)

    def _reject_closed_transfer(self, key: TransferKey) -> None:
        self.send_result(key, "the transfer is not open")

    async def _write_responses(self) -> None:
        while True:
            await self._flush_event.wait()
            self._flush_event.clear()
            response, self._pending_response = self._pending_response, CarryResponse()
            await self._stream.write(response.SerializeToString())

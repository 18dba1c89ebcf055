"""The fallback transport: payloads are raw messages on the connection's own gRPC stream."""

from torch import Tensor

from ...core.errors import WireError
from ...proto.v1.transfer_pb2 import Offer
from .base import (
    HOST_BUFFER_BYTES,
    MIB,
    NUM_HOST_BUFFERS,
    TransportContext,
    TransportReceiver,
    TransportSender,
)

# Fixed by the wire protocol. gRPC copies a message several times, so it must fit the CPU cache.
MESSAGE_BYTES = 2 * MIB


class GrpcSender(TransportSender):
    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        _raise_malloc_trim_threshold()
        self.buffers = context.allocate_host_buffers(NUM_HOST_BUFFERS, HOST_BUFFER_BYTES)

    async def send_payload(self, buffer_index: int, num_bytes: int) -> None:
        for chunk in _split_payload(self.buffers[buffer_index, :num_bytes]):
            await self.context.stream.write(bytes(chunk))


class GrpcReceiver(TransportReceiver):
    def __init__(self, context: TransportContext, offer: Offer) -> None:
        super().__init__(context, offer)
        _raise_malloc_trim_threshold()
        self.buffers = context.allocate_host_buffers(offer.num_slots, offer.slot_bytes)

    async def start_receive(self, buffer_index: int, num_bytes: int) -> None:
        for chunk in _split_payload(self.buffers[buffer_index, :num_bytes]):
            message = await self.context.stream.read()
            if len(message) != len(chunk):
                raise WireError(
                    f"a payload message has {len(message)} bytes; expected {len(chunk)}"
                )
            chunk[:] = message


def _split_payload(payload: Tensor) -> list[memoryview]:
    data = payload.numpy().data
    return [data[start : start + MESSAGE_BYTES] for start in range(0, len(data), MESSAGE_BYTES)]


def _raise_malloc_trim_threshold() -> None:
    """Keep freed messages mapped, so that the next ones cause no page faults.

    glibc sets its trim threshold to twice the size of the largest block that was ever freed.
    """
    bytes(30 * MIB)

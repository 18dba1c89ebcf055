"""The transport interface. A transport carries only payloads; frame headers always use gRPC.

Each payload occupies one of a fixed number of staging buffers ("slots" in the wire protocol) until
the receiver releases it.
"""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import TransferError
from ...proto.v1.transfer_pb2 import Answer, Offer
from ..context import TransceiverContext
from ..stream import MessageStream

XXH3 = "xxh3_64"
WEIGHTED_SUM = "weighted_sum_64"
MIB = 1 << 20
# Staging buffers in host memory. Smaller ones would fit in the CPU cache, but the per-frame
# messages and thread switches cost more than that saves. The total is a power of two, because torch
# rounds pinned allocations up to one.
NUM_HOST_BUFFERS = 4
HOST_BUFFER_BYTES = 32 * MIB


class TransportContext:
    """The resources of one side of a transport.

    That side is constructed on the copier's thread, and `cleanup` is later closed on it too.
    """

    def __init__(
        self, transceiver_context: TransceiverContext, stream: MessageStream, cleanup: ExitStack
    ) -> None:
        self.copier = transceiver_context.copier
        self.settings = transceiver_context.settings
        self.cluster_token = transceiver_context.cluster_token
        self.stream = stream
        self.cleanup = cleanup

    def allocate_host_buffers(self, num_buffers: int, buffer_bytes: int) -> Tensor:
        pin_memory = self.copier.is_gpu
        return torch.empty(num_buffers, buffer_bytes, dtype=torch.uint8, pin_memory=pin_memory)

    def require_plaintext(self, transport_name: str) -> None:
        if self.settings.cluster_tls_ca is not None:
            raise TransferError(
                f"transport {transport_name!r} is unencrypted and cannot be used when "
                "cluster_tls_ca is set"
            )


class TransportSender:
    """The send side. The default methods suit a receiver that maps the sender's buffers.

    A subclass's constructor sets `buffers`, and the transport-specific fields of `offer`.
    """

    buffers: Tensor  # uint8 [num_buffers, buffer_bytes]

    def __init__(self, context: TransportContext) -> None:
        self.context = context
        self.offer = Offer()

    async def connect(self, address: str, answer: Answer) -> None:
        """Complete the setup, after the receiver at `address` has accepted the offer."""

    async def send_payload(self, buffer_index: int, num_bytes: int) -> None:
        """Start to send a payload. Called right after its header is written."""


class TransportReceiver:
    """The receive side. The default methods suit a receiver that maps the sender's buffers.

    A subclass's constructor sets `buffers`, and the transport-specific fields of `answer`.
    """

    buffers: Tensor  # uint8 [num_buffers, buffer_bytes]

    def __init__(self, context: TransportContext, offer: Offer) -> None:
        self.context = context
        self.answer = Answer()

    async def connect(self) -> None:
        """Complete the setup, after the sender has received `answer`."""

    async def start_receive(self, buffer_index: int, num_bytes: int) -> None:
        """Start to receive a payload. Called right after its header is read."""

    async def wait_for_payload(self, buffer_index: int, num_bytes: int) -> Tensor:
        """Return the payload, which stays valid until its buffer is released."""
        return self.buffers[buffer_index, :num_bytes]


class TransportSpec(NamedTuple):
    """Either side raises TransferError or OSError during setup if the transport is unusable."""

    sender_type: type[TransportSender]
    receiver_type: type[TransportReceiver]
    checksum: str = XXH3

"""Staging buffers on the sender's GPU, read directly by the receiver's scatter kernel."""

import torch

from ...core.errors import TransferError
from ...proto.v1.transfer_pb2 import Offer
from .base import MIB, TransportContext, TransportReceiver, TransportSender

NUM_BUFFERS = 2
# A frame's messages take longer than its kernels, so frames are as large as free memory allows.
MAX_BUFFER_BYTES = 256 * MIB
MIN_BUFFER_BYTES = 2 * MIB
FREE_MEMORY_FRACTION = 1 / 8


class CudaIpcSender(TransportSender):
    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        device = _require_gpu(context, "sender")
        from ..cuda_memory import allocate_ipc_memory

        free_bytes, _ = torch.cuda.mem_get_info(device)
        budget_bytes = int(free_bytes * FREE_MEMORY_FRACTION / NUM_BUFFERS)
        if budget_bytes < MIN_BUFFER_BYTES:
            raise TransferError(
                f"the sender's GPU has only {free_bytes // MIB} MiB free; lower buffer_size_gb"
            )
        buffer_bytes = min(MAX_BUFFER_BYTES, 1 << (budget_bytes.bit_length() - 1))
        memory, handle = allocate_ipc_memory(NUM_BUFFERS * buffer_bytes, device, context.cleanup)
        self.buffers = memory.view(NUM_BUFFERS, buffer_bytes)
        self.offer.cuda_ipc_handle = handle


class CudaIpcReceiver(TransportReceiver):
    def __init__(self, context: TransportContext, offer: Offer) -> None:
        super().__init__(context, offer)
        device = _require_gpu(context, "receiver")
        from ..cuda_memory import map_ipc_memory

        num_bytes = offer.num_slots * offer.slot_bytes
        memory = map_ipc_memory(offer.cuda_ipc_handle, num_bytes, device, context.cleanup)
        self.buffers = memory.view(offer.num_slots, offer.slot_bytes)


def _require_gpu(context: TransportContext, side: str) -> torch.device:
    if not context.copier.is_gpu:
        raise TransferError(f"the {side}'s KV cache is not on a GPU")
    return context.copier.device

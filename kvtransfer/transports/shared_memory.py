"""Staging buffers in a memfd that both processes map.

A memfd has no file system path: it is freed when the last process unmaps it, only the same user
can open it, and the size of /dev/shm does not limit it.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
import sys
from pathlib import Path

import torch
from torch import Tensor

from ...core.errors import TransferError
from ...proto.v1.transfer_pb2 import MemoryFile, Offer
from .base import (
    HOST_BUFFER_BYTES,
    NUM_HOST_BUFFERS,
    TransportContext,
    TransportReceiver,
    TransportSender,
)

MEMFD_NAME_PREFIX = "kvbaton-"

# From the Linux ABI. A Python built against an old glibc, such as conda-forge's, lacks these
# constants and os.memfd_create, even where the running glibc and kernel support them.
_MFD_CLOEXEC = 0x1
_MFD_ALLOW_SEALING = 0x2
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 0x2


def create_memfd(name: str) -> int:
    """Return the descriptor of a new, empty memfd that allows sealing."""
    if sys.platform != "linux":
        raise TransferError(f"memfd requires Linux, but the platform is {sys.platform}")
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, f"memfd_create failed: {os.strerror(errno)}")
    return descriptor


class SharedMemorySender(TransportSender):
    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        name = secrets.token_hex(16)
        descriptor = create_memfd(MEMFD_NAME_PREFIX + name)
        context.cleanup.callback(os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, NUM_HOST_BUFFERS * HOST_BUFFER_BYTES)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        self.buffers = _map_buffers(context, descriptor, NUM_HOST_BUFFERS, HOST_BUFFER_BYTES)
        self.offer.memory_file.CopyFrom(
            MemoryFile(pid=os.getpid(), descriptor=descriptor, name=name)
        )


class SharedMemoryReceiver(TransportReceiver):
    def __init__(self, context: TransportContext, offer: Offer) -> None:
        super().__init__(context, offer)
        memfd = offer.memory_file
        path = Path(f"/proc/{memfd.pid}/fd/{memfd.descriptor}")
        # If the sender is on another host, this pid and descriptor may refer to an unrelated file.
        expected_target = f"/memfd:{MEMFD_NAME_PREFIX}{memfd.name} (deleted)"
        if not path.is_symlink() or str(path.readlink()) != expected_target:
            raise TransferError(f"the sender's memfd is not visible to the receiver at {path}")
        with path.open("r+b", buffering=0) as file:
            # Reading past the end of a mapped file would raise SIGBUS.
            is_sealed = fcntl.fcntl(file, _F_GET_SEALS) & _F_SEAL_SHRINK
            num_bytes = offer.num_slots * offer.slot_bytes
            if not is_sealed or file.seek(0, os.SEEK_END) < num_bytes:
                raise TransferError(
                    f"the memfd is smaller than {num_bytes} bytes, or lacks F_SEAL_SHRINK"
                )
            self.buffers = _map_buffers(context, file.fileno(), offer.num_slots, offer.slot_bytes)


def _map_buffers(
    context: TransportContext, descriptor: int, num_buffers: int, buffer_bytes: int
) -> Tensor:
    """The file stays mapped while any view of the returned tensor exists."""
    memory = torch.frombuffer(mmap.mmap(descriptor, num_buffers * buffer_bytes), dtype=torch.uint8)
    if context.copier.is_gpu:
        from ..cuda_memory import pin_host_memory

        pin_host_memory(memory, context.cleanup)
    return memory.view(num_buffers, buffer_bytes)

"""Tensors over pinned and IPC memory, which torch cannot create. Import it only on a GPU."""

from contextlib import ExitStack

import torch
from cuda.bindings import driver
from torch import Tensor

from ..core.cuda_ipc import call_driver, get_ipc_handle, open_ipc_handle


def bind_thread(device: torch.device) -> None:
    """Make `device` current on this thread, with a stream independent of the engine's."""
    cuda_device = call_driver(driver.cuDeviceGet, device.index)
    context = call_driver(driver.cuDevicePrimaryCtxRetain, cuda_device)
    call_driver(driver.cuCtxSetCurrent, context)
    torch.cuda.set_stream(torch.cuda.Stream(device))


def pin_host_memory(memory: Tensor, cleanup: ExitStack) -> None:
    """Page-lock an existing host tensor until `cleanup` closes."""
    call_driver(driver.cuMemHostRegister, memory.data_ptr(), memory.nbytes, 0)
    # The closure references the tensor, so its memory stays mapped until it is unregistered.
    cleanup.callback(lambda: driver.cuMemHostUnregister(memory.data_ptr()))


def allocate_ipc_memory(
    num_bytes: int, device: torch.device, cleanup: ExitStack
) -> tuple[Tensor, bytes]:
    """Return a new uint8 tensor, valid until `cleanup` closes, and its IPC handle.

    This bypasses torch's caching allocator, because a handle exposes its whole allocation.
    """
    pointer = call_driver(driver.cuMemAlloc, num_bytes)
    cleanup.callback(driver.cuMemFree, pointer)
    handle = get_ipc_handle(int(pointer))
    return _wrap_pointer(int(pointer), num_bytes, device), handle


def map_ipc_memory(
    handle: bytes, num_bytes: int, device: torch.device, cleanup: ExitStack
) -> Tensor:
    """Return another process's allocation as a uint8 tensor, valid until `cleanup` closes."""
    return _wrap_pointer(open_ipc_handle(handle, num_bytes, cleanup), num_bytes, device)


def _wrap_pointer(address: int, num_bytes: int, device: torch.device) -> Tensor:
    # torch's public constructors query the pointer's owning GPU, which may not be visible here.
    storage = torch._C._construct_storage_from_data_pointer(address, device, num_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)

"""CUDA IPC through the driver API, for KV transfers and weight updates.

cuda-bindings is installed only on Linux, so import this module lazily. Failures raise
TransferError. The memory functions need a current CUDA context on the calling thread.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cuda.bindings import driver

from .cuda_errors import check_cuda_result
from .errors import TransferError

IPC_HANDLE_BYTES = 64


def call_driver(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call a driver API function and return its values. The error names the function."""
    return check_cuda_result(
        function(*arguments), lambda reason: TransferError(f"{function.__name__}: {reason}")
    )


@contextmanager
def use_primary_context(device_index: int) -> Iterator[None]:
    """Make the device's primary context, which torch uses, current until the block exits."""
    device = call_driver(driver.cuDeviceGet, device_index)
    context = call_driver(driver.cuDevicePrimaryCtxRetain, device)
    call_driver(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        call_driver(driver.cuCtxPopCurrent)
        call_driver(driver.cuDevicePrimaryCtxRelease, device)


def synchronize_context() -> None:
    call_driver(driver.cuCtxSynchronize)


def get_allocation_range(address: int) -> tuple[int, int]:
    """Return the base address and the size in bytes of the allocation that contains `address`."""
    base_address, num_bytes = call_driver(driver.cuMemGetAddressRange, address)
    return int(base_address), num_bytes


def get_ipc_handle(base_address: int) -> bytes:
    """Return the serialized handle of an allocation. It exposes the whole allocation."""
    handle = call_driver(driver.cuIpcGetMemHandle, base_address)
    return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)


def open_ipc_handle(serialized_handle: bytes, num_bytes: int, cleanup: ExitStack) -> int:
    """Map another process's allocation until `cleanup` closes, and return its local address.

    The allocation must have at least `num_bytes` bytes.
    """
    if len(serialized_handle) != IPC_HANDLE_BYTES:
        raise TransferError(
            f"the CUDA IPC handle has {len(serialized_handle)} bytes; expected {IPC_HANDLE_BYTES}"
        )
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), serialized_handle, IPC_HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    pointer = call_driver(driver.cuIpcOpenMemHandle, handle, flags.value)
    cleanup.callback(driver.cuIpcCloseMemHandle, pointer)
    _, mapped_bytes = get_allocation_range(int(pointer))
    if mapped_bytes < num_bytes:
        raise TransferError(
            f"the sender's GPU allocation has {mapped_bytes} bytes; expected at least {num_bytes}"
        )
    return int(pointer)

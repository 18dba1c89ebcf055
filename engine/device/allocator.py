"""Buffers that can be unmapped and remapped at the same address, which keeps CUDA graphs valid."""

import contextlib
import mmap
import weakref
from typing import Protocol

import torch
from torch import Tensor

from ...core.cuda_errors import check_cuda_result
from ...core.errors import LaunchError


class RemappableBuffer(Protocol):
    data: Tensor  # uint8

    def release(self) -> None:
        """Free the physical memory. `data` must not be accessed until `restore`."""

    def restore(self) -> None:
        """Map physical memory again. The contents of `data` are undefined."""


def allocate_buffer(
    size_bytes: int, device: torch.device, *, use_huge_pages: bool
) -> RemappableBuffer:
    """`use_huge_pages` applies to host memory, and suits a buffer that will be fully written."""
    if device.type == "cuda":
        return _RemappableCudaBuffer(size_bytes, device)
    return _RemappableHostBuffer(size_bytes, use_huge_pages)


class _RemappableHostBuffer:
    """An anonymous mapping, whose pages are committed on first write."""

    def __init__(self, size_bytes: int, use_huge_pages: bool) -> None:
        try:
            self._mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise _make_allocation_error(size_bytes, "the host", error) from None
        if use_huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # The kernel may lack transparent huge pages.
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.data = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def restore(self) -> None:
        """Pages are faulted in on access."""


class _RemappableCudaBuffer:
    def __init__(self, size_bytes: int, device: torch.device) -> None:
        self._address_range = _VirtualAddressRange(size_bytes, device)
        self._address_range.map()
        # The tensor references its owner, so the address range outlives every view of it.
        owner = _AddressRangeOwner(self._address_range, size_bytes)
        self.data = torch.as_tensor(owner, device=device)

    def release(self) -> None:
        self._address_range.unmap()

    def restore(self) -> None:
        self._address_range.map()


class _AddressRangeOwner:
    """Exposes an address range to torch, and frees the range when it is garbage-collected."""

    def __init__(self, address_range: "_VirtualAddressRange", size_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (int(address_range.address), False),
            "version": 2,
        }
        weakref.finalize(self, address_range.free).atexit = False


class _VirtualAddressRange:
    """A reservation in CUDA's virtual memory management API."""

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        from cuda.bindings import driver  # Installed on Linux only.

        self._driver, self._device, self._is_mapped = driver, device, False
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        torch.cuda.synchronize(device)  # Initializes the driver.
        option = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        alignment = check_cuda_result(
            driver.cuMemGetAllocationGranularity(self._properties, option)
        )
        self._size = size_bytes + -size_bytes % alignment
        self.address = check_cuda_result(driver.cuMemAddressReserve(self._size, alignment, 0, 0))

    def map(self) -> None:
        if self._is_mapped:
            return
        driver = self._driver
        torch.cuda.synchronize(self._device)  # Binds a CUDA context to this thread.
        try:
            handle = check_cuda_result(driver.cuMemCreate(self._size, self._properties, 0))
        except RuntimeError as error:
            raise _make_allocation_error(self._size, str(self._device), error) from None
        try:
            check_cuda_result(driver.cuMemMap(self.address, self._size, 0, handle, 0))
        finally:
            # The mapping now holds the only reference, so unmapping frees the memory.
            check_cuda_result(driver.cuMemRelease(handle))
        self._is_mapped = True
        check_cuda_result(driver.cuMemSetAccess(self.address, self._size, [self._access], 1))

    def unmap(self) -> None:
        if self._is_mapped:
            torch.cuda.synchronize(self._device)
            check_cuda_result(self._driver.cuMemUnmap(self.address, self._size))
            self._is_mapped = False

    def free(self) -> None:
        self.unmap()
        check_cuda_result(self._driver.cuMemAddressFree(self.address, self._size))


def _make_allocation_error(size_bytes: int, device_name: str, error: Exception) -> LaunchError:
    return LaunchError(
        f"cannot allocate {size_bytes / 2**30:.2f} GiB on {device_name} ({error}); "
        "free some memory there, or lower buffer_size_gb"
    )

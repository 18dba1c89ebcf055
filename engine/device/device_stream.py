"""A model runner's ordered queue of device work, with non-blocking host-device copies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor


class SmPartition(NamedTuple):
    """A CUDA stream that is restricted to `sm_fraction` of the SMs. On a CPU, `stream` is None."""

    stream: torch.cuda.Stream | None
    sm_fraction: float


class DeviceStream:
    """One logical stream over the CUDA streams of `partitions`. On a CPU, work is synchronous.

    Partition 0 is the whole GPU. Each copy uses a buffer from torch's pinned memory allocator,
    which reuses it only after the copy has executed, so any number of steps can be in flight.
    """

    def __init__(self, device: torch.device, partitions: Sequence[SmPartition] = ()) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.partitions = [SmPartition(self._stream, 1.0), *partitions]
        self.partition_index = 0

    def switch_partition(self, partition_index: int) -> None:
        """Run later work on another partition, after all earlier work. Call outside `activate`.

        torch reuses freed memory in the order of the stream that allocated it, so only tensors that
        are never freed may be used both before and after a switch.
        """
        stream = self.partitions[partition_index].stream
        is_change = partition_index != self.partition_index
        if is_change and stream is not None and self._stream is not None:
            torch.cuda.set_device(self.device)
            stream.wait_stream(self._stream)
        self.partition_index, self._stream = partition_index, stream

    @contextmanager
    def limit_cublas_sms(self) -> Iterator[None]:
        """Give cuBLAS the partition's SM count. This is process-wide, so use it only to capture."""
        if self._stream is None or not self.partition_index:
            yield
            return
        total_sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        excluded_sms = round(total_sms * (1 - self.partitions[self.partition_index].sm_fraction))
        previous_library = torch.backends.cuda.preferred_blas_library()
        # torch passes the carveout only to cuBLASLt, which by default runs only biased matmuls.
        torch.backends.cuda.preferred_blas_library("cublaslt")
        torch._C._set_sm_carveout_experimental(excluded_sms)
        try:
            yield
        finally:
            torch._C._set_sm_carveout_experimental(None)
            torch.backends.cuda.preferred_blas_library(previous_library)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current stream, in inference mode. Required around launches and copies."""
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            # Otherwise, on a new thread, leaving the stream would select and initialize GPU 0.
            torch.cuda.set_device(self.device)
            with torch.cuda.stream(self._stream):
                yield

    def copy_to_device(self, values: NDArray[Any], out: Tensor | None = None) -> Tensor:
        """`values` must be contiguous, and may be modified as soon as this returns."""
        source = torch.from_numpy(values)
        if self._stream is not None:
            source = torch.empty(values.shape, dtype=source.dtype, pin_memory=True)
            source.numpy()[...] = values
        if out is None:
            return source.to(self.device, non_blocking=True)
        return out.copy_(source, non_blocking=True)

    def copy_to_host(self, tensor: Tensor) -> NDArray[Any]:
        """The returned array is valid once a later `record_event` has completed."""
        return tensor.to("cpu", non_blocking=True, copy=True).numpy()

    def record_event(self) -> Callable[[], None]:
        """Return a function that blocks, on any thread, until the work issued so far completes."""
        return self._stream.record_event().synchronize if self._stream is not None else lambda: None

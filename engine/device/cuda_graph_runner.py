"""Captures a function as CUDA graphs for several batch sizes, and replays them."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .device_stream import DeviceStream


class CudaGraphRunner[T]:
    """Runs `function(size)`, which must read its inputs from buffers at fixed addresses.

    `sizes_by_partition` has the ascending capture sizes for each partition of `stream`. Other
    sizes, and all sizes on a CPU, run eagerly. Graphs in one memory pool share their scratch
    memory, so an output is valid only until the next replay of any of them.
    """

    def __init__(
        self,
        function: Callable[[int], T],
        stream: DeviceStream,
        sizes_by_partition: list[list[int]],
    ) -> None:
        self._function = function
        self._stream = stream
        self._sizes_by_partition = sizes_by_partition
        # Keyed by (partition index, size).
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, T]] = {}

    @property
    def capture_sizes(self) -> list[int]:
        """Those of the current partition."""
        return self._sizes_by_partition[self._stream.partition_index]

    def get_padded_size(self, size: int) -> int:
        """Round `size` up to a capture size, or return it unchanged if it exceeds them all."""
        capture_sizes = self.capture_sizes
        size_index = bisect_left(capture_sizes, size)
        return capture_sizes[size_index] if size_index < len(capture_sizes) else size

    def run(self, size: int) -> T:
        if (entry := self._graphs.get((self._stream.partition_index, size))) is None:
            return self._function(size)
        graph, output = entry
        graph.replay()
        return output

    def capture(self, memory_pool: Any) -> None:
        """Capture the current partition's sizes. The input buffers must contain only padding."""
        if self.capture_sizes:  # cuBLAS must allocate this stream's workspace outside a capture.
            self._function(self.capture_sizes[0])
        # Largest first, so that the smaller graphs reuse its memory.
        for size in reversed(self.capture_sizes):
            graph = torch.cuda.CUDAGraph()
            with _disable_gc():
                # Other threads may be using this GPU.
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                try:
                    output = self._function(size)
                finally:
                    graph.capture_end()
            self._graphs[self._stream.partition_index, size] = graph, output


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Finalizing an old graph or KV cache makes CUDA calls that would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

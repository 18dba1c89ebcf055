"""Parallel kernel compilation. By default, Triton compiles each kernel at its first launch."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """Make this thread's launches only compile, on a thread pool. Their outputs are undefined."""
    original_run, calling_thread = triton.JITFunction.run, threading.current_thread()
    futures: dict[int, Any] = {}

    def compile_only(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> Any:
        if threading.current_thread() is not calling_thread:
            return original_run(kernel, *arguments, warmup=warmup, **options)
        binary = original_run(kernel, *arguments, warmup=True, **options)
        if isinstance(binary, triton.FutureKernel):
            futures[id(binary)] = binary
        return binary

    def build_launcher(future: Any) -> None:
        """Triton 3.6 runs the C compiler for each kernel's launcher, and caches it on disk."""
        binary = future.result()
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        triton.JITFunction.run = compile_only
        try:
            with triton.AsyncCompileMode(executor):
                yield
        finally:
            triton.JITFunction.run = original_run
        list(executor.map(build_launcher, futures.values()))

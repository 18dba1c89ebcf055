"""Divides a machine's cores among the busy CPU workers.

A parallel operation ends with its slowest thread, so workers that oversubscribe the cores spend
most of their time waiting for descheduled threads.
"""

import contextlib
import logging
import os
import tempfile
import weakref
from pathlib import Path

import torch
import xxhash

logger = logging.getLogger(__name__)


class CpuThreadAllocator:
    """Each busy process locks one byte of the file at `lock_path`, until it is idle or exits."""

    def __init__(self, lock_path: Path) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        self._lock_fd = os.open(lock_path, flags, 0o600)
        weakref.finalize(self, os.close, self._lock_fd)
        self._num_cores = torch.get_num_threads()
        self._holds_lock = False

    def acquire(self) -> None:
        """Mark this process as busy, and set torch's thread count to its fraction of the cores."""
        offsets = range(self._num_cores)
        if not self._holds_lock:
            self._holds_lock = any(self._try_lockf(os.F_TLOCK, offset) for offset in offsets)
        num_other_processes = sum(not self._try_lockf(os.F_TEST, offset) for offset in offsets)
        num_threads = max(1, self._num_cores // (num_other_processes + 1))
        if num_threads != torch.get_num_threads():
            torch.set_num_threads(num_threads)

    def release(self) -> None:
        os.lseek(self._lock_fd, 0, os.SEEK_SET)
        os.lockf(self._lock_fd, os.F_ULOCK, 0)
        self._holds_lock = False

    def _try_lockf(self, command: int, offset: int) -> bool:
        os.lseek(self._lock_fd, offset, os.SEEK_SET)
        with contextlib.suppress(BlockingIOError, PermissionError):
            os.lockf(self._lock_fd, command, 1)
            return True
        return False


def create_thread_allocator() -> CpuThreadAllocator | None:
    """Return an allocator shared by this user's processes with the same CPU affinity.

    Return None if OMP_NUM_THREADS is set, or if the lock file cannot be opened.
    """
    if "OMP_NUM_THREADS" in os.environ:
        return None
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    file_name = f"kvbaton-cores-{os.getuid()}-{xxhash.xxh32_hexdigest(str(cores).encode())}"
    try:
        return CpuThreadAllocator(Path(tempfile.gettempdir(), file_name))
    except OSError as error:
        logger.warning("cannot share cores with other workers (%s); set OMP_NUM_THREADS", error)
        return None

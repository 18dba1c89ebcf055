"""Runs CPU-bound request work off the event loop, where it would stall every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...core.errors import OverloadedError

# Rough unit costs, used only to select a thread pool and to bound the backlog.
PARSE_S_PER_BYTE = 3e-8
TOKENIZE_S_PER_CHAR = 5e-7
TOKENIZE_S_PER_CALL = 1e-4
FORMAT_S_PER_ENTRY = 1e-6
GRAMMAR_COMPILE_S = 0.1

_MAX_INLINE_S = 1e-3
_MAX_FAST_POOL_S = 0.05
_MAX_BACKLOG_S = 300.0


class PreprocessingExecutor:
    """Uses two thread pools, so that a typical prompt never queues behind a huge one."""

    def __init__(self) -> None:
        self._fast_pool = ThreadPoolExecutor(4, "kvbaton-fast")
        self._slow_pool = ThreadPoolExecutor(2, "kvbaton-slow")
        self._backlog_s = 0.0

    def check_capacity(self) -> None:
        """Raise OverloadedError if the estimated backlog exceeds its limit."""
        if self._backlog_s > _MAX_BACKLOG_S:
            raise OverloadedError("the router's preprocessing queue is full; retry later")

    async def run[T](self, estimated_cost_s: float, function: Callable[[], T]) -> T:
        """Call `function` inline or in a thread pool, depending on `estimated_cost_s`."""
        if estimated_cost_s <= _MAX_INLINE_S:
            return function()
        pool = self._fast_pool if estimated_cost_s <= _MAX_FAST_POOL_S else self._slow_pool
        self._backlog_s += estimated_cost_s
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, function)
        finally:
            self._backlog_s -= estimated_cost_s

    def close(self) -> None:
        """Cancel queued calls, and block until running ones return."""
        for pool in (self._fast_pool, self._slow_pool):
            pool.shutdown(cancel_futures=True)

"""Divides event loop time between processing worker updates and writing responses."""

import asyncio
import time

# The timer resolution. A shorter backoff is skipped, so that an idle router adds no latency.
_MIN_BACKOFF_S = 0.001
_MAX_BACKOFF_S = 0.25


class WakeupBatcher:
    """Wakes stream readers in batches, and backs off after each batch for as long as it ran.

    Worker updates are processed during the backoff, so an overloaded router sends more tokens per
    response event instead of falling behind its workers.
    """

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []
        self._backoff_end_time = 0.0

    def schedule_wakeup(self, waiter: asyncio.Future[None]) -> None:
        """Resolve `waiter` with the next batch."""
        if not self._waiters:
            loop, backoff_s = waiter.get_loop(), self._backoff_end_time - time.monotonic()
            if backoff_s > _MIN_BACKOFF_S:
                loop.call_later(backoff_s, self._wake_batch)
            else:
                loop.call_soon(self._wake_batch)
        self._waiters.append(waiter)

    def _wake_batch(self) -> None:
        start_time, waiters, self._waiters = time.monotonic(), self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        # Callbacks run in FIFO order, so this one runs after the tasks that were just woken.
        asyncio.get_running_loop().call_soon(self._start_backoff, start_time)

    def _start_backoff(self, batch_start_time: float) -> None:
        now = time.monotonic()
        self._backoff_end_time = now + min(now - batch_start_time, _MAX_BACKOFF_S)

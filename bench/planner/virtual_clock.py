"""The event queue of the discrete-event simulation."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class VirtualClock:
    """Runs callbacks in order of simulated time, and in FIFO order at equal times."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._event_ids = itertools.count()

    def call_at(self, time_s: float, callback: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (time_s, next(self._event_ids), callback, arguments))

    def call_soon(self, callback: Callable[..., None], *arguments: Any) -> None:
        """Run `callback` at the current time, after the running callback has returned."""
        self.call_at(self.now_s, callback, *arguments)

    def run_until_idle(self) -> None:
        while self._events:
            self.now_s, _, callback, arguments = heapq.heappop(self._events)
            callback(*arguments)

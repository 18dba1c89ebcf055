"""The load client's interface: send a streaming request, and record when its tokens arrive."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Self

from ..results.records import RequestRecord

# Returns the seconds since the request's scheduled send time.
ElapsedTime = Callable[[], float]
# Sends the request, and fills in the record's arrival times, token counts and stage durations.
PreparedRequest = Callable[[RequestRecord, ElapsedTime], Awaitable[None]]


class LoadClient(ABC):
    """An async context manager that serves any number of concurrent requests.

    A `prompt` is text, token ids or chat messages. `options` are fields of `SamplingConfig`.
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def get_model_name(self) -> str | None:
        """Return the server's first model, or None if it lists none."""

    @abstractmethod
    def prepare_request(self, prompt: Any, options: dict[str, Any]) -> PreparedRequest:
        """Do the work that can precede the send time, so that it is not measured as latency."""

    async def measure_request(self, prompt: Any, options: dict[str, Any]) -> RequestRecord:
        """Send a request now and return its record. A failure is raised, not recorded."""
        send_request = self.prepare_request(prompt, options)
        record = RequestRecord(0.0, count_requested_tokens(options))
        start_time = time.perf_counter()
        await send_request(record, lambda: time.perf_counter() - start_time)
        record.ended_s = time.perf_counter() - start_time
        return record


def count_requested_tokens(options: dict[str, Any]) -> int:
    """Return the output tokens of all choices, or 0 if `options` has no `max_tokens`."""
    return int(options.get("max_tokens", 0) * options.get("num_return_sequences", 1))

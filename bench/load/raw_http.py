"""HTTP load that counts tokens without parsing responses, for benchmarks of the router itself.

`HttpLoadClient` spends more CPU time per token than the router does, so it cannot saturate one.
"""

import asyncio
import json
import random
from collections.abc import Callable
from typing import cast
from urllib.parse import urlsplit

_POLL_INTERVAL_S = 0.01


class RawHttpLoad:
    """A closed loop of streaming completions on keep-alive connections.

    Args:
        url: The router's root URL, http://HOST:PORT.
        prompt_tokens: The length of each random prompt.
        num_requests: The total over all connections.
        token_text: The text of every generated token. It must occur nowhere else in a response.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        prompt_tokens: int,
        max_tokens: int,
        num_requests: int,
        token_text: str,
    ) -> None:
        self.num_started = self.num_tokens = self.num_completed = self.num_errors = 0
        self.token_bytes = token_text.encode()
        self._host, port = urlsplit(url).netloc.split(":")
        self._port = int(port)
        self._prompt_tokens = prompt_tokens
        self._num_unsent = num_requests
        self._transports: list[asyncio.Transport] = []
        body = {"model": model, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        self._body_suffix = json.dumps(body)[1:]

    @property
    def num_connections(self) -> int:
        return len(self._transports)

    async def connect(self, count: int) -> None:
        """Open `count` more connections. Each sends its first request immediately."""
        loop = asyncio.get_running_loop()
        await asyncio.gather(
            *(
                loop.create_connection(lambda: _CountingProtocol(self), self._host, self._port)
                for _ in range(count)
            )
        )

    def add_connection(self, transport: asyncio.Transport) -> None:
        self._transports.append(transport)
        self.send_request(transport)

    def send_request(self, transport: asyncio.Transport) -> None:
        if self._num_unsent:
            self._num_unsent -= 1
            body = f'{{"prompt":{list(random.randbytes(self._prompt_tokens))},{self._body_suffix}'
            head = f"POST /v1/completions HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(body)}"
            transport.write(f"{head}\r\n\r\n{body}".encode())

    async def wait_until(self, condition: Callable[[], bool], timeout_s: float = 600.0) -> None:
        """Poll `condition`, and raise as soon as a request or a connection has failed."""
        async with asyncio.timeout(timeout_s):
            while not condition():
                if self.num_errors:
                    raise RuntimeError("the router rejected a request or closed a connection")
                await asyncio.sleep(_POLL_INTERVAL_S)

    def close(self) -> None:
        for transport in self._transports:
            transport.abort()


class _CountingProtocol(asyncio.Protocol):
    def __init__(self, load: RawHttpLoad) -> None:
        self._load = load

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._load.add_connection(self._transport)

    def connection_lost(self, _error: Exception | None) -> None:
        self._load.num_errors += 1

    def data_received(self, data: bytes) -> None:
        load = self._load
        load.num_started += data.startswith(b"HTTP/")
        load.num_tokens += data.count(load.token_bytes)
        load.num_errors += b'"error"' in data
        # A zero-length chunk terminates the response. A header value can also end in "0".
        if data.endswith(b"0\r\n\r\n") and data[-6:-5] in (b"", b"\n"):
            load.num_completed += 1
            load.send_request(self._transport)

"""Writes an ASCII response body with flow control and a write timeout."""

import asyncio

from aiohttp import HttpVersion11, web

# The timeout applies per write, so a slow client is not mistaken for a stalled one.
_MAX_WRITE_BYTES = 1 << 16
_EVENT_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class HttpBodyWriter:
    """Writes server-sent events, or one JSON document.

    Headers are deferred until the first write, so that a request that fails while it is queued
    still gets an error status.
    """

    def __init__(self, request: web.Request, timeout_s: float) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self.response = web.StreamResponse(headers=_EVENT_STREAM_HEADERS)
        if request.version < HttpVersion11:
            self.response.force_close()  # Without chunked encoding, only EOF ends the body.
        self.headers_sent = False
        self._request = request
        self._transport = request.transport
        self._timeout_s = timeout_s
        self._write_lock = asyncio.Lock()
        self._can_write_directly = False

    def try_write(self, events: str) -> bool:
        """Write one chunk directly to the transport. This is the per-token fast path.

        Returns False without writing if the client has unsent data; then call `write`.
        """
        transport = self._transport
        if (
            not self._can_write_directly
            or transport.get_write_buffer_size()
            or transport.is_closing()
        ):
            return False
        transport.write(f"{len(events):x}\r\n{events}\r\n".encode("ascii"))
        return True

    async def write(self, text: str) -> None:
        """Write `text` and wait for the buffer to drain. Concurrent writes do not interleave."""
        async with self._write_lock:
            self._can_write_directly = False
            if not self.headers_sent:
                await self.response.prepare(self._request)
                self.headers_sent = True
            for start in range(0, len(text), _MAX_WRITE_BYTES):
                async with asyncio.timeout(self._timeout_s):
                    data = text[start : start + _MAX_WRITE_BYTES].encode("ascii")
                    await self.response.write(data)
                    await self._request.writer.drain()
            self._can_write_directly = "Transfer-Encoding" in self.response.headers

    async def write_json(self, fragments: list[str]) -> None:
        """Write the concatenation of `fragments` as the whole body, instead of events."""
        self.response = web.StreamResponse(headers={"Content-Type": "application/json"})
        self.response.content_length = sum(map(len, fragments))
        for fragment in fragments:
            await self.write(fragment)

    def abort_connection(self) -> None:
        self._transport.abort()

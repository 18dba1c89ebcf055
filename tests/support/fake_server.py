"""A fake OpenAI-compatible server with configurable latencies and faults."""

import asyncio
import contextlib
import json
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class FakeServer:
    """Streams `max_tokens` tokens for each request, from a background thread.

    Attributes:
        faults: Maps a request's index to "http_error", "error_event", "truncate",
            "missing_token", "hang", or the bytes of a malformed body.
        rejected_fields: Body fields that get status 400. "token_ids" rejects token id prompts.
        bodies: The received request bodies, except for probes (`max_tokens` of 1).
    """

    ttft_s: float = 0.0
    itl_s: float = 0.0
    max_concurrency: int = 1 << 20
    faults: dict = field(default_factory=dict)
    rejected_fields: tuple = ()
    api_key: str = ""
    bodies: list = field(default_factory=list)
    peak_concurrency: int = 0
    url: str = ""
    _num_running: int = 0

    @contextlib.contextmanager
    def serve(self):
        loop = asyncio.new_event_loop()
        app = web.Application(client_max_size=1 << 26)
        app.router.add_get("/v1/models", self._handle_models)
        app.router.add_post("/v1/completions", self._handle_completion)
        app.router.add_post("/v1/chat/completions", self._handle_completion)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start())
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        self._semaphore = asyncio.Semaphore(self.max_concurrency)
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _handle_models(self, _request):
        return web.json_response({"data": [{"id": "fake-model"}]})

    async def _handle_completion(self, request):
        body = await request.json()
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            raise web.HTTPUnauthorized
        fields = {*body, "token_ids"} if isinstance(body.get("prompt"), list) else set(body)
        if fields & set(self.rejected_fields):
            raise web.HTTPBadRequest(text="unsupported field")
        fault = None
        if body["max_tokens"] != 1:
            fault = self.faults.get(len(self.bodies))
            self.bodies.append(body)
        if isinstance(fault, bytes):
            return web.Response(body=fault)
        if fault == "http_error":
            raise web.HTTPInternalServerError(text="<script>alert(1)</script>\x1b[2J")
        async with self._semaphore:
            self._num_running += 1
            self.peak_concurrency = max(self.peak_concurrency, self._num_running)
            try:
                return await self._stream_tokens(request, body, fault)
            finally:
                self._num_running -= 1

    async def _stream_tokens(self, request, body, fault):
        start_time, is_chat = time.monotonic(), "messages" in body
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send_event(**event):
            await response.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

        if is_chat:
            await send_event(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}}])
        token_fields = {"delta": {"content": "a"}} if is_chat else {"text": "a"}
        num_tokens = body["max_tokens"] - (fault == "missing_token")
        num_choices = body.get("n", 1)
        for position in range(num_tokens):
            await asyncio.sleep(start_time + self.ttft_s + position * self.itl_s - time.monotonic())
            for index in range(num_choices):
                await send_event(choices=[{"index": index, **token_fields}])
            if fault == "hang":
                await asyncio.sleep(60)
            if fault == "error_event":
                await send_event(error={"message": "injected fault"})
            if fault in ("truncate", "error_event"):
                return response
        await send_event(choices=[{"index": 0, "finish_reason": "length"}])
        prompt_tokens = len(body.get("prompt", ""))
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": num_tokens * num_choices}
        await send_event(choices=[], usage=usage)
        await response.write(b"data: [DONE]\n\n")
        return response

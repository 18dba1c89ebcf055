"""A real frontend on loopback sockets, backed by a dispatcher that emits scripted tokens."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import aiohttp
from tokenizers import Tokenizer

from kvbaton import AsyncClient
from kvbaton.core.request import StageTimes, TokenLogprob
from kvbaton.core.settings.frontend import FrontendSettings
from kvbaton.models.config_loader import load_config
from kvbaton.models.tokenizer import load_tokenizer
from kvbaton.proto.v1 import control_pb2, work_pb2
from kvbaton.router.dispatch.token_stream import TokenStream
from kvbaton.router.dispatch.wakeup_batcher import WakeupBatcher
from kvbaton.router.frontend_server import Frontend
from support.checkpoints import EOS_ID, get_tiny_checkpoint

MODEL_NAME = "tiny"
STAGE_TIMES = StageTimes(queue_s=0.001, prefill_s=0.002, transfer_s=0.003, decode_s=0.004)


class ScriptedDispatcher:
    """Emits the token ids in `script` for every choice, up to a stop token or `max_tokens`.

    If the script ends first, the stream fails with `stream_error`, or stays open if that is None.
    `submit` raises `submit_error` if it is set.
    """

    def __init__(self):
        self.max_model_len = 256
        self.is_healthy = True
        self.num_failovers = 3
        self.script = [*b"Hello", EOS_ID]
        self.tokens_per_step = 1
        self.submit_error = self.stream_error = None
        self.requests = []
        self.stopped_choices = []
        self.open_streams = {}

    def submit(self, request):
        if self.submit_error:
            raise self.submit_error
        stream = TokenStream(
            request,
            WakeupBatcher(),
            on_stop=self.stopped_choices.append,
            on_close=lambda: self.open_streams.pop(stream).cancel(),
        )
        self.requests.append(request)
        self.open_streams[stream] = asyncio.create_task(self._emit_script(stream))
        return stream

    def get_status(self):
        load = work_pb2.Load(running=2, blocks_used=5, kv_bytes_received=4096)
        worker = control_pb2.WorkerStatus(id="w1", role=work_pb2.ROLE_GEN, num_blocks=9, load=load)
        return control_pb2.StatusResponse(workers=[worker], queued_requests=7)

    async def _emit_script(self, stream):
        prompt, sampling = stream.request.prompt, stream.request.sampling
        stream.cached_tokens, stream.times = 1, STAGE_TIMES
        if sampling.prompt_logprobs is not None:
            stream.set_prompt_logprobs(
                [make_token_logprob(token_id, sampling.prompt_logprobs) for token_id in prompt[1:]]
            )
        for num_tokens, token_id in enumerate(self.script[: sampling.max_tokens], 1):
            logprob = None
            if sampling.logprobs is not None:
                logprob = make_token_logprob(token_id, sampling.logprobs)
            for choice in _get_unfinished_choices(stream):
                stream.append_token(choice, token_id, logprob, weight_version=num_tokens // 4)
                if token_id in sampling.stop_token_ids:
                    stream.finish_choice(choice, "stop")
            if num_tokens % self.tokens_per_step == 0:
                # One event loop iteration wakes the reader, and the next one runs it.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
        if len(self.script) >= sampling.max_tokens:
            for choice in _get_unfinished_choices(stream):
                stream.finish_choice(choice, "length")
        elif self.stream_error:
            stream.fail(self.stream_error)


def _get_unfinished_choices(stream):
    return [choice for choice in stream.choices if choice.finish_reason is None]


def make_token_logprob(token_id, num_top_logprobs):
    """Return the logprob `-token_id / 4`, with the top tokens "A", "B", "C" and so on."""
    top = tuple((ord("A") + rank, -rank - 0.5) for rank in range(num_top_logprobs))
    return TokenLogprob(-token_id / 4, top)


@dataclass
class FrontendFixture:
    server: Frontend
    dispatcher: ScriptedDispatcher
    http: aiohttp.ClientSession
    client: AsyncClient
    tokenizer: Tokenizer

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server.http_port}"

    @property
    def grpc_address(self):
        return f"127.0.0.1:{self.server.grpc_port}"

    @property
    def last_request(self):
        return self.dispatcher.requests[-1]

    def create_openai_client(self):
        import openai  # Slow to import, and few tests need it.

        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0)

    def set_scripted_output(self, text):
        """Make every choice generate `text`, which may contain added tokens, and then EOS."""
        token_ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        self.dispatcher.script = [*token_ids, EOS_ID]

    def post(self, body, **options):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.http.post(self.url + path, json=body, **options)

    async def send_raw_request(self, body, headers=""):
        """Send a completion request, and return the connection's reader and writer."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.http_port)
        headers = headers or f"Content-Length: {len(body)}"
        writer.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n".encode() + body
        )
        return reader, writer

    async def send_request(self, expected_status=200, **body):
        async with self.post(body) as response:
            assert response.status == expected_status, await response.text()
            return await response.json()

    async def send_invalid_request(self, **body):
        """Assert that the status is 400, and return the `error` object."""
        return (await self.send_request(400, **body))["error"]

    async def stream_events(self, **body):
        """Return the parsed events of a stream, and assert that it ends with [DONE]."""
        async with self.post(body | {"stream": True}) as response:
            assert response.content_type == "text/event-stream", await response.text()
            events = (await response.text()).split("\n\n")[:-1]
        *payloads, terminator = [event.removeprefix("data: ") for event in events]
        assert terminator == "[DONE]"
        return [json.loads(payload) for payload in payloads]


@contextlib.asynccontextmanager
async def start_frontend(model_directory=None, **overrides):
    """Yield a FrontendFixture. `overrides` are fields of FrontendSettings."""
    model_directory = model_directory or get_tiny_checkpoint()
    dispatcher = ScriptedDispatcher()
    settings = FrontendSettings(**{"model": MODEL_NAME, "port": 0, "grpc_port": 0} | overrides)
    config, tokenizer = load_config(model_directory), load_tokenizer(model_directory)
    server = Frontend(settings, model_directory, config, tokenizer, dispatcher)
    await server.start()
    try:
        async with (
            aiohttp.ClientSession() as http,
            AsyncClient(f"127.0.0.1:{server.grpc_port}") as client,
        ):
            yield FrontendFixture(server, dispatcher, http, client, tokenizer)
    finally:
        await server.close()

"""A second HTTP protocol, served beside OpenAI's through the `HttpProtocol` interface."""

import json

import aiohttp
import pytest

from kvbaton import SamplingConfig
from kvbaton.core.errors import UnavailableError
from kvbaton.core.settings.frontend import FrontendSettings
from kvbaton.models.tokenizer import load_tokenizer
from kvbaton.router.frontend.authenticator import Authenticator
from kvbaton.router.frontend.input_processor import InputProcessor
from kvbaton.router.frontend.pipeline import RequestPipeline
from kvbaton.router.http.protocol import GenerationRoute, HttpProtocol, ParsedRequest
from kvbaton.router.http.server import HttpServer
from kvbaton.router.protocols.openai.routes import create_openai_protocol
from support.checkpoints import VOCAB_SIZE, get_tiny_checkpoint
from support.frontend import ScriptedDispatcher


class PlainErrorFormat:
    def format_body(self, error, status):
        return json.dumps({"detail": str(error)})

    def format_event(self, error, status):
        return f"[error {status}]"


def parse_plain_request(data):
    return ParsedRequest([data.decode()], SamplingConfig(stop=["lo"]), None, {"prompt": "input"})


async def write_plain_response(_request, processors, body_writer):
    (processor,) = processors
    while processor.num_unfinished_choices:
        (output,) = await processor.read_outputs()
        await body_writer.write("".join(output.deltas))
    await body_writer.write(f"[stop {output.stop_string}]")


@pytest.fixture
def dispatcher():
    return ScriptedDispatcher()


@pytest.fixture
async def post(dispatcher):
    """A function that posts a body to a path, and returns the status and the response text."""
    settings, model_directory = FrontendSettings(port=0), get_tiny_checkpoint()
    inputs = InputProcessor(settings, model_directory, load_tokenizer(model_directory), VOCAB_SIZE)
    pipeline = RequestPipeline(settings, inputs, dispatcher, Authenticator(settings))
    route = GenerationRoute("/plain", parse_plain_request, write_plain_response)
    protocols = [create_openai_protocol(pipeline), HttpProtocol([route], [], PlainErrorFormat())]
    server = HttpServer(settings, pipeline, protocols, None, shutdown_timeout_s=1)
    url = f"http://127.0.0.1:{await server.start()}"

    async def send_request(path, data):
        async with aiohttp.request("POST", url + path, data=data) as response:
            return response.status, await response.text()

    yield send_request
    server.stop_accepting()
    await server.close()
    await pipeline.close()


async def test_protocol_parses_request_and_writes_response(post):
    assert await post("/plain", b"X") == (200, "Hel[stop lo]")


async def test_each_protocol_formats_its_own_errors(post):
    assert await post("/plain", b"") == (400, '{"detail": "input: is empty"}')
    status, text = await post("/v1/completions", b'{"prompt": ""}')
    assert (status, json.loads(text)["error"]["param"]) == (400, "prompt")


async def test_mid_stream_error_uses_protocol_event_format(post, dispatcher):
    dispatcher.script, dispatcher.stream_error = list(b"Hi"), UnavailableError("worker lost")
    assert await post("/plain", b"X") == (200, "Hi[error 503]")

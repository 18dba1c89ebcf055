"""Both Python clients, against the real gRPC server."""

import asyncio
import socket
import subprocess
import sys

import numpy as np
import pytest

from kvbaton import AsyncClient, Client, DeadlineError, SamplingConfig
from kvbaton.client import common
from kvbaton.core import errors
from kvbaton.core.reply import Usage
from support.checkpoints import EOS_ID, VOCAB_SIZE
from support.frontend import MODEL_NAME, STAGE_TIMES, make_token_logprob, start_frontend
from support.polling import wait_until


@pytest.fixture
async def frontend():
    async with start_frontend() as frontend:
        yield frontend


@pytest.fixture(params=["blocking", "asyncio"])
def call_client(request, frontend):
    """Calls a method of either client. A stream is returned as the list of its deltas."""

    def call_blocking(method, *args, **options):
        with Client(frontend.grpc_address) as client:
            result = getattr(client, method)(*args, **options)
            return list(result) if method == "stream" else result

    async def call_method(method, *args, **options):
        if request.param == "blocking":
            return await asyncio.to_thread(call_blocking, method, *args, **options)
        result = getattr(frontend.client, method)(*args, **options)
        return [delta async for delta in result] if method == "stream" else await result

    return call_method


async def test_reply_contains_all_requested_fields(call_client):
    sampling = SamplingConfig(num_return_sequences=2, logprobs=1, prompt_logprobs=2)
    reply = await call_client("generate", "XY", sampling)
    tokens = [*b"Hello", EOS_ID]
    assert [(output.index, output.text, output.token_ids) for output in reply.outputs] == [
        (index, "Hello", tokens) for index in range(2)
    ]
    assert reply.outputs[1].logprobs == [make_token_logprob(token, 1) for token in tokens]
    assert reply.prompt_token_ids == [88, 89]
    assert reply.prompt_logprobs == [make_token_logprob(89, 2)]
    assert (reply.usage, reply.times) == (Usage(2, 12, 1), STAGE_TIMES)


async def test_stream_has_prompt_fields_first_and_usage_last(frontend, call_client):
    frontend.dispatcher.max_model_len = 9000
    frontend.dispatcher.script = [*b"X" * 5000, EOS_ID]
    first, *middle, last = deltas = await call_client("stream", "XY")
    assert "".join(delta.text for delta in deltas) == "X" * 5000
    assert (first.prompt_token_ids, first.usage) == ([88, 89], None)
    assert all(not delta.prompt_token_ids and not delta.usage for delta in middle)
    assert (last.usage.completion_tokens, last.outputs[0].finish_reason) == (5001, "stop")


async def test_batch_of_mixed_prompt_types_keeps_its_order(call_client, monkeypatch):
    monkeypatch.setattr(common, "BATCH_CONCURRENCY", 2)
    prompts = ["X", [89], (90,), np.array([91]), [{"role": "user", "content": "Hi"}]]
    replies = await call_client("generate_batch", prompts)
    assert [reply.prompt_token_ids[0] for reply in replies] == [88, 89, 90, 91, 257]
    assert await call_client("generate_batch", []) == []


async def test_batch_accepts_one_config_per_prompt(call_client):
    configs = [SamplingConfig(max_tokens=1), SamplingConfig(stop=["l"])]
    replies = await call_client("generate_batch", ["X", "Y"], configs)
    assert [reply.text for reply in replies] == ["H", "He"]
    with pytest.raises(errors.InvalidRequestError, match="2 configs for 1 prompts"):
        await call_client("generate_batch", ["X"], configs)


async def test_one_failure_cancels_the_rest_of_a_batch(frontend, call_client):
    frontend.dispatcher.script = [72]
    with pytest.raises(errors.InvalidRequestError, match="prompt"):
        await call_client("generate_batch", ["X", "Y", [VOCAB_SIZE]])
    await wait_until(lambda: not frontend.dispatcher.open_streams)


@pytest.mark.parametrize(
    "prompt", [None, 5, [1.5], ["X"], [2**40], "\ud800", [{"role": "unknown"}]]
)
async def test_invalid_prompt_type_raises_invalid_request_error(call_client, prompt):
    with pytest.raises(errors.InvalidRequestError):
        await call_client("generate", prompt)


async def test_batch_rejects_a_single_string(call_client):
    with pytest.raises(errors.InvalidRequestError, match="list of prompts"):
        await call_client("generate_batch", "XY")


@pytest.mark.parametrize("method", ["generate", "stream"])
async def test_errors_keep_their_type_and_attributes(frontend, call_client, method):
    frontend.dispatcher.script = [72]
    for error in (
        errors.InvalidRequestError("max_tokens", "é: too many"),
        errors.OverloadedError("full", 2.5),
        errors.UnavailableError("lost"),
        errors.GenerationError("NaN"),
    ):
        frontend.dispatcher.stream_error = error
        with pytest.raises(type(error), match=str(error)) as raised:
            await call_client(method, "X")
        assert vars(raised.value) == vars(error)


@pytest.mark.parametrize(
    ("method", "prompt"), [("generate", "X"), ("stream", "X"), ("generate_batch", ["X"])]
)
async def test_timeout_raises_and_cancels_the_request(frontend, call_client, method, prompt):
    frontend.dispatcher.script = [72]
    with pytest.raises(DeadlineError):
        await call_client(method, prompt, timeout_s=0.2)
    await wait_until(lambda: not frontend.dispatcher.open_streams)


async def test_cancelling_a_blocking_stream_cancels_the_request(frontend):
    frontend.dispatcher.script = [72]
    with Client(frontend.grpc_address) as client, client.stream("X") as stream:
        assert (await asyncio.to_thread(next, stream)).text == "H"
        remaining = asyncio.create_task(asyncio.to_thread(list, stream))
        stream.cancel()
        assert await remaining == []
        await wait_until(lambda: not frontend.dispatcher.open_streams)


@pytest.mark.parametrize("action", ["cancel", "delete", "cancel_task"])
async def test_abandoning_an_async_stream_cancels_the_request(frontend, action):
    frontend.dispatcher.script = [72]
    stream = frontend.client.stream("X")
    assert (await anext(stream)).text == "H"
    if action == "cancel":
        stream.cancel()
        assert [delta async for delta in stream] == []
    elif action == "delete":
        del stream
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
    await wait_until(lambda: not frontend.dispatcher.open_streams)


async def test_model_info_describes_the_model(call_client):
    info = await call_client("model_info")
    assert (info.model, info.max_model_len, info.vocab_size) == (MODEL_NAME, 256, VOCAB_SIZE)
    assert (info.eos_token_ids, info.has_chat_template, info.supports_tools) == (
        (EOS_ID,),
        True,
        False,
    )


async def test_unreachable_target_is_named_in_the_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{unused.getsockname()[1]}"
        async with AsyncClient(target) as client:
            with pytest.raises(errors.UnavailableError, match=target):
                await client.generate("X")


def test_client_and_frontend_do_not_import_heavy_packages():
    program = (
        "import sys, kvbaton\n"
        "assert not {'grpc', 'pydantic'} & sys.modules.keys()\n"
        "from kvbaton import *\n"
        "import kvbaton.router.frontend_server\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)

"""/v1/completions and the GET routes, through the OpenAI SDK and plain HTTP."""

import json

import aiohttp
import openai
import pytest

from kvbaton import SamplingConfig
from kvbaton.core.errors import GenerationError, OverloadedError, UnavailableError
from support.checkpoints import EOS_ID
from support.frontend import MODEL_NAME, STAGE_TIMES
from support.polling import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def get_choice_chunks(events, index):
    return [event["choices"][0] for event in events if event["choices"][0]["index"] == index]


async def test_completion_has_text_usage_and_timings(openai_client):
    reply = await openai_client.completions.create(model=MODEL_NAME, prompt="XYZ")
    openai.types.Completion.model_validate(reply.to_dict())
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 6)
    assert reply.usage.prompt_tokens_details.cached_tokens == 1
    assert reply.timings == vars(STAGE_TIMES)


async def test_stream_ends_with_finish_reason_then_usage(openai_client):
    stream = await openai_client.completions.create(
        model=MODEL_NAME, prompt="XYZ", stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello"
    finish_reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert finish_reasons == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], 9)


async def test_continuous_usage_is_cumulative(frontend):
    options = {"continuous_usage_stats": True}
    events = await frontend.stream_events(prompt="X", stream_options=options, return_token_ids=True)
    num_tokens = 0
    for event in events:
        num_tokens += len(event["choices"][0]["token_ids"])
        assert event["usage"]["completion_tokens"] == num_tokens
    assert num_tokens == 6


async def test_served_model_is_listed_and_unknown_model_returns_404(openai_client):
    assert [model.id async for model in openai_client.models.list()] == [MODEL_NAME]
    assert (await openai_client.models.retrieve(MODEL_NAME)).max_model_len == 256
    with pytest.raises(openai.NotFoundError, match=MODEL_NAME):
        await openai_client.completions.create(model="other", prompt="X")
    with pytest.raises(openai.NotFoundError):
        await openai_client.models.retrieve("other")


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("XY", [[88, 89]]),
        ([88, 89], [[88, 89]]),
        (["XY", "Z"], [[88, 89], [90]]),
        ([[88, 89], [90]], [[88, 89], [90]]),
    ],
)
async def test_each_prompt_type_returns_n_choices_in_order(frontend, prompt, expected):
    reply = await frontend.send_request(prompt=prompt, n=2, return_token_ids=True)
    events = await frontend.stream_events(prompt=prompt, n=2)
    assert [choice["index"] for choice in reply["choices"]] == list(range(2 * len(expected)))
    prompts = [choice["prompt_token_ids"] for choice in reply["choices"]]
    assert prompts == [token_ids for token_ids in expected for _ in range(2)]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, expected))
    for choice in reply["choices"]:
        chunks = get_choice_chunks(events, choice["index"])
        assert "".join(chunk["text"] for chunk in chunks) == choice["text"] == "Hello"
        assert choice["token_ids"] == [*b"Hello", EOS_ID]


async def test_weight_versions_are_returned_per_token(frontend):
    options = {"prompt": "X", "stop": "o", "return_token_ids": True}
    chunks = [event["choices"][0] for event in await frontend.stream_events(**options)]
    grpc_reply = await frontend.client.generate("X", SamplingConfig(stop=["o"]))
    assert (
        [version for chunk in chunks for version in chunk["weight_versions"]]
        == (await frontend.send_request(**options))["choices"][0]["weight_versions"]
        == grpc_reply.outputs[0].weight_versions
        == [0, 0, 0, 1, 1]
    )


async def test_logprobs_use_legacy_format_with_text_offsets(frontend):
    frontend.dispatcher.script = [*"aé!".encode(), EOS_ID]
    choice = (await frontend.send_request(prompt="X", logprobs=1))["choices"][0]
    assert choice["logprobs"] == {
        "tokens": ["a", "bytes:\\xc3", "bytes:\\xa9", "!", "<|im_end|>"],
        "token_logprobs": [-token / 4 for token in frontend.dispatcher.script],
        "top_logprobs": [
            {"A": -0.5, name: -token / 4}
            for name, token in zip(
                choice["logprobs"]["tokens"], frontend.dispatcher.script, strict=True
            )
        ],
        "text_offset": [0, 1, 1, 2, 3],
    }
    assert choice["cumulative_logprob"] == -sum(frontend.dispatcher.script) / 4


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_returns_prompt_logprobs_with_and_without_streaming(frontend, max_tokens):
    body = {"prompt": "X<|im_start|>Y", "echo": True, "logprobs": 0, "max_tokens": max_tokens}
    full_choice = (await frontend.send_request(**body))["choices"][0]
    chunks = [event["choices"][0] for event in await frontend.stream_events(**body)]
    assert full_choice["text"] == "X<|im_start|>Y" + "He"[:max_tokens]
    assert full_choice["finish_reason"] == "length"
    assert full_choice["logprobs"]["token_logprobs"][:3] == [None, -257 / 4, -89 / 4]
    assert full_choice["logprobs"]["text_offset"] == [0, 1, 13, 14, 15][: 3 + max_tokens]
    assert "".join(chunk["text"] for chunk in chunks) == full_choice["text"]
    for name, column in full_choice["logprobs"].items():
        assert [item for chunk in chunks for item in chunk["logprobs"][name]] == column


async def test_echo_detokenizes_token_id_prompt(frontend):
    reply = await frontend.send_request(prompt=[88, 89], echo=True)
    assert reply["choices"][0]["text"] == "XYHello"


@pytest.mark.parametrize("prompt", ["X", "XY"])
async def test_prompt_logprobs_field_returns_entry_per_prompt_token(frontend, prompt):
    reply = await frontend.send_request(prompt=prompt, prompt_logprobs=2)
    first, *rest = reply["choices"][0]["prompt_logprobs"]
    assert first is None
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in rest] == [
        (character, 2) for character in prompt[1:]
    ]


async def test_large_backlog_is_streamed_completely_and_in_order(frontend):
    frontend.dispatcher.max_model_len = 9000
    frontend.dispatcher.script = script = [48 + index % 10 for index in range(5000)]
    frontend.dispatcher.tokens_per_step = 3000
    events = await frontend.stream_events(prompt="X", max_tokens=5000, n=2, logprobs=3)
    for index in (0, 1):
        chunks = get_choice_chunks(events, index)
        assert "".join(chunk["text"] for chunk in chunks) == bytes(script).decode()
        assert [chunk["finish_reason"] for chunk in chunks].count("length") == 1
    assert len(events) < 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OverloadedError("full", 2.5), 429),
        (UnavailableError("gone"), 503),
        (GenerationError("x"), 500),
    ],
)
async def test_error_before_first_token_sets_http_status(frontend, stream, error, status):
    frontend.dispatcher.script, frontend.dispatcher.stream_error = [], error
    async with frontend.post({"prompt": ["X", "Y"], "stream": stream}) as response:
        assert response.status == status
        assert response.headers.get("Retry-After") == ("3" if status == 429 else None)
        assert (await response.json())["error"]["message"] == str(error)
    assert not frontend.dispatcher.open_streams


async def test_mid_stream_error_sends_error_event_without_finish_reason(frontend, openai_client):
    frontend.dispatcher.script = list(b"Hi")
    frontend.dispatcher.stream_error = UnavailableError("lost")
    finish_reasons = set()
    with pytest.raises(openai.APIError, match="lost"):
        async for chunk in await openai_client.completions.create(
            model=MODEL_NAME, prompt="X", stream=True
        ):
            finish_reasons.add(chunk.choices[0].finish_reason)
    assert finish_reasons == {None}


async def test_unexpected_exception_returns_500_without_logging_prompt(frontend, caplog):
    frontend.dispatcher.submit_error = KeyError("private words")
    assert "private" not in json.dumps(await frontend.send_request(500, prompt="private words"))
    assert "KeyError" in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[], [72]])
async def test_client_disconnect_cancels_generation(frontend, stream, script):
    frontend.dispatcher.script = script
    body = json.dumps({"prompt": ["X", "Y"], "stream": stream}).encode()
    _, writer = await frontend.send_raw_request(body)
    await wait_until(lambda: len(frontend.dispatcher.open_streams) == 2)
    writer.close()
    await wait_until(lambda: not frontend.dispatcher.open_streams)


async def test_shutdown_ends_open_streams_with_error(frontend):
    frontend.dispatcher.script = [72]
    async with frontend.post({"prompt": "X", "stream": True}) as response:
        await frontend.server.close()
        assert "the router is shutting down" in await response.text()


async def test_http_1_0_client_receives_unchunked_events(frontend):
    async with aiohttp.ClientSession(version=aiohttp.HttpVersion10) as frontend.http:
        events = await frontend.stream_events(prompt="X")
    assert "".join(event["choices"][0]["text"] for event in events) == "Hello"


async def test_health_reflects_dispatcher_state(frontend):
    for frontend.dispatcher.is_healthy, status in ((True, 200), (False, 503)):
        async with frontend.http.get(f"{frontend.url}/health") as response:
            assert response.status == status


async def test_request_returns_503_before_any_worker_registers(frontend):
    frontend.dispatcher.max_model_len = None
    assert "no worker" in (await frontend.send_request(503, prompt="X"))["error"]["message"]

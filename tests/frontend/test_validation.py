"""Request validation, sampling defaults, and the tokenized request that workers receive."""

import asyncio
import gzip
import json

import psutil
import pytest

from kvbaton import SamplingConfig
from kvbaton.core.sampling import MAX_GRAMMAR_CHARS
from kvbaton.core.settings.frontend import FrontendSettings
from kvbaton.proto import codec
from kvbaton.router.text import grammar_sandbox
from support.checkpoints import EOS_ID, VOCAB_SIZE, copy_checkpoint, get_tiny_checkpoint
from support.frontend import start_frontend
from support.polling import wait_until

MESSAGES = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def make_nested_schema(depth):
    return {"items": make_nested_schema(depth - 1)} if depth else {}


def make_response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


INVALID_COMPLETIONS = [
    *(({"prompt": prompt}, "prompt") for prompt in (None, "", [], [[]], ["X", ""], 5, [1.5])),
    *(({"prompt": prompt}, "prompt") for prompt in ([True], [1, "X"], [-1], [VOCAB_SIZE], [2**70])),
    *(({"prompt": prompt}, "prompt") for prompt in ("X" * 256, [1] * 257, ["X"] * 2049)),
    ({"prompt": "\ud800"}, "body"),
    ({"stop": ["\udfff"]}, "body"),
    ({"max_tokens": 256}, "max_tokens"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"min_tokens": 256}, "min_tokens"),
    ({"stop_token_ids": [-1]}, "stop_token_ids"),
    ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias"),
    ({"embedding_bias": [1.0]}, "embedding_bias"),
    ({"top_p_reset_ids": VOCAB_SIZE}, "top_p_reset_ids"),
    ({"logprobs": VOCAB_SIZE + 1}, "logprobs"),
    ({"logprobs": True}, "logprobs"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": float("inf")}, "temperature"),
    ({"seed": 2**63}, "seed"),
    ({"n": 0}, "n"),
    ({"n": 2, "num_return_sequences": 3}, "n"),
    ({"n": 256, "prompt": ["X"] * 33}, "n"),
    ({"n": 256, "prompt": ["X" * 200] * 32, "echo": True, "logprobs": 128}, "prompt"),
    ({"best_of": 2}, "best_of"),
    ({"suffix": "X"}, "suffix"),
    ({"temprature": 1}, "temprature"),
    ({"kv_transfer_params": {"remote_host": "peer"}}, "kv_transfer_params"),
    ({"stream": "yes"}, "stream"),
    ({"stream_options": {"other": 1}}, "stream_options.other"),
    ({"beam_width": 2, "top_p": 0.5}, "top_p"),
    ({"regex": "("}, "regex"),
    ({"regex": r"[^\s\S]"}, "regex"),
    ({"regex": "(" * 5000 + ")" * 5000}, "regex"),
    ({"json_schema": "{oops"}, "json_schema"),
    ({"json_schema": {"type": "nothing"}}, "json_schema"),
    ({"json_schema": {"$ref": "other.json"}}, "json_schema"),
    ({"json_schema": {"$ref": "#"}}, "json_schema"),
    ({"json_schema": json.dumps(make_nested_schema(129))}, "json_schema"),
    ({"json_schema": {"description": "X" * MAX_GRAMMAR_CHARS}}, "json_schema"),
    ({"json_schema": {"maximum": float("inf")}}, "json_schema"),
    ({"metadata": make_nested_schema(129)}, "body"),
    ({"metadata": "[" * 2**20}, "body"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": make_response_format({"enum": []})}, "response_format"),
]
INVALID_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": "Hi"}, "messages"),
    ({"messages": [{"role": "unknown", "content": "X"}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages.0.content"),
    ({"messages": [{"role": "user", "content": "X" * 300}]}, "messages"),
    ({"messages": [{"role": "user", "contents": "X"}]}, "messages.0.contents"),
    ({"max_completion_tokens": 256}, "max_completion_tokens"),
    ({"max_completion_tokens": 1, "max_tokens": 2}, "max_completion_tokens"),
    ({"logprobs": 1}, "logprobs"),
    ({"top_logprobs": 1}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 129}, "top_logprobs"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": "any"}, "tool_choice"),
    ({"tools": [TOOL, TOOL]}, "tools"),
    ({"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name"),
    ({"store": True}, "store"),
    ({"echo": True}, "echo"),
    ({"audio": {}}, "audio"),
]


async def test_invalid_requests_name_field_and_do_not_affect_open_stream(frontend):
    frontend.dispatcher.script = list(b"Hi")
    valid_request = asyncio.create_task(frontend.client.generate("X"))
    await wait_until(lambda: frontend.dispatcher.open_streams)
    for base_body, cases in (
        ({"prompt": "X"}, INVALID_COMPLETIONS),
        ({"messages": MESSAGES}, INVALID_CHATS),
    ):
        for body, field in cases:
            error = await frontend.send_invalid_request(**base_body | body)
            assert f"{error['param']}.".startswith(f"{field}."), (field, error)
            assert error["type"] == "invalid_request_error"
    (stream,) = frontend.dispatcher.open_streams
    stream.finish_choice(stream.choices[0], "length")
    assert (await valid_request).text == "Hi"
    assert len(frontend.dispatcher.requests) == 1


async def test_schema_exceeding_sandbox_limits_is_rejected(frontend, monkeypatch):
    monkeypatch.setattr(grammar_sandbox, "MAX_CPU_S", 0.3)
    initial_children = set(psutil.Process().children())
    definitions = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(5000)}
    deep_references = {"$ref": "#/$defs/d0", "$defs": definitions | {"d5000": {}}}
    pattern_intersection = {"allOf": [{"type": "string", "pattern": f"a{n}"} for n in range(500)]}
    for schema in (deep_references, pattern_intersection):
        error = await frontend.send_invalid_request(prompt="X", json_schema=schema)
        assert "too complex" in error["message"]
    await frontend.send_request(prompt="X", json_schema=make_nested_schema(100))
    sandbox_processes = set(psutil.Process().children()) - initial_children
    await frontend.server.close()
    assert [process.is_running() for process in sandbox_processes] == [False]


async def test_context_overflow_error_states_limit(frontend):
    for body in ({"max_tokens": 256}, {"prompt": "X" * 300}, {"prompt": "X " * 5_000_000}):
        error = await frontend.send_invalid_request(**{"prompt": "X"} | body)
        assert "256 tokens" in error["message"]


async def test_logprobs_above_vocab_size_is_rejected(tmp_path):
    model_directory = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    config = json.loads((model_directory / "config.json").read_text()) | {"vocab_size": 100}
    (model_directory / "config.json").write_text(json.dumps(config))
    async with start_frontend(model_directory) as frontend:
        error = await frontend.send_invalid_request(prompt="X", logprobs=101)
        assert "100 tokens" in error["message"]


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"\xff\xfe{", b"[" * 100_000, b"9" * 100_000], ids=len
)
async def test_body_that_is_not_json_object_is_rejected(frontend, data):
    async with frontend.http.post(f"{frontend.url}/v1/completions", data=data) as response:
        assert (response.status, (await response.json())["error"]["param"]) == (400, "body")


async def test_body_with_byte_order_mark_is_accepted(frontend):
    for encoding in ("utf-8-sig", "utf-16"):
        data = '{"prompt": "é"}\r\n'.encode(encoding)
        async with frontend.http.post(f"{frontend.url}/v1/completions", data=data) as response:
            assert (response.status, frontend.last_request.prompt) == (200, [*"é".encode()])


async def test_oversized_body_is_rejected_with_and_without_compression():
    async with start_frontend(max_request_mb=1) as frontend:
        reader, writer = await frontend.send_raw_request(b"", "Content-Length: 2000000")
        assert b" 413 " in await reader.readline()
        writer.close()
        gzip_options = {
            "data": gzip.compress(b" " * 2_000_000),
            "headers": {"Content-Encoding": "gzip"},
        }
        async with frontend.http.post(f"{frontend.url}/v1/completions", **gzip_options) as response:
            assert (response.status, "1 MiB" in await response.text()) == (413, True)


async def test_routing_errors_use_openai_error_format(frontend):
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        async with frontend.http.get(frontend.url + path) as response:
            assert response.status == status
            assert "POST /v1/completions" in (await response.json())["error"]["message"]


async def test_ignored_fields_and_no_op_values_do_not_change_request(frontend):
    ignored = {"user": "u", "metadata": {"a": "b"}, "stop": None, "audio": None, "store": False}
    no_ops = {"best_of": 1, "top_k": -1, "tools": [], "response_format": {"type": "text"}}
    await frontend.send_request(messages=MESSAGES, seed=1)
    await frontend.send_request(
        messages=MESSAGES, seed=1, logprobs=False, early_stopping=False, **ignored, **no_ops
    )
    baseline, with_extras = frontend.dispatcher.requests
    assert (baseline.prompt, baseline.sampling.model_dump()) == (
        with_extras.prompt,
        with_extras.sampling.model_dump(),
    )


async def test_http_and_grpc_requests_are_equal_and_round_trip_through_codec(frontend):
    options = {
        "max_tokens": 9,
        "seed": -5,
        "temperature": 0.5,
        "bad_words": ["X"],
        "stop_token_ids": [7],
        "logit_bias": {1: 2.0, 2: 1.0},
        "embedding_bias": [0.0, 0.5] + [0.0] * (VOCAB_SIZE - 2),
        "regex": "H.*",
    }
    await frontend.send_request(prompt="X", **options)
    await frontend.client.generate("X", SamplingConfig(**options))
    http_request, grpc_request = frontend.dispatcher.requests
    decoded = codec.decode_tokenized_request(codec.encode_tokenized_request(grpc_request))
    assert http_request == grpc_request == decoded
    assert grpc_request.banned_sequences == ((32, 88), (88,))
    assert grpc_request.sampling.logit_bias == {1: 2.5, 2: 1.0}
    assert grpc_request.sampling.stop_token_ids == (7, EOS_ID)


async def test_bad_word_is_banned_with_and_without_sentencepiece_prefix(chat_checkpoints):
    async with start_frontend(chat_checkpoints["sentencepiece"]) as frontend:
        await frontend.send_request(prompt="b", bad_words=["a"])
    banned_token_ids = [token_id for (token_id,) in frontend.last_request.banned_sequences]
    assert set(map(frontend.tokenizer.id_to_token, banned_token_ids)) == {"a", "▁a"}


async def test_each_unseeded_prompt_gets_distinct_seed(frontend):
    await frontend.send_request(prompt=["X", "X"])
    await frontend.send_request(prompt="X")
    assert len({request.sampling.seed for request in frontend.dispatcher.requests}) == 3


async def test_default_max_tokens_fills_context_except_for_completions(frontend):
    await frontend.client.generate("X")
    await frontend.send_request(messages=MESSAGES)
    for body in ({"prompt": "X"}, {"prompt": "X" * 250}, {"prompt": "X", "min_tokens": 20}):
        await frontend.send_request(**body)
    remaining_after_chat = 256 - len(frontend.dispatcher.requests[1].prompt)
    max_tokens = [request.sampling.max_tokens for request in frontend.dispatcher.requests]
    assert max_tokens == [255, remaining_after_chat, 16, 6, 20]


MODEL_DEFAULTS = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("generation_config", "settings", "options", "expected"),
    [
        (MODEL_DEFAULTS, {}, {}, MODEL_DEFAULTS),
        (MODEL_DEFAULTS, {}, {"top_p": 1}, {"temperature": 0.6, "top_p": 1}),
        (
            MODEL_DEFAULTS,
            {},
            {"beam_width": 2},
            {"temperature": 1, "top_p": 1, "repetition_penalty": 1.1},
        ),
        (MODEL_DEFAULTS, {"use_generation_config": False}, {}, {"temperature": 1, "top_p": 1}),
        ({"do_sample": False}, {}, {}, {"temperature": 0}),
        ({"do_sample": False}, {}, {"top_k": 5}, {"temperature": 1}),
        ({"no_repeat_ngram_size": 2}, {}, {"regex": "H+"}, {"no_repeat_ngram_size": 0}),
        (
            {"eos_token_id": [3, 4]},
            {"use_generation_config": False},
            {},
            {"stop_token_ids": (3, 4, EOS_ID)},
        ),
        (
            MODEL_DEFAULTS,
            {"default_sampling": {"top_p": 0.5, "max_tokens": 999, "stop_token_ids": [3]}},
            {},
            {"temperature": 0.6, "top_p": 0.5, "max_tokens": 255, "stop_token_ids": (3, EOS_ID)},
        ),
    ],
)
async def test_defaults_apply_only_to_unset_non_conflicting_options(
    tmp_path, generation_config, settings, options, expected
):
    model_directory = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    (model_directory / "generation_config.json").write_text(json.dumps(generation_config))
    async with start_frontend(model_directory, **settings) as frontend:
        await frontend.send_request(prompt="X", **options)
    assert frontend.last_request.sampling.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize("defaults", [{"top_p": 2}, {"beam_width": 2}])
def test_invalid_default_sampling_is_rejected_at_startup(defaults):
    with pytest.raises(ValueError, match=next(iter(defaults))):
        FrontendSettings(default_sampling=defaults)

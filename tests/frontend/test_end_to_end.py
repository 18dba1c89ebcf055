"""End-to-end tests of the frontend with real workers, including the examples in docs/api.md."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from kvbaton import Chat, SamplingConfig
from support.cluster import LocalCluster, make_greedy_config

ROOT = Path(__file__).parents[2]
API_REFERENCE = (ROOT / "docs" / "api.md").read_text()
MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
VALID_OBJECTS = [{"ok": True}, {"ok": False}]


async def run_subprocess(*command):
    result = await asyncio.to_thread(
        subprocess.run, command, cwd=ROOT, capture_output=True, timeout=240
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


async def test_api_reference_examples_run(chat_checkpoints):
    """Shell examples are skipped if their program, such as grpcurl, is not installed."""
    examples = re.findall(r"^```(python|sh)\n(.*?)^```", API_REFERENCE, re.DOTALL | re.MULTILINE)
    assert len(examples) == API_REFERENCE.count("```") // 2
    async with LocalCluster(chat_checkpoints["llama"]) as cluster:
        for language, code in examples:
            local_code = code.replace("http://127.0.0.1:8000", cluster.url)
            local_code = local_code.replace("127.0.0.1:50051", cluster.grpc_address)
            if language == "python":
                assert await run_subprocess(sys.executable, "-c", local_code)
            elif shutil.which(code.split()[0]):
                assert await run_subprocess("sh", "-c", local_code)
        await cluster.wait_until_idle()


def test_api_reference_documents_every_option():
    names = {*SamplingConfig.model_fields, *Chat.model_fields} - {"messages"}
    assert {name for name in names if f"\n| `{name}` |" not in API_REFERENCE} == set()


@pytest.mark.parametrize("chat_format", ["qwen", "llama", "harmony"])
async def test_grammar_enforces_required_call_and_schema_on_random_model(
    chat_checkpoints, chat_format
):
    tools = [{"function": {"name": "report", "parameters": SCHEMA}}]
    chat = Chat(messages=MESSAGES, tools=tools, tool_choice="required", parallel_tool_calls=False)
    # Bias toward the added tokens, so that reasoning ends quickly.
    options = {
        "num_return_sequences": 4,
        "seed": 1,
        "logit_bias": dict.fromkeys(range(320, 327), 5),
    }
    async with LocalCluster(chat_checkpoints[chat_format]) as cluster:
        tool_reply = await cluster.client.generate(chat, SamplingConfig(**options))
        schema_sampling = SamplingConfig(json_schema=json.dumps(SCHEMA), **options)
        schema_reply = await cluster.client.generate(MESSAGES, schema_sampling)
    for output in tool_reply.outputs:
        (call,) = output.tool_calls
        assert (output.finish_reason, output.text, call.name) == ("tool_calls", "", "report")
        assert json.loads(call.arguments) in VALID_OBJECTS
    assert all(json.loads(output.text) in VALID_OBJECTS for output in schema_reply.outputs)


async def test_stop_string_and_cancellation_release_worker_resources(chat_checkpoints):
    async with LocalCluster(chat_checkpoints["llama"]) as cluster:
        full_text = (await cluster.client.generate("Hi", make_greedy_config(40))).text
        stop = re.findall("[a-z]{2}", full_text)[1]
        stopped_reply = await cluster.client.generate("Hi", make_greedy_config(2000, stop=[stop]))
        assert stopped_reply.text == full_text[: full_text.index(stop)]
        async with cluster.client.stream("Hi", make_greedy_config(2000)) as stream:
            await anext(stream)
        await cluster.wait_until_idle()
        workers = cluster.router.dispatcher.get_status().workers
    (gen_worker,) = [worker for worker in workers if "gen" in worker.id]
    assert gen_worker.load.generated_tokens < 2000


async def test_prompt_logprobs_are_returned_with_zero_max_tokens(chat_checkpoints):
    body = {"prompt": ["X", "Hello there"], "echo": True, "logprobs": 1, "max_tokens": 0}
    async with (
        LocalCluster(chat_checkpoints["qwen"]) as cluster,
        aiohttp.request("POST", f"{cluster.url}/v1/completions", json=body) as response,
    ):
        reply = await response.json()
    assert reply["usage"]["completion_tokens"] == 0
    for prompt, choice in zip(body["prompt"], reply["choices"], strict=True):
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert "".join(choice["logprobs"]["tokens"]) == choice["text"] == prompt
        assert first is None
        assert all(logprob < 0 for logprob in rest)


async def test_options_benchmark_runs_every_option(chat_checkpoints):
    async with LocalCluster(chat_checkpoints["llama"]) as cluster:
        addresses = ["--url", cluster.url, "--target", cluster.grpc_address]
        sizes = ["--users", "1", "--tokens", "3", "--others", "1", "--rounds", "1"]
        stdout = await run_subprocess(
            sys.executable, "-m", "scripts.benchmarks.options", *addresses, *sizes
        )
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert all(row["tokens_per_s"] > 0 for row in rows if "protocol" in row)
    assert {row.get("protocol") for row in rows} == {"grpc", "http", None}

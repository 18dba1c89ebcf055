"""A real model through a router, a context worker and a generation worker."""

import json
import re
import subprocess

import pytest
from tokenizers import Tokenizer

from kvbaton import Client, SamplingConfig
from kvbaton.models.hub import resolve_model
from support import oracle
from support.checkpoints import SMOLLM
from support.polling import wait_until_blocking
from support.processes import get_worker_statuses, run_command, start_server

CHUNK_TOKENS = 32
NEW_TOKENS = 4
GREEDY_OPTIONS = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
TEXT = (
    "The lighthouse keeper climbed the stairs each evening at six, counting them as he went. There "
    "were one hundred and twelve, and the ninetieth had been loose since the great storm. From the "
    "top he could see the harbour, the church, and the road that led over the hill to the city, "
    "where his daughter studied medicine. She wrote to him on Sundays. He answered on Mondays, in "
    "pencil, and told her about the birds, the price of coal, and the ships that had passed in the "
    "night on their way to the south."
)


@pytest.fixture(scope="module")
def server():
    settings = {"dtype": "float32", "max_step_tokens": CHUNK_TOKENS, "buffer_size_gb": 0.25}
    with start_server(SMOLLM, device="cpu", local_prefill_max_tokens=0, **settings) as command:
        command.wait_for_addresses()
        yield command


@pytest.fixture(scope="module")
def model_directory():
    return resolve_model(SMOLLM, weights=True)


@pytest.fixture(scope="module")
def text_ids(model_directory):
    ids = Tokenizer.from_file(str(model_directory / "tokenizer.json")).encode(TEXT).ids
    assert len(ids) > 3 * CHUNK_TOKENS
    return ids


@pytest.fixture
def client(server):
    with Client(server.wait_for_addresses()["grpc"]) as client:
        yield client


def get_kv_byte_counts(server):
    workers = get_worker_statuses(server.wait_for_addresses()["control"])
    by_role = {worker["role"]: worker for worker in workers}
    return by_role["ctx"]["kv_bytes_sent"], by_role["gen"]["kv_bytes_received"]


@pytest.mark.parametrize("length", [1, 2, 17, CHUNK_TOKENS + 1, 3 * CHUNK_TOKENS + 1])
def test_single_prompt_matches_transformers(server, client, model_directory, text_ids, length):
    before = get_kv_byte_counts(server)
    prompt = text_ids[:length]
    sampling = SamplingConfig(**GREEDY_OPTIONS, cache_salt=f"single{length}")
    (output,) = client.generate(prompt, sampling).outputs
    assert list(output.token_ids) == oracle.generate_greedy(model_directory, prompt, NEW_TOKENS)
    # K and V, in 30 layers, for 3 heads of 64 floats. The last token is not transferred.
    expected = tuple(count + (length - 1) * 2 * 30 * 3 * 64 * 4 for count in before)
    wait_until_blocking(
        lambda: get_kv_byte_counts(server) == expected, f"{expected} bytes of KV", timeout_s=20
    )


def test_32_concurrent_prompts_match_transformers(server, client, model_directory, text_ids):
    lengths = [1 + index % 8 * 3 for index in range(30)] + [CHUNK_TOKENS + 5, 2 * CHUNK_TOKENS + 5]
    prompts = [text_ids[index : index + length] for index, length in enumerate(lengths)]
    _, received = get_kv_byte_counts(server)
    replies = client.generate_batch(prompts, SamplingConfig(**GREEDY_OPTIONS))
    outputs = [list(reply.outputs[0].token_ids) for reply in replies]
    assert outputs == [
        oracle.generate_greedy(model_directory, prompt, NEW_TOKENS) for prompt in prompts
    ]
    wait_until_blocking(lambda: get_kv_byte_counts(server)[1] > received, "KV to be counted")
    control = server.wait_for_addresses()["control"]
    wait_until_blocking(
        lambda: not any(worker["blocks_used"] for worker in get_worker_statuses(control)),
        "blocks to be freed",
    )


def test_commands_in_the_banner_work_when_pasted(server):
    curl, generate = re.findall(r"^  (\S.*)", server.output.partition("Try:")[2], re.MULTILINE)[:2]
    outputs = [
        subprocess.run(["bash", "-c", line], capture_output=True, text=True, check=True).stdout
        for line in (curl, generate + " --temperature 0")
    ]
    assert json.loads(outputs[0])["choices"][0]["message"]["content"]
    assert "Paris" in outputs[1]


def test_status_lists_three_processes_with_integer_counters(server):
    status, output = run_command(
        "status", "--json", "--router", server.wait_for_addresses()["control"]
    )
    workers = json.loads(output)["workers"]
    assert status == 0
    assert sorted(worker["role"] for worker in workers) == ["ctx", "gen"]
    assert len({server.process.pid, *(worker["pid"] for worker in workers)}) == 3
    counts = ("running", "blocks_used", "kv_bytes_sent", "kv_bytes_received", "weight_version")
    assert {type(worker[name]) for worker in workers for name in ("pid", *counts)} == {int}
    _, table = run_command("status", "--router", server.wait_for_addresses()["control"])
    assert all(re.search(f"{worker['id']} .* {worker['pid']} ", table) for worker in workers)

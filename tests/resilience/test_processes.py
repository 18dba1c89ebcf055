"""Workers in their own processes: signal handling, and compatibility with earlier versions."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from kvbaton import AsyncClient
from kvbaton.client.admin import Admin
from support import oracle
from support.checkpoints import get_tiny_checkpoint
from support.cluster import WORKER_DEFAULTS, LocalCluster, make_greedy_config
from support.fault_injection import (
    BackgroundStream,
    count_prefilled_tokens,
    make_prompt,
)
from support.polling import wait_until
from support.processes import PROCESS_TIMEOUT_S, ROOT, CommandProcess, build_flags, start_server

# Workers of these commits must interoperate with the current code. The first introduced wire
# version 1.
COMPATIBLE_COMMITS = (
    "756aa83f362376e28e8836f97d7a222119b304ab",
    "d92f0558c408b1a6c03779b364a694f6433d798a",
)
PROMPT = make_prompt(100)


def start_worker_process(cluster, role, *, settings=None, **process_options):
    flags = build_flags(**WORKER_DEFAULTS | (settings or {}), router=cluster.control_address)
    return CommandProcess(f"{role}-worker", cluster.model_directory, *flags, **process_options)


async def wait_until_registered(cluster, worker):
    def is_registered():
        assert worker.process.poll() is None, worker.output
        statuses = cluster.router.get_status().workers
        return any(status.pid == worker.process.pid for status in statuses)

    await wait_until(is_registered, PROCESS_TIMEOUT_S)


async def assert_sigterm_migrates_stream(cluster, worker):
    target = await cluster.add_worker("gen")
    # `worker` has PROMPT cached, so the request is routed to it.
    stream = BackgroundStream(cluster.client, PROMPT, make_greedy_config(300))
    await wait_until(lambda: stream.token_ids)
    worker.process.terminate()
    await stream
    assert stream.token_ids == oracle.generate_greedy(cluster.model_directory, PROMPT, 300)
    assert target.runtime.transceiver.bytes_received
    assert not count_prefilled_tokens([target])
    assert await asyncio.to_thread(worker.wait) == 0


async def test_stopped_worker_fails_over_then_rejoins_and_drains_on_sigterm(model):
    async with LocalCluster(model, ctx=0, gen=0, peer_timeout_s=2) as cluster:
        with start_worker_process(cluster, "gen", settings={"peer_timeout_s": 2}) as worker:
            await wait_until_registered(cluster, worker)
            stream = BackgroundStream(cluster.client, PROMPT, make_greedy_config(300))
            await wait_until(lambda: stream.token_ids)
            worker.process.send_signal(signal.SIGSTOP)
            replacement = await cluster.add_worker("gen")
            await stream
            assert stream.token_ids == oracle.generate_greedy(model, PROMPT, 300)
            assert cluster.router.dispatcher.num_failovers
            await replacement.kill()

            worker.process.send_signal(signal.SIGCONT)
            await wait_until_registered(cluster, worker)
            await wait_until(lambda: not cluster.router.get_status().workers[0].load.blocks_used)
            await assert_sigterm_migrates_stream(cluster, worker)


async def test_sigterm_migrates_the_only_workers_stream_to_its_replacement():
    model = get_tiny_checkpoint(max_position_embeddings=1 << 16)
    settings = {"device": "cpu", "dtype": "float32", "buffer_size_gb": 0.1}
    with start_server(model, ctx=0, gen=1, **settings) as server:
        addresses = await asyncio.to_thread(server.wait_for_addresses)
        async with AsyncClient(addresses["grpc"]) as client, Admin(addresses["control"]) as admin:
            (original,) = (await admin.status())["workers"]
            sampling = make_greedy_config(60_000)
            stream = BackgroundStream(client, PROMPT, sampling, timeout_s=2 * PROCESS_TIMEOUT_S)
            await wait_until(lambda: stream.chunks)
            os.kill(original["pid"], signal.SIGTERM)
            await wait_until(lambda: not psutil.pid_exists(original["pid"]), PROCESS_TIMEOUT_S)
            num_chunks = len(stream.chunks)
            await wait_until(lambda: len(stream.chunks) > num_chunks + 10)
            (replacement,) = (await admin.status())["workers"]
            await stream.cancel()
    assert replacement["kv_bytes_received"]
    assert not replacement["prefilled_tokens"]
    # An output this long contains near-ties, so it is checked with teacher forcing.
    logprobs = oracle.compute_logprobs(model, PROMPT + stream.token_ids)[len(PROMPT) - 1 : -1]
    assert (logprobs.amax(1) - logprobs[range(len(logprobs)), stream.token_ids]).max() < 0.01


def extract_commit(commit, directory):
    """Extract the source tree of `commit`. If that is impossible, fail in CI and skip elsewhere."""
    archive = directory / "source.tar"
    try:
        command = ["git", "-C", ROOT, "archive", "--output", archive, commit]
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = f"requires git and a clone whose history includes commit {commit[:7]}: {error}"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    subprocess.run(["tar", "-xf", archive], cwd=directory, check=True)


@pytest.fixture(params=COMPATIBLE_COMMITS, ids=lambda commit: commit[:7])
def old_version_options(request, tmp_path):
    """The CommandProcess options that run kvbaton from an earlier commit."""
    extract_commit(request.param, tmp_path)
    environment = {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", "import kvbaton.worker as worker; print(worker.__file__)"]
    path = subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment, text=True)
    assert path.startswith(str(tmp_path)), "the old source must shadow the installed package"
    return {"cwd": tmp_path, "env": environment}


async def test_old_and_current_workers_transfer_kv_in_both_directions(model, old_version_options):
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        with (
            start_worker_process(cluster, "ctx", **old_version_options) as old_ctx,
            start_worker_process(cluster, "gen", **old_version_options) as old_gen,
        ):
            await wait_until_registered(cluster, old_gen)
            await wait_until_registered(cluster, old_ctx)

            # From the old context worker to both generation workers.
            gen = await cluster.add_worker("gen")
            prompts = [make_prompt(100, seed) for seed in range(1, 5)]
            outputs = await asyncio.gather(*(cluster.generate_tokens(p, 20) for p in prompts))
            assert outputs == [oracle.generate_greedy(model, prompt, 20) for prompt in prompts]
            assert gen.runtime.transceiver.bytes_received
            assert not gen.runtime.transceiver.num_failures
            assert not count_prefilled_tokens([gen])

            # From a current context worker to the old generation worker.
            await gen.kill()
            old_ctx.process.terminate()
            assert await asyncio.to_thread(old_ctx.wait) == 0
            ctx = await cluster.add_worker("ctx")
            expected = oracle.generate_greedy(model, PROMPT, 20)
            assert await cluster.generate_tokens(PROMPT, 20) == expected
            assert ctx.runtime.transceiver.bytes_sent
            assert not ctx.runtime.transceiver.num_failures

            # From the old generation worker to a current one.
            await assert_sigterm_migrates_stream(cluster, old_gen)


@pytest.mark.parametrize(
    ("ci", "expected_outcome"),
    [("true", pytest.fail.Exception), ("", pytest.skip.Exception)],
    ids=["ci", "local"],
)
def test_missing_commit_fails_in_ci_and_skips_locally(tmp_path, monkeypatch, ci, expected_outcome):
    monkeypatch.setenv("CI", ci)
    # Both outcomes are caught, or a wrong skip would skip this test instead of failing it.
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="0000000") as raised:
        extract_commit("0" * 40, tmp_path)
    assert raised.type is expected_outcome

"""Tensor-parallel workers, with one process for each rank."""

import asyncio
import os
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch

from kvbaton.client.weights import WeightsAdmin
from kvbaton.core.cluster_token import get_cluster_token
from kvbaton.core.errors import GenerationError, LaunchError, SettingsError, TransferError
from kvbaton.core.handshake import KVEndpoint, TransferKey
from kvbaton.core.layout import BlockSpan, TokenRange
from kvbaton.core.settings.roles import WorkerSettings
from kvbaton.worker.distributed import multiprocess_executor
from kvbaton.worker.distributed.multiprocess_executor import MultiprocessExecutor
from kvbaton.worker.runtime import WorkerRuntime
from support.checkpoints import get_tiny_checkpoint
from support.cluster import WORKER_DEFAULTS, LocalCluster
from support.oracle import generate_greedy
from support.polling import wait_until
from support.runner_driver import make_random_prompt

SPANS = [BlockSpan(TokenRange(0, 0, 20), [1, 2, 3])]

# Starts a worker of two ranks, and prints the pid of rank 1.
DRIVER_SCRIPT = """
import sys, time
from pathlib import Path
from kvbaton.core.settings.roles import WorkerSettings
from kvbaton.worker.runtime import WorkerRuntime
settings = WorkerSettings(device="cpu", buffer_size_gb=0.01, tensor_parallel_size=2)
runtime = WorkerRuntime(settings, Path(sys.argv[1]), "token")
print(runtime.executor.rank_processes[0].pid, flush=True)
time.sleep(120)
"""


def make_settings(num_ranks, **fields):
    return WorkerSettings(**WORKER_DEFAULTS | fields, tensor_parallel_size=num_ranks)


def get_rank_processes(runtime):
    return [psutil.Process(process.pid) for process in runtime.executor.rank_processes]


async def check_kv_transfer(cluster, checkpoint, ctx, gen):
    sender, receiver, gen_engine = (
        ctx.runtime.transceiver,
        gen.runtime.transceiver,
        gen.runtime.engine,
    )
    seed = sender.bytes_sent + receiver.bytes_received  # New prompts avoid prefix cache hits.
    prompts = [make_random_prompt(length, seed) for length in (2, 24, 150)]
    prefilled_before, received_before = gen_engine.num_prefilled_tokens, receiver.bytes_received
    outputs = await asyncio.gather(*(cluster.generate_tokens(prompt, 6) for prompt in prompts))
    assert outputs == [generate_greedy(checkpoint, prompt, 6) for prompt in prompts]
    assert gen_engine.num_prefilled_tokens == prefilled_before
    assert receiver.bytes_received > received_before
    assert receiver.num_failures == sender.num_failures == 0
    await cluster.wait_until_idle()


async def swap_roles(cluster, ctx, gen):
    ctx.runtime.drain("gen")
    gen.runtime.drain("ctx")
    expected_ids = {
        f"gen-{ctx.runtime.get_peer_info().instance_id}",
        f"ctx-{gen.runtime.get_peer_info().instance_id}",
    }
    await wait_until(lambda: set(cluster.router.dispatcher.registry.workers) == expected_ids)


@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
async def test_kv_transfer_between_different_parallel_sizes_matches_the_reference(preset):
    """The models have two KV heads, so with four ranks each head is replicated."""
    checkpoint = get_tiny_checkpoint(preset)
    async with LocalCluster(checkpoint, ctx=1, gen=0) as cluster:
        tp1, tp2 = cluster.ctx[0], await cluster.add_worker("gen", tensor_parallel_size=2)
        await check_kv_transfer(cluster, checkpoint, tp1, tp2)
        await swap_roles(cluster, tp1, tp2)
        await check_kv_transfer(cluster, checkpoint, tp2, tp1)
        tp1.shutdown_event.set()
        await tp1.task
        tp4 = await cluster.add_worker("gen", tensor_parallel_size=4, block_size_tokens=8)
        await check_kv_transfer(cluster, checkpoint, tp2, tp4)
        await swap_roles(cluster, tp2, tp4)
        await check_kv_transfer(cluster, checkpoint, tp4, tp2)

        checkpoint = get_tiny_checkpoint(preset, seed=1)
        async with WeightsAdmin(cluster.control_address) as admin:
            await admin.update_weights(checkpoint)
            await admin.sleep(weights=True)
            await admin.wake()
        await check_kv_transfer(cluster, checkpoint, tp4, tp2)
        await check_transceivers(tp2.runtime, tp4.runtime)

        processes = get_rank_processes(tp2.runtime) + get_rank_processes(tp4.runtime)
        processes[2].kill()
        with pytest.raises(
            GenerationError, match=rf"rank 2 \(process {processes[2].pid}\) .* signal 9"
        ):
            await asyncio.wait_for(tp4.task, 10)
    assert not any(process.is_running() for process in processes)


async def check_transceivers(sender, receiver):
    instance_id = receiver.get_peer_info().instance_id
    rank_addresses = tuple(receiver.build_registration("gen").rank_addresses)

    def make_key(name):
        return TransferKey(name * 16, b"digest" * 4)

    async def iterate_spans():
        yield SPANS

    async def post_receive(name):
        receive = receiver.transceiver.post_receive(make_key(name), SPANS)
        await receiver.executor.barrier()
        return receive

    def send(name, addresses=rank_addresses):
        endpoint = KVEndpoint(instance_id, addresses)
        return sender.transceiver.send(make_key(name), endpoint, iterate_spans())

    await asyncio.gather(await post_receive(b"a"), send(b"a"))

    # A cancelled receive stays pending while any rank could still write to its blocks.
    receive, suspended_rank = await post_receive(b"b"), get_rank_processes(receiver)[-1]
    suspended_rank.suspend()
    try:
        receive.cancel()
        assert not (await asyncio.wait([receive], timeout=0.2))[0]
    finally:
        suspended_rank.resume()
    await asyncio.wait([receive])
    assert receive.cancelled()
    with pytest.raises(TransferError, match="unknown"):
        await send(b"b")

    # Both drivers succeed, but the sender's rank 1 connects to the wrong rank.
    receive = await post_receive(b"c")
    with pytest.raises(TransferError, match=r"rank 1 .* sending KV"):
        await send(b"c", (*rank_addresses[:3], rank_addresses[0]))
    receive.cancel()
    await asyncio.gather(receive, return_exceptions=True)


async def test_hung_rank_fails_its_worker():
    settings = make_settings(2, peer_timeout_s=0.5)
    runtime = WorkerRuntime(settings, get_tiny_checkpoint(), get_cluster_token())
    await runtime.start()
    (process,) = get_rank_processes(runtime)
    assert get_cluster_token() not in " ".join(process.cmdline())
    process.suspend()
    try:
        with pytest.raises(GenerationError, match=r"rank 1 .* did not reply within peer_timeout_s"):
            await runtime.run()
    finally:
        await runtime.close()
    assert not process.is_running()


def test_rank_exits_when_the_driver_is_killed():
    command = [sys.executable, "-c", DRIVER_SCRIPT, get_tiny_checkpoint()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as driver:
        try:
            os.kill(int(driver.stdout.readline()), signal.SIGTERM)  # A rank ignores SIGTERM.
        finally:
            driver.kill()
        # The rank inherited the pipe, so EOF shows that it has exited.
        assert driver.communicate(timeout=60)[0] == b""


def test_rank_startup_failure_is_reported_immediately(monkeypatch):
    checkpoint = get_tiny_checkpoint()
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(LaunchError, match=r"rank 1 .* failed"):
        MultiprocessExecutor(make_settings(2), checkpoint, "token")


def test_invalid_parallel_size_starts_no_process(monkeypatch):
    monkeypatch.setattr(multiprocess_executor, "RankProcess", rank_process_class := mock.Mock())
    with pytest.raises(SettingsError, match=r"\[1, 2, 4\]"):
        MultiprocessExecutor(make_settings(3), get_tiny_checkpoint(), "")
    rank_process_class.assert_not_called()


@pytest.mark.gpu
async def test_kv_transfer_from_one_gpu_to_two():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    async with LocalCluster(get_tiny_checkpoint(), ctx=1, gen=0, device="cuda") as cluster:
        tp2 = await cluster.add_worker("gen", tensor_parallel_size=2)
        await check_kv_transfer(cluster, get_tiny_checkpoint(), cluster.ctx[0], tp2)

"""Draining and scaling migrate running sequences together with their KV."""

import asyncio
import contextlib
import itertools

import pytest

from kvbaton.client.admin import Admin
from kvbaton.core.errors import KvbatonError, UnavailableError
from support import kv_faults, oracle
from support.checkpoints import get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.fault_injection import (
    BackgroundStream,
    assert_output_matches_oracle,
    block_step,
    count_prefilled_tokens,
    count_transfer_failures,
    count_used_blocks,
    make_prompt,
    match_decode,
    match_prefill,
)
from support.polling import wait_until

PROMPTS = [make_prompt(length) for length in (70, 81, 96)]
MAX_TOKENS = 40


def start_streams(cluster):
    sampling = make_greedy_config(MAX_TOKENS)
    return [BackgroundStream(cluster.client, prompt, sampling) for prompt in PROMPTS]


@contextlib.asynccontextmanager
async def block_three_streams(cluster):
    """Yield three streams mid-decode, with their worker blocked until the `with` block exits."""
    full_batch_indices = itertools.count()

    def is_third_full_batch(step):
        return len(step.decode_sequence_slots) == 3 and next(full_batch_indices) == 2

    with block_step(cluster.gen, is_third_full_batch) as gate:
        streams = start_streams(cluster)
        await gate.wait_until_blocked()
        await wait_until(lambda: all(stream.token_ids for stream in streams))
        yield streams


async def assert_streams_finish(model, streams):
    await asyncio.gather(*(stream.task for stream in streams))
    expected = [oracle.generate_greedy(model, prompt, MAX_TOKENS) for prompt in PROMPTS]
    assert [stream.token_ids for stream in streams] == expected


async def drain_worker(cluster, worker, role="gen"):
    async with Admin(cluster.control_address) as admin:
        await admin.drain(cluster.get_worker_handle(worker, role).id, timeout_s=60)


async def wait_until_draining(cluster, worker, role="gen"):
    handle = cluster.get_worker_handle(worker, role)
    await wait_until(lambda: handle.draining)


@pytest.mark.parametrize(
    ("preset", "block_sizes"),
    [
        ("llama", (16, 16)),
        ("llama", (16, 256)),
        ("mistral", (16, 16)),
        ("gpt_oss", (16, 16)),
        ("gpt_oss", (32, 4)),
        ("gpt_oss", (4, 32)),
    ],
)
async def test_drain_migrates_kv_without_recomputation(preset, block_sizes):
    model = get_tiny_checkpoint(preset)
    async with LocalCluster(model, ctx=0, block_size_tokens=block_sizes[0]) as cluster:
        (source,) = cluster.gen
        async with block_three_streams(cluster) as streams:
            target = await cluster.add_worker("gen", block_size_tokens=block_sizes[1])
            drain_task = asyncio.create_task(drain_worker(cluster, source))
            await wait_until_draining(cluster, source)
        await assert_streams_finish(model, streams)
        await asyncio.gather(drain_task, source.task)
        sender, receiver = source.runtime.transceiver, target.runtime.transceiver
        assert receiver.bytes_received == sender.bytes_sent > 0
        assert (count_prefilled_tokens([target]), count_transfer_failures(cluster)) == (0, 0)
        engines = source.runtime.engine, target.runtime.engine
        assert sum(engine.num_generated_tokens for engine in engines) == 3 * MAX_TOKENS
        await cluster.wait_until_idle()


async def test_drain_migrates_between_colocated_workers(model):
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        cluster.gen = [source := await cluster.add_worker("ctx", "gen")]
        async with block_three_streams(cluster) as streams:
            target = await cluster.add_worker("ctx", "gen")
            source.shutdown_event.set()
            await wait_until_draining(cluster, source)
        await assert_streams_finish(model, streams)
        await source.task
        assert target.runtime.transceiver.bytes_received
        assert not count_prefilled_tokens([target])
        await cluster.wait_until_idle()


async def test_draining_ctx_worker_finishes_its_transfers_and_accepts_no_new_ones(model):
    async with LocalCluster(model) as cluster:
        (ctx,), prompt = cluster.ctx, make_prompt(200)
        with block_step([ctx], match_prefill(100)) as gate:
            stream = BackgroundStream(cluster.client, prompt, make_greedy_config(4))
            await gate.wait_until_blocked()
            ctx.shutdown_event.set()
            await wait_until_draining(cluster, ctx, "ctx")
            await assert_output_matches_oracle(cluster, PROMPTS[0], 4)
        await asyncio.gather(stream.task, ctx.task)
        assert stream.token_ids == oracle.generate_greedy(model, prompt, 4)
        assert count_prefilled_tokens(cluster.gen) == len(PROMPTS[0]) - 1


async def test_last_gen_worker_finishes_its_requests_before_exiting(model):
    async with LocalCluster(model, ctx=0, failover_timeout_s=0) as cluster:
        (last,) = cluster.gen
        async with block_three_streams(cluster) as streams:
            last.shutdown_event.set()
            await wait_until_draining(cluster, last)
            with pytest.raises(UnavailableError):
                await cluster.generate_tokens(PROMPTS[0], 4)
        await assert_streams_finish(model, streams)
        await last.task


async def test_requests_finish_when_all_gen_workers_drain(model):
    """The migration target drains too, as when a whole deployment receives SIGTERM."""
    async with LocalCluster(model, ctx=0, failover_timeout_s=0) as cluster:
        (first,) = cluster.gen
        async with block_three_streams(cluster) as streams:
            second = await cluster.add_worker("gen")
            first.shutdown_event.set()
            await wait_until_draining(cluster, first)
            second.shutdown_event.set()
            await second.task
        await assert_streams_finish(model, streams)
        await first.task


async def test_drain_pauses_only_streams_that_fit_on_another_worker(model):
    async with LocalCluster(model, ctx=0) as cluster:
        (source,) = cluster.gen
        with contextlib.ExitStack() as stack:
            async with block_three_streams(cluster) as streams:
                small = await cluster.add_worker("gen", max_running_sequences=1)
                stack.enter_context(block_step([small], match_decode(0)))
                source.shutdown_event.set()
                await wait_until_draining(cluster, source)
            await wait_until(lambda: sum(stream.task.done() for stream in streams) == 2, 10)
        await assert_streams_finish(model, streams)


@pytest.mark.parametrize("fault", ["source crash", "target crash", "bit flip"])
async def test_failed_migration_falls_back_to_recomputation(model, fault):
    async with LocalCluster(model, ctx=0) as cluster:
        (source,) = cluster.gen
        is_bit_flip = fault == "bit flip"
        injector = kv_faults.corrupt_frame("flip_bit") if is_bit_flip else kv_faults.stall_frame()
        with injector as injection:
            async with block_three_streams(cluster) as streams:
                target = await cluster.add_worker("gen")
                source.shutdown_event.set()
                await wait_until_draining(cluster, source)
            if is_bit_flip:
                await wait_until(lambda: injection.num_injected)
            else:
                await injection.wait()
                await cluster.add_worker("gen")
                await (source if fault == "source crash" else target).kill()
        await assert_streams_finish(model, streams)
        await cluster.wait_until_idle()


async def test_client_disconnect_during_migration_frees_both_workers(model):
    async with LocalCluster(model, ctx=0) as cluster:
        (source,) = cluster.gen
        with kv_faults.stall_frame() as stalled:
            async with block_three_streams(cluster) as streams:
                await cluster.add_worker("gen")
                source.shutdown_event.set()
                await wait_until_draining(cluster, source)
            await stalled.wait()
            for stream in streams:
                await stream.cancel()
            await source.task
        assert not count_used_blocks(source)
        await cluster.wait_until_idle()


async def test_scale_switches_roles_under_load_without_restarting_workers(model):
    async with (
        LocalCluster(model, ctx=1, gen=3) as cluster,
        Admin(cluster.control_address) as admin,
    ):
        registry = cluster.router.dispatcher.registry

        def get_instance_ids():
            return {handle.instance_id for handle in registry.workers.values()}

        initial_ids = get_instance_ids()
        for ctx, gen in [(3, 1), (0, 4), (2, 2)]:
            streams = start_streams(cluster)
            await wait_until(lambda streams=streams: any(stream.token_ids for stream in streams))
            assert await admin.scale(ctx=ctx, gen=gen) == {"ctx": ctx, "gen": gen}
            roles = sorted(worker["role"] for worker in (await admin.status())["workers"])
            assert roles == ["ctx"] * ctx + ["gen"] * gen
            assert get_instance_ids() == initial_ids
            await assert_streams_finish(model, streams)
        await cluster.wait_until_idle()


async def test_scale_down_stops_surplus_workers_but_keeps_one_gen_worker(model):
    async with (
        LocalCluster(model, ctx=1, gen=2) as cluster,
        Admin(cluster.control_address) as admin,
    ):
        await admin.scale(ctx=0, gen=1)
        await wait_until(lambda: sum(worker.task.done() for worker in cluster.workers) == 2)
        with pytest.raises(KvbatonError, match="gen: must be from 1"):
            await admin.scale(gen=0)
        with pytest.raises(KvbatonError, match="matches 0 workers"):
            await admin.drain("unknown-worker")
        await assert_output_matches_oracle(cluster, PROMPTS[0], 4)

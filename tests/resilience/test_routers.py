"""Secondary routers, and router restarts."""

import asyncio

import pytest

from kvbaton.client.admin import Admin
from kvbaton.core.errors import IncompatiblePeerError, KvbatonError, UnavailableError
from support import oracle
from support.checkpoints import get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.fault_injection import (
    BackgroundStream,
    block_step,
    count_prefilled_tokens,
    make_prompt,
    match_decode,
)
from support.polling import wait_until
from support.processes import find_free_ports
from support.routers import assert_router_serves, create_client, wait_for_worker_count

PROMPT = make_prompt(100)


async def test_routers_share_workers_and_only_the_primary_accepts_commands(model):
    async with (
        LocalCluster(model) as cluster,
        cluster.create_router(cluster.control_address) as secondary,
    ):
        await wait_for_worker_count(secondary, 2)
        await asyncio.gather(
            assert_router_serves(model, secondary, PROMPT),
            assert_router_serves(model, cluster.router, PROMPT[1:]),
        )
        async with Admin(f"127.0.0.1:{secondary.control_port}") as admin:
            with pytest.raises(KvbatonError, match=f"primary router at {cluster.control_address}"):
                await admin.scale(gen=2)
        await cluster.wait_until_idle()


async def test_drain_migrates_streams_of_a_secondary_router(model):
    async with (
        LocalCluster(model) as cluster,
        cluster.create_router(cluster.control_address) as secondary,
        create_client(secondary) as client,
        Admin(cluster.control_address) as admin,
    ):
        await wait_for_worker_count(secondary, 2)
        with block_step(cluster.gen, match_decode(len(PROMPT) + 5)) as gate:
            stream = BackgroundStream(client, PROMPT, make_greedy_config(20))
            source = await gate.wait_until_blocked()
            target = await cluster.add_worker("gen")
            await wait_for_worker_count(secondary, 3)
            drain_task = asyncio.create_task(admin.drain(cluster.get_worker_handle(source).id))
            await wait_until(
                lambda: any(worker.load.draining for worker in secondary.get_status().workers)
            )
        await asyncio.gather(stream.task, drain_task, source.task)
        assert stream.token_ids == oracle.generate_greedy(model, PROMPT, 20)
        sender, receiver = source.runtime.transceiver, target.runtime.transceiver
        assert receiver.bytes_received == sender.bytes_sent > 0


async def test_stream_on_a_secondary_router_survives_a_primary_restart(model):
    port = find_free_ports()["control_port"]
    primary_address = f"127.0.0.1:{port}"
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        first = await cluster.create_router(control_port=port).__aenter__()
        async with (
            cluster.create_router(primary_address) as secondary,
            create_client(secondary) as client,
        ):
            workers = [
                cluster.start_worker(role, router_address=primary_address)
                for role in ("ctx", "gen")
            ]
            await wait_for_worker_count(secondary, 2)
            with block_step(workers, match_decode(len(PROMPT) + 5)) as gate:
                stream = BackgroundStream(client, PROMPT, make_greedy_config(20))
                await gate.wait_until_blocked()
                await first.__aexit__()
                async with cluster.create_router(control_port=port) as second:
                    await wait_for_worker_count(second, 2)
                    gate.released.set()
                    await stream
                    cluster.start_worker("gen", router_address=primary_address)
                    await wait_for_worker_count(secondary, 3)
            assert stream.token_ids == oracle.generate_greedy(model, PROMPT, 20)
            assert secondary.dispatcher.num_failovers == 0
            await assert_router_serves(model, secondary, PROMPT[1:])


async def test_workers_cancel_requests_and_keep_their_cache_across_a_router_restart(model):
    port = find_free_ports()["control_port"]
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        workers = [
            cluster.start_worker(role, router_address=f"127.0.0.1:{port}")
            for role in ("ctx", "gen")
        ]
        with block_step(workers, match_decode(len(PROMPT) + 5)) as gate:
            first = await cluster.create_router(control_port=port).__aenter__()
            await wait_for_worker_count(first, 2)
            async with create_client(first) as client:
                stream = BackgroundStream(client, PROMPT, make_greedy_config(500))
                await gate.wait_until_blocked()
                await first.__aexit__()
                with pytest.raises(UnavailableError):
                    await stream
        await cluster.wait_until_idle()
        async with cluster.create_router(control_port=port) as second:
            handles = second.dispatcher.registry.workers.values()
            await wait_until(
                lambda: [len(handle.cached_hashes) >= 6 for handle in handles] == [True, True]
            )
            await assert_router_serves(model, second, PROMPT)
        assert count_prefilled_tokens(workers) < len(PROMPT) + 16


async def test_rejoining_worker_determines_the_weights_of_a_restarted_router(model):
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        async with cluster.create_router() as first:
            address = f"127.0.0.1:{first.control_port}"
            existing_worker = cluster.start_worker("gen", router_address=address)
            await wait_until(lambda: first.is_healthy)
        async with cluster.create_router(
            control_port=first.control_port, rejoin_window_s=3
        ) as second:
            new_worker = cluster.start_worker(
                "gen", router_address=address, model=str(get_tiny_checkpoint(seed=1))
            )
            with pytest.raises(IncompatiblePeerError, match="weights fingerprint"):
                await new_worker.task
            assert second.is_healthy
            assert not existing_worker.task.done()

"""Queue limits, backpressure and health checks."""

import asyncio

import aiohttp
import pytest

from kvbaton.core.errors import OverloadedError
from support import oracle
from support.cluster import LocalCluster, make_greedy_config
from support.fault_injection import (
    BackgroundStream,
    block_step,
    make_prompt,
    match_decode,
)
from support.polling import wait_until
from support.routers import assert_router_serves, post_completion, wait_for_worker_count

PROMPT = make_prompt(100)


async def test_full_queue_rejects_with_retry_after_and_serves_queued_requests(model):
    async with (
        LocalCluster(model, max_running_sequences=1, max_queued_requests=2) as cluster,
        aiohttp.ClientSession(cluster.url) as http,
    ):
        with block_step(cluster.gen, match_decode(0)):
            accepted = asyncio.gather(*(cluster.generate_tokens(PROMPT, 20) for _ in range(3)))
            await wait_until(lambda: cluster.router.get_status().queued_requests == 2)
            with pytest.raises(OverloadedError) as rejection:
                await cluster.generate_tokens(PROMPT, 20)
            assert rejection.value.retry_after_s > 0
            for stream in (False, True):
                async with post_completion(http, model, PROMPT, stream=stream) as response:
                    assert response.status == 429
                    assert int(response.headers["Retry-After"]) > 0
        assert await accepted == [oracle.generate_greedy(model, PROMPT, 20)] * 3
        await cluster.wait_until_idle()


async def test_queued_request_fails_after_the_queue_timeout(model):
    async with LocalCluster(model, max_running_sequences=1, queue_timeout_s=0.1) as cluster:
        with block_step(cluster.gen, match_decode(0)) as gate:
            running = BackgroundStream(cluster.client, PROMPT, make_greedy_config(20))
            await gate.wait_until_blocked()
            with pytest.raises(OverloadedError, match="no worker had capacity"):
                await cluster.generate_tokens(PROMPT, 20)
        await running
        await cluster.wait_until_idle()


async def test_client_that_stops_reading_does_not_occupy_a_worker(model):
    async with LocalCluster(model, max_running_sequences=1) as cluster:
        unread = cluster.client.stream(PROMPT[1:], make_greedy_config(200, logprobs=128))
        await anext(unread)
        await assert_router_serves(model, cluster.router, PROMPT)
        await cluster.wait_until_idle()
        assert [chunk async for chunk in unread][-1].usage.completion_tokens == 200


async def test_health_check_passes_only_with_a_routable_gen_worker(model):
    async with LocalCluster(model, gen=0) as cluster, aiohttp.ClientSession(cluster.url) as http:

        async def get_health_status():
            async with http.get("/health") as response:
                return response.status

        assert await get_health_status() == 503
        gen = await cluster.add_worker("gen")
        await cluster.ctx[0].kill()
        assert await get_health_status() == 200
        await gen.kill()
        await wait_for_worker_count(cluster.router, 0)
        assert await get_health_status() == 503
        gen = await cluster.add_worker("gen")
        with block_step([gen], match_decode(0)) as gate:
            stream = BackgroundStream(cluster.client, PROMPT, make_greedy_config(4))
            await gate.wait_until_blocked()
            gen.shutdown_event.set()
            await wait_until(lambda: cluster.get_worker_handle(gen).draining)
            assert await get_health_status() == 503
        await stream

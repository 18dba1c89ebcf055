"""Helpers for tests that address a particular router."""

from kvbaton import AsyncClient
from support import oracle
from support.cluster import make_greedy_config
from support.fault_injection import BackgroundStream
from support.polling import wait_until


def create_client(router):
    return AsyncClient(f"127.0.0.1:{router.grpc_port}")


async def wait_for_worker_count(router, count):
    await wait_until(lambda: len(router.get_status().workers) == count)


async def assert_router_serves(model, router, prompt):
    async with create_client(router) as client:
        stream = BackgroundStream(client, prompt, make_greedy_config(20))
        await stream
    assert stream.token_ids == oracle.generate_greedy(model, prompt, 20)


def post_completion(http, model, prompt, **fields):
    return http.post("/v1/completions", json={"model": str(model), "prompt": prompt, **fields})

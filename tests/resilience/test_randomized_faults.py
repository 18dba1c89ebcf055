"""Random overlapping faults among heterogeneous workers with oversubscribed KV caches."""

import asyncio
import contextlib
import random

import pytest

from support import kv_faults
from support.checkpoints import get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.deployments import compute_buffer_size_gb
from support.fault_injection import (
    BackgroundStream,
    assert_same_reply,
    make_prompt,
)
from support.polling import wait_until

SEEDED_SAMPLING = {"temperature": 1.0, "seed": 3}
OPTIONS = [
    {},
    {"prompt_logprobs": 0, "logprobs": 0},
    SEEDED_SAMPLING | {"num_return_sequences": 3, "stop": ["a", "e", "t"]},
    SEEDED_SAMPLING | {"num_return_sequences": 5, "prompt_logprobs": 0, "presence_penalty": 1.0},
    {"beam_width": 2},
    {"logprobs": 1},
]
CASES = [
    (make_prompt(64)[: 13 * index] + make_prompt(1 + 7 * index), make_greedy_config(30, **options))
    for index, options in enumerate(OPTIONS)
]


async def add_random_worker(cluster, rng, *roles):
    block_size = rng.choice([8, 16, 32])
    return await cluster.add_worker(
        *roles,
        block_size_tokens=block_size,
        max_running_sequences=6,
        buffer_size_gb=compute_buffer_size_gb(24),
    )


async def inject_fault(cluster, rng, kill_budget):
    """Start a replacement for a random worker, and then drain or kill that worker."""
    live_workers = [w for w in cluster.workers if not (w.task.done() or w.shutdown_event.is_set())]
    target, gen_roles = rng.choice(live_workers), rng.choice([["gen"], ["gen"], ["ctx", "gen"]])
    is_ctx = target in cluster.ctx
    worker = await add_random_worker(cluster, rng, *(["ctx"] if is_ctx else gen_roles))
    (cluster.ctx if is_ctx else cluster.gen).append(worker)
    if rng.random() < 0.3 and next(kill_budget, None):
        await target.kill()
    else:
        target.shutdown_event.set()


@pytest.mark.parametrize(("preset", "seed"), [("llama", 0), ("gpt_oss", 1), ("mistral", 2)])
async def test_overlapping_faults_do_not_change_any_reply(preset, seed):
    model, rng = get_tiny_checkpoint(preset), random.Random(seed)
    async with LocalCluster(model, ctx=0) as baseline:
        expected = await asyncio.gather(*(baseline.client.generate(*case) for case in CASES))

    async def run_client(cluster, rng):
        for _ in range(3):
            index = rng.randrange(len(CASES))
            stream = BackgroundStream(cluster.client, *CASES[index])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rng.choice([0.1, None, None, None])):
                    assert_same_reply(await stream, expected[index])

    async with LocalCluster(model, ctx=0, gen=0, local_prefill_max_tokens=8) as cluster:
        cluster.ctx = [await add_random_worker(cluster, rng, "ctx")]
        cluster.gen = [await add_random_worker(cluster, rng, "gen") for _ in range(2)]
        with kv_faults.delay_frames(0.02, seed=seed):
            clients = asyncio.gather(
                *(run_client(cluster, random.Random(rng.random())) for _ in range(5))
            )
            # A third consecutive crash would correctly fail a request.
            kill_budget = iter([True, True])
            for _ in range(12):
                await asyncio.wait([clients], timeout=rng.uniform(0, 0.1))
                await inject_fault(cluster, rng, kill_budget)
            await clients
        await wait_until(lambda: sum(not worker.task.done() for worker in cluster.workers) == 3)
        await cluster.wait_until_idle()

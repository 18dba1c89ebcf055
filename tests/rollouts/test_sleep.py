"""Sleep releases a worker's memory, and waking restores it."""

import asyncio

import psutil
import pytest

from kvbaton.core.errors import KvbatonError, LaunchError
from support import oracle
from support.polling import wait_until
from support.rollouts import (
    NEW_CHECKPOINT,
    OLD_CHECKPOINT,
    PROMPT,
    assert_serves_weights,
    block_step_until,
    load_tensors,
    start_cluster_with_admin,
)


def get_rss_bytes():
    return psutil.Process().memory_info().rss


async def test_sleep_frees_kv_cache_and_queues_requests_until_wake():
    async with start_cluster_with_admin(ctx=0, buffer_size_gb=0.125) as (cluster, admin):
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)
        pages = cluster.gen[0].runtime.executor.kv_cache.paged_cache.pages.zero_()
        initial_rss_bytes = get_rss_bytes()
        await admin.sleep()
        assert initial_rss_bytes - get_rss_bytes() > 0.9 * pages.nbytes
        request_task = asyncio.create_task(assert_serves_weights(cluster, OLD_CHECKPOINT, 0))
        await wait_until(lambda: cluster.router.get_status().queued_requests)
        await admin.wake()
        assert (await request_task).usage.cached_tokens == 0


@pytest.mark.parametrize("offload_weights", [False, True])
async def test_update_during_sleep_leaves_workers_asleep(offload_weights):
    async with start_cluster_with_admin() as (cluster, admin):
        await admin.sleep(weights=offload_weights)
        await admin.sleep(weights=offload_weights)
        await admin.update_weights(load_tensors(NEW_CHECKPOINT))
        statuses = (await admin.status())["workers"]
        assert [status["suspended"] for status in statuses] == [True, True]
        for worker in cluster.workers:
            # Released pages read as zeros.
            assert bool(worker.runtime.executor.model.buffer.data.any()) is not offload_weights
        await admin.wake()
        await admin.wake()
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)


async def test_request_interrupted_by_sleep_resumes_after_wake():
    async with start_cluster_with_admin() as (cluster, admin):
        runtime = cluster.gen[0].runtime
        block_step_until(runtime, step_number=8, is_released=lambda: runtime.is_suspended)
        request_task = asyncio.create_task(cluster.generate_tokens(PROMPT, 24))
        await wait_until(lambda: runtime.engine.num_generated_tokens >= 5)
        await admin.sleep(weights=True, running="recompute")
        assert not request_task.done()
        await admin.wake()
        assert await request_task == oracle.generate_greedy(OLD_CHECKPOINT, PROMPT, 24)


async def test_wake_reports_out_of_memory_and_completes_once_memory_is_free():
    def raise_out_of_memory():
        raise LaunchError("cannot allocate 1 GiB")

    async with start_cluster_with_admin(ctx=0) as (cluster, admin):
        runtime = cluster.gen[0].runtime
        await admin.sleep(weights=True)
        wake_up = runtime.executor.wake_up
        runtime.executor.wake_up = raise_out_of_memory
        with pytest.raises(KvbatonError, match="cannot allocate 1 GiB"):
            await admin.wake()
        assert runtime.is_suspended
        runtime.executor.wake_up = wake_up
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)


async def test_waking_awake_cluster_keeps_prefix_cache():
    async with start_cluster_with_admin(ctx=0) as (cluster, admin):
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)
        await admin.wake()
        assert (await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)).usage.cached_tokens > 0

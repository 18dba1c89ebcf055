"""Clusters for the three ways in which a prompt's KV reaches the worker that decodes it."""

import asyncio
import contextlib

from support.cluster import LocalCluster
from support.decoding import verify_reply

# A ctx and a gen worker; only a gen worker; one worker with both roles.
DEPLOYMENTS = ("disaggregated", "aggregated", "colocated")
# Shorter than pytest's timeout, so that a request that hangs fails only its own test.
REQUEST_TIMEOUT_S = 60


@contextlib.asynccontextmanager
async def start_cluster(deployment, model_directory, **settings):
    worker_counts = {
        "ctx": int(deployment == "disaggregated"),
        "gen": int(deployment != "colocated"),
    }
    async with LocalCluster(model_directory, **worker_counts, **settings) as cluster:
        if deployment == "colocated":
            cluster.gen = [await cluster.add_worker("ctx", "gen")]
        yield cluster


async def send_request(cluster, prompt, sampling):
    return await cluster.client.generate(prompt, sampling, timeout_s=REQUEST_TIMEOUT_S)


async def send_and_verify(cluster, *requests):
    """Send (prompt, sampling) pairs concurrently, verify the replies, and check for leaks."""
    replies = await asyncio.gather(*(send_request(cluster, *request) for request in requests))
    for request, reply in zip(requests, replies, strict=True):
        verify_reply(cluster.model_directory, *request, reply)
    await cluster.wait_until_idle()
    return replies


def compute_buffer_size_gb(num_blocks, block_bytes=8192):
    """Return the setting for `num_blocks` usable blocks. The default suits the tiny Llama."""
    # One block is the null block, and half a block absorbs rounding.
    return (num_blocks + 1.5) * block_bytes / 2**30

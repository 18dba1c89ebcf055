"""A request that can never fit is rejected; any other finishes, however small the KV caches are."""

import asyncio

import pytest

from kvbaton import SamplingConfig
from kvbaton.core.errors import InvalidRequestError
from support.checkpoints import get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.decoding import get_token_ids, make_random_prompt
from support.deployments import (
    DEPLOYMENTS,
    compute_buffer_size_gb,
    send_and_verify,
    send_request,
    start_cluster,
)
from support.polling import wait_until

# With this timeout, a deadlock fails the test instead of being resolved by a transfer's expiry.
LONG_TRANSFER_TIMEOUT = {"transfer_timeout_s": 600}
FOUR_BLOCK_SETTINGS = {"buffer_size_gb": compute_buffer_size_gb(4), **LONG_TRANSFER_TIMEOUT}
MIXED_SAMPLING_CONFIGS = [
    make_greedy_config(40, logprobs=1),
    make_greedy_config(30, prompt_logprobs=1, repetition_penalty=1.5, no_repeat_ngram_size=2),
    SamplingConfig(max_tokens=36, seed=3, num_return_sequences=3, top_p=0.9, top_p_decay=0.95),
    SamplingConfig(max_tokens=40, seed=4, ignore_eos=True, logprobs=0),
    SamplingConfig(max_tokens=40, seed=5, regex="[0-9]{35}", num_return_sequences=2),
    make_greedy_config(14, beam_width=3, num_return_sequences=2, logprobs=0, prompt_logprobs=0),
]


@pytest.mark.parametrize("small_role", ["ctx", "gen"])
async def test_prompt_exceeding_either_roles_kv_cache_is_rejected(checkpoint, small_role):
    async with LocalCluster(checkpoint, **{small_role: 0}) as cluster:
        await cluster.add_worker(small_role, buffer_size_gb=compute_buffer_size_gb(4))
        with pytest.raises(InvalidRequestError, match=r"max_model_len\) is 64"):
            await send_request(cluster, make_random_prompt(100), make_greedy_config(1))
        await send_and_verify(
            cluster,
            (make_random_prompt(63), make_greedy_config(1)),
            (make_random_prompt(9), make_greedy_config(55)),
        )


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
async def test_two_prompts_that_fill_kv_cache_do_not_deadlock(checkpoint, deployment):
    """Each request needs one more block after its prompt."""
    requests = [(make_random_prompt(32, seed), make_greedy_config(9)) for seed in (0, 1)]
    async with start_cluster(deployment, checkpoint, **FOUR_BLOCK_SETTINGS) as cluster:
        await send_and_verify(cluster, *requests)


async def test_requests_reaching_roles_in_opposite_order_do_not_deadlock(checkpoint):
    """Each KV cache fits one request, and the ctx worker's commands are delivered in reverse."""
    requests = [(make_random_prompt(60, seed), make_greedy_config(4)) for seed in (0, 1)]
    async with LocalCluster(checkpoint, gen=2, **FOUR_BLOCK_SETTINGS) as cluster:
        (ctx_worker,) = cluster.router.dispatcher.registry.get_routable_workers("ctx")
        held_commands, send_command = [], ctx_worker.send_command
        ctx_worker.send_command = held_commands.append
        requests_task = asyncio.create_task(send_and_verify(cluster, *requests))
        await wait_until(lambda: len(held_commands) == 2)
        ctx_worker.send_command = send_command
        for command in reversed(held_commands):
            send_command(command)
        await requests_task
        assert [worker.runtime.engine.num_prefilled_tokens for worker in cluster.gen] == [0, 0]


async def test_requests_run_sequentially_when_kv_caches_fit_only_one(checkpoint):
    requests = [(make_random_prompt(60, seed), make_greedy_config(4)) for seed in range(6)]
    async with LocalCluster(checkpoint, **FOUR_BLOCK_SETTINGS) as cluster:
        await send_and_verify(cluster, *requests)
        assert cluster.gen[0].runtime.transceiver.num_failures == 0


@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
async def test_preemption_preserves_tokens_for_all_sampling_modes(preset):
    checkpoint = get_tiny_checkpoint(preset)
    requests = [
        (make_random_prompt(5 + seed, seed), sampling)
        for seed, sampling in enumerate(MIXED_SAMPLING_CONFIGS)
    ]
    async with LocalCluster(checkpoint, ctx=0) as cluster:
        expected = [get_token_ids(reply) for reply in await send_and_verify(cluster, *requests)]
    settings = {
        "block_size_tokens": 4,
        "buffer_size_gb": compute_buffer_size_gb(14, block_bytes=2048),
        **LONG_TRANSFER_TIMEOUT,
    }
    for deployment in ("disaggregated", "colocated"):
        async with start_cluster(deployment, checkpoint, **settings) as cluster:
            replies = await send_and_verify(cluster, *requests)
            assert [get_token_ids(reply) for reply in replies] == expected
            assert cluster.gen[0].runtime.engine.scheduler.num_preemptions > 0

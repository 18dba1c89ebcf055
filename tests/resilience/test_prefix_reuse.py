"""Only uncached KV is computed and transferred."""

import asyncio
import random

from support import oracle
from support.cluster import LocalCluster, make_greedy_config
from support.fault_injection import (
    BackgroundStream,
    assert_output_matches_oracle,
    block_step,
    count_prefilled_tokens,
    count_used_blocks,
    make_prompt,
    match_prefill,
)
from support.polling import wait_until

# For the default tiny checkpoint in float32.
KV_BYTES_PER_TOKEN = 512
PREFIX = make_prompt(160)
PROMPTS = [PREFIX + make_prompt(11, seed) for seed in range(6)]


def count_sent_tokens(cluster):
    bytes_sent = sum(worker.runtime.transceiver.bytes_sent for worker in cluster.workers)
    return bytes_sent / KV_BYTES_PER_TOKEN


async def test_only_blocks_missing_on_the_gen_worker_are_sent(model):
    async with LocalCluster(model) as cluster:
        await cluster.generate_tokens(PROMPTS[0], 1)
        assert count_sent_tokens(cluster) == 170
        reply = await cluster.client.generate(PROMPTS[1], make_greedy_config(4))
        assert list(reply.outputs[0].token_ids) == oracle.generate_greedy(model, PROMPTS[1], 4)
        assert reply.usage.cached_tokens == 160
        assert count_sent_tokens(cluster) == count_prefilled_tokens(cluster.workers) == 170 + 10


async def test_prefix_cached_only_on_the_ctx_worker_is_sent_but_not_recomputed(model):
    async with LocalCluster(model) as cluster:
        await cluster.generate_tokens(PROMPTS[0], 1)
        await cluster.gen[0].kill()
        await cluster.add_worker("gen")
        await assert_output_matches_oracle(cluster, PROMPTS[1], 4)
        assert count_sent_tokens(cluster) == 2 * 170
        assert count_prefilled_tokens(cluster.workers) == 170 + 10


async def test_concurrent_requests_compute_and_send_a_common_prefix_once(model):
    async with LocalCluster(model, ctx=2, gen=2) as cluster:
        outputs = await asyncio.gather(*(cluster.generate_tokens(prompt, 4) for prompt in PROMPTS))
        assert outputs == [oracle.generate_greedy(model, prompt, 4) for prompt in PROMPTS]
        assert count_sent_tokens(cluster) == count_prefilled_tokens(cluster.workers) == 160 + 6 * 10
        await cluster.wait_until_idle()


async def test_waiting_request_fills_a_pending_prefix_after_a_cancellation(model):
    async with LocalCluster(model, max_step_tokens=128) as cluster:
        with block_step(cluster.ctx, match_prefill(0)) as gate:
            first = BackgroundStream(cluster.client, PROMPTS[0], make_greedy_config(4))
            await gate.wait_until_blocked()
            outputs = asyncio.gather(
                *(cluster.generate_tokens(prompt, 4) for prompt in PROMPTS[1:])
            )
            await wait_until(lambda: len(cluster.gen[0].runtime.engine.scheduler.waiting) == 5)
            await first.cancel()
            await wait_until(lambda: len(cluster.gen[0].runtime.engine.scheduler.waiting) == 4)
        assert await outputs == [oracle.generate_greedy(model, prompt, 4) for prompt in PROMPTS[1:]]
        assert count_sent_tokens(cluster) == 160 + 5 * 10
        await cluster.wait_until_idle()


async def test_second_chat_turn_sends_only_new_blocks(model):
    async with LocalCluster(model, ctx=2, gen=3) as cluster:
        history = PREFIX + await cluster.generate_tokens(PREFIX, 36)
        num_sent_before, prompt = count_sent_tokens(cluster), history + make_prompt(40)
        await assert_output_matches_oracle(cluster, prompt, 4)
        num_cached_tokens = len(history) // 16 * 16
        assert count_sent_tokens(cluster) - num_sent_before == len(prompt) - 1 - num_cached_tokens


async def measure_chat_hit_rate(model, gen):
    """Return the prefix cache hit rate of `gen` generation workers, and how many were used."""

    async def run_chat(cluster, seed):
        rng, history, num_prompt_tokens = random.Random(seed), PREFIX[:32], 0
        for turn in range(3):
            await asyncio.sleep(rng.uniform(0, 0.05))
            history += make_prompt(48, (seed, turn))
            num_prompt_tokens += len(history)
            history += await cluster.generate_tokens(history, 8)
        return num_prompt_tokens

    async with LocalCluster(model, gen=gen) as cluster:
        token_counts = await asyncio.gather(*(run_chat(cluster, seed) for seed in range(20)))
        runtimes = [worker.runtime for worker in cluster.gen]
        num_used_workers = sum(runtime.engine.num_generated_tokens > 0 for runtime in runtimes)
        num_cached_tokens = sum(runtime.num_cached_tokens for runtime in runtimes)
        return num_cached_tokens / sum(token_counts), num_used_workers


async def test_cache_hit_rate_of_four_workers_is_close_to_that_of_one(model):
    single_worker_rate, _ = await measure_chat_hit_rate(model, gen=1)
    four_worker_rate, num_used_workers = await measure_chat_hit_rate(model, gen=4)
    assert single_worker_rate > 0.5
    assert four_worker_rate > 0.9 * single_worker_rate
    assert num_used_workers > 1


async def test_prompt_is_prefilled_locally_up_to_local_prefill_max_tokens(model):
    async with LocalCluster(model, local_prefill_max_tokens=50) as cluster:
        short_prompt, long_prompt = make_prompt(51), make_prompt(52)
        await assert_output_matches_oracle(cluster, short_prompt, 4)
        assert (count_sent_tokens(cluster), count_prefilled_tokens(cluster.gen)) == (0, 50)
        await assert_output_matches_oracle(cluster, long_prompt, 4)
        assert (count_sent_tokens(cluster), count_prefilled_tokens(cluster.gen)) == (51, 50)


async def test_short_prompt_bypasses_requests_queued_for_a_ctx_worker(model):
    async with LocalCluster(model, local_prefill_max_tokens=50) as cluster:
        with block_step(cluster.ctx, match_prefill(0)):
            waiting = asyncio.gather(
                *(cluster.generate_tokens(make_prompt(200, n), 1) for n in range(3))
            )
            await wait_until(lambda: cluster.router.get_status().queued_requests == 2)
            short_prompt = make_prompt(51)
            await assert_output_matches_oracle(cluster, short_prompt, 4)
            assert count_used_blocks(cluster.gen[0]) <= 13 + 4, "queued requests hold blocks"
        await waiting

"""Every architecture through a KV transfer, and transfers of sliding-window layers."""

import pytest

from support import oracle
from support.checkpoints import CHECKPOINT_PRESETS, WINDOW_TOKENS, get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.decoding import get_token_ids, make_random_prompt
from support.deployments import (
    compute_buffer_size_gb,
    send_and_verify,
    send_request,
    start_cluster,
)

PROMPT_LENGTHS = (1, 7, WINDOW_TOKENS, WINDOW_TOKENS + 1, 33, 200)
# In the tiny models: layers x (K, V) x KV heads x head dim x float32 bytes.
KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4


def count_transfer_failures(cluster):
    return sum(worker.runtime.transceiver.num_failures for worker in cluster.workers)


@pytest.mark.parametrize("preset", CHECKPOINT_PRESETS)
async def test_disaggregated_tokens_and_logprobs_match_transformers(preset):
    sampling = make_greedy_config(WINDOW_TOKENS + 2, logprobs=1)
    requests = [(make_random_prompt(length), sampling) for length in PROMPT_LENGTHS]
    async with LocalCluster(get_tiny_checkpoint(preset)) as cluster:
        await send_and_verify(cluster, *requests)
        ctx, gen = cluster.ctx[0].runtime, cluster.gen[0].runtime
        assert ctx.engine.num_prefilled_tokens == sum(PROMPT_LENGTHS) - len(PROMPT_LENGTHS)
        assert ctx.transceiver.bytes_sent == gen.transceiver.bytes_received > 0
        assert gen.engine.num_prefilled_tokens == 0
        assert count_transfer_failures(cluster) == 0


@pytest.mark.parametrize("deployment", ["disaggregated", "colocated"])
@pytest.mark.parametrize("preset", ["mistral", "gpt_oss"])
async def test_sliding_window_models_support_forks_and_prefix_caching(preset, deployment):
    checkpoint, prompt = get_tiny_checkpoint(preset), make_random_prompt(150)
    forking_configs = [
        make_greedy_config(20, beam_width=2),
        make_greedy_config(20, num_return_sequences=2, prompt_logprobs=0),
    ]
    async with start_cluster(deployment, checkpoint, block_size_tokens=8) as cluster:
        await send_and_verify(cluster, *((prompt[:65], sampling) for sampling in forking_configs))
        for length in (150, 150, 145, 97, 30):
            request = prompt[:length], make_greedy_config(3, logprobs=0)
            (reply,) = await send_and_verify(cluster, request)
            assert reply.usage.cached_tokens > 0
        assert count_transfer_failures(cluster) == 0


@pytest.mark.parametrize(("ctx_block_size", "gen_block_size"), [(4, 32), (32, 4), (16, 10)])
@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
async def test_kv_transfer_between_different_block_sizes(preset, ctx_block_size, gen_block_size):
    checkpoint = get_tiny_checkpoint(preset)
    async with LocalCluster(checkpoint, ctx=0, block_size_tokens=gen_block_size) as cluster:
        await cluster.add_worker("ctx", block_size_tokens=ctx_block_size)
        for length in (20, 86, 150, 150):
            request = make_random_prompt(length), make_greedy_config(3, logprobs=0)
            await send_and_verify(cluster, request)
        assert cluster.gen[0].runtime.engine.num_prefilled_tokens == 0
        assert count_transfer_failures(cluster) == 0


async def test_sliding_window_transfer_sends_and_allocates_only_last_window():
    checkpoint, prompt = get_tiny_checkpoint("mistral"), make_random_prompt(400)
    async with LocalCluster(checkpoint, buffer_size_gb=compute_buffer_size_gb(40)) as cluster:
        gen = cluster.gen[0].runtime
        block_pool, block_counts = gen.engines.block_pool, []
        block_pool.release_listeners.append(lambda: block_counts.append(block_pool.num_used_blocks))
        reply = await send_request(cluster, prompt, make_greedy_config(100))
        assert get_token_ids(reply) == [oracle.generate_greedy(checkpoint, prompt, 100)]
        num_received_tokens = gen.transceiver.bytes_received / KV_BYTES_PER_TOKEN
        assert WINDOW_TOKENS - 1 <= num_received_tokens < WINDOW_TOKENS + 16
        assert 0 < max(block_counts) <= 4

"""Each scheduling setting of a worker takes effect, and none changes the output."""

import threading

import pytest

from kvbaton import SamplingConfig
from kvbaton.core.errors import GenerationError, UnavailableError
from kvbaton.engine.model_runner.model_runner import ModelRunner
from support.checkpoints import get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.decoding import make_random_prompt, verify_reply
from support.deployments import (
    DEPLOYMENTS,
    compute_buffer_size_gb,
    send_and_verify,
    send_request,
    start_cluster,
)
from support.polling import wait_until


@pytest.fixture
def recorded_steps(monkeypatch):
    """The SchedulerOutput of every step that any worker runs."""
    steps, execute_model = [], ModelRunner.execute_model

    def record_and_execute(runner, scheduler_output):
        steps.append(scheduler_output)
        execute_model(runner, scheduler_output)

    monkeypatch.setattr(ModelRunner, "execute_model", record_and_execute)
    return steps


def count_prefilled_tokens(cluster):
    return sum(worker.runtime.engine.num_prefilled_tokens for worker in cluster.workers)


def count_step_tokens(step):
    return len(step.decode_sequence_slots) + sum(len(chunk.tokens) for chunk in step.chunks)


@pytest.mark.parametrize(
    ("settings", "expected_chunk_sizes"),
    [
        ({"token_gap_limit_ms": 0.001}, {16}),
        ({"token_gap_limit_ms": 1e6}, {320}),
        ({"token_gap_limit_ms": 0.001, "enable_chunked_prefill": False}, {320}),
    ],
    ids=["low ITL limit", "high ITL limit", "unchunked"],
)
async def test_prefill_chunk_size_during_decode_follows_settings(
    checkpoint, recorded_steps, settings, expected_chunk_sizes
):
    request = make_random_prompt(321), make_greedy_config(2)
    async with (
        LocalCluster(checkpoint, ctx=0, max_step_tokens=2048, **settings) as cluster,
        cluster.client.stream([1, 2], make_greedy_config(1500)) as stream,
    ):
        await anext(stream)
        await wait_until(lambda: len(recorded_steps) > 4)
        recorded_steps.clear()
        reply = await send_request(cluster, *request)
    chunk_sizes = {len(chunk.tokens) for step in recorded_steps for chunk in step.chunks}
    assert chunk_sizes == expected_chunk_sizes
    verify_reply(checkpoint, *request, reply)


async def test_steps_respect_max_step_tokens_and_max_running_sequences(checkpoint, recorded_steps):
    sampling = make_greedy_config(6, num_return_sequences=4)
    requests = [(make_random_prompt(length), sampling) for length in (50, 9, 70)]
    requests.append((make_random_prompt(20), make_greedy_config(4, beam_width=5)))
    settings = {"max_step_tokens": 20, "max_running_sequences": 3}
    async with LocalCluster(checkpoint, ctx=0, **settings) as cluster:
        await send_and_verify(cluster, *requests)
    assert max(len(step.decode_sequence_slots) for step in recorded_steps) == 3
    assert max(map(count_step_tokens, recorded_steps)) == 20


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
@pytest.mark.parametrize("enable_caching", [True, False])
async def test_prefix_cache_hit_requires_caching_and_same_salt(
    checkpoint, deployment, enable_caching
):
    prefix, cached_token_counts = make_random_prompt(70), []
    settings = {"enable_prefix_caching": enable_caching}
    async with start_cluster(deployment, checkpoint, **settings) as cluster:
        for cache_salt, suffix in (("a", [1]), ("a", [2]), ("b", [2]), ("", [2])):
            request = prefix + suffix, make_greedy_config(2, cache_salt=cache_salt)
            (reply,) = await send_and_verify(cluster, request)
            cached_token_counts.append(reply.usage.cached_tokens)
        num_prefilled_tokens = count_prefilled_tokens(cluster)
    assert cached_token_counts == [0, 64 if enable_caching else 0, 0, 0]
    assert num_prefilled_tokens == 4 * 70 - sum(cached_token_counts)


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
async def test_concurrent_requests_prefill_shared_prefix_once(checkpoint, deployment):
    prefix = make_random_prompt(160)
    requests = [([*prefix, token, token], make_greedy_config(2)) for token in range(5)]
    async with start_cluster(deployment, checkpoint) as cluster:
        await send_and_verify(cluster, *requests)
        assert count_prefilled_tokens(cluster) == 160 + 5


@pytest.mark.parametrize(("fraction", "expects_preemption"), [(None, True), (1.0, False)])
async def test_fully_guaranteed_buffer_prevents_preemption(
    checkpoint, fraction, expects_preemption
):
    requests = [(make_random_prompt(4, seed), make_greedy_config(60)) for seed in range(4)]
    settings = {"buffer_size_gb": compute_buffer_size_gb(8), "max_model_len": 64}
    async with LocalCluster(checkpoint, buffer_guaranteed_fraction=fraction, **settings) as cluster:
        await send_and_verify(cluster, *requests)
        assert bool(cluster.gen[0].runtime.engine.scheduler.num_preemptions) == expects_preemption


async def test_step_timeout_stops_worker_and_fails_request(checkpoint, monkeypatch):
    release_event = threading.Event()
    monkeypatch.setattr(ModelRunner, "execute_model", lambda *_: release_event.wait(60))
    async with LocalCluster(checkpoint, ctx=0, step_timeout_s=0.1, failover_timeout_s=0) as cluster:
        try:
            with pytest.raises(UnavailableError, match="no generation worker"):
                await send_request(cluster, [1, 2], make_greedy_config(2))
            with pytest.raises(GenerationError, match="step_timeout_s"):
                await cluster.gen[0].task
        finally:
            release_event.set()


@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
@pytest.mark.parametrize("level", [0, 1])
async def test_unified_memory_restores_evicted_blocks_without_prefill(preset, level):
    sampling = make_greedy_config(4, logprobs=0)
    settings = {"buffer_size_gb": compute_buffer_size_gb(8), "unified_memory_level": level}
    async with LocalCluster(get_tiny_checkpoint(preset), ctx=0, **settings) as cluster:
        for seed in (0, 1, 0):
            await send_and_verify(cluster, (make_random_prompt(120, seed), sampling))
        assert cluster.gen[0].runtime.engine.num_prefilled_tokens == 3 * 119 - level * 112


@pytest.mark.parametrize("deployment", ["disaggregated", "colocated"])
async def test_unified_memory_bounds_recomputation_after_preemption(checkpoint, deployment):
    sampling = make_greedy_config(50, logprobs=0)
    requests = [(make_random_prompt(5, seed), sampling) for seed in range(2)]
    settings = {
        "block_size_tokens": 4,
        "buffer_size_gb": compute_buffer_size_gb(14, block_bytes=2048),
        "unified_memory_level": 1,
    }
    async with start_cluster(deployment, checkpoint, **settings) as cluster:
        await send_and_verify(cluster, *requests)
        engine = cluster.gen[0].runtime.engine
    assert engine.scheduler.num_preemptions > 0
    assert engine.num_prefilled_tokens <= 2 * 4 + 2 * 4 * engine.scheduler.num_preemptions


@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
async def test_deterministic_mode_is_bitwise_identical_across_deployments_and_batches(preset):
    sampling = SamplingConfig(
        max_tokens=6, seed=1, num_return_sequences=2, top_p=0.9, logprobs=2, prompt_logprobs=1
    )
    checkpoint, prompt, results = get_tiny_checkpoint(preset), make_random_prompt(70), []
    for index, deployment in enumerate(DEPLOYMENTS):
        settings = {"deterministic": True, "dtype": "bfloat16", "max_step_tokens": 20 + index}
        async with start_cluster(deployment, checkpoint, **settings) as cluster:
            other_prompts = [make_random_prompt(9, seed) for seed in range(2 * index)]
            *_, reply = await cluster.client.generate_batch([*other_prompts, prompt], sampling)
        results.append((reply.outputs, reply.prompt_logprobs))
    assert results[0] == results[1] == results[2]


async def test_gen_worker_prefills_locally_up_to_local_prefill_max_tokens(checkpoint):
    async with LocalCluster(checkpoint, local_prefill_max_tokens=20) as cluster:
        for length in (21, 22):
            await send_and_verify(cluster, (make_random_prompt(length), make_greedy_config(2)))
        token_counts = [worker.runtime.engine.num_prefilled_tokens for worker in cluster.workers]
        assert token_counts == [21, 20]

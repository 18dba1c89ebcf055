"""NaN, invalid values and exceptions fail only the request that they belong to."""

import asyncio
import contextlib
import math

import aiohttp
import pytest

from kvbaton.core.errors import GenerationError, InvalidRequestError, UnavailableError
from kvbaton.engine.model_runner.model_runner import ModelRunner
from kvbaton.engine.sampling.logits_processor import LogitsProcessor
from support.checkpoints import VOCAB_SIZE, get_tiny_checkpoint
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

INVALID_FIELDS = [
    *(("prompt", [5, token]) for token in (-1, VOCAB_SIZE)),
    *(("stop_token_ids", [token]) for token in (-1, VOCAB_SIZE)),
    *(("logit_bias", {token: 1}) for token in (-1, VOCAB_SIZE)),
    ("prompt", []),
    ("logprobs", VOCAB_SIZE + 1),
    ("temperature", "Infinity"),
    ("seed", 2**64),
    ("typical_p", 0.5),
]


@contextlib.asynccontextmanager
async def verify_concurrent_request(cluster):
    """Start a request that is decoding when the block is entered, and verify it on exit."""
    request = make_random_prompt(21), make_greedy_config(120)
    engine = cluster.gen[0].runtime.engine
    initial_token_count = engine.num_generated_tokens
    request_task = asyncio.create_task(send_request(cluster, *request))
    await wait_until(lambda: engine.num_generated_tokens > initial_token_count)
    yield
    verify_reply(cluster.model_directory, *request, await request_task)
    assert not any(worker.task.done() for worker in cluster.workers)
    await cluster.wait_until_idle()


def get_kv_pages(worker):
    return worker.runtime.executor.kv_cache.paged_cache.pages


def raise_zero_division(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
async def test_nan_in_unused_kv_entries_does_not_affect_output(preset):
    checkpoint = get_tiny_checkpoint(preset)
    sampling = make_greedy_config(18, logprobs=0, num_return_sequences=2)
    requests = [(make_random_prompt(length), sampling) for length in (1, 15, 16, 17, 45)]
    async with LocalCluster(checkpoint, buffer_size_gb=compute_buffer_size_gb(64)) as cluster:
        for worker in cluster.workers:
            get_kv_pages(worker).fill_(math.nan)
        await send_and_verify(cluster, *requests)


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
async def test_nan_in_kv_fails_only_its_request_and_is_not_cached(checkpoint, deployment):
    prompt = make_random_prompt(50)
    async with start_cluster(deployment, checkpoint) as cluster:
        worker = cluster.gen[0]

        def find_decoding_sequence():
            for sequence in worker.runtime.engine.scheduler.running:
                if sequence.tokens[:50] == prompt and len(sequence.tokens) > 50:
                    return sequence
            return None

        async with verify_concurrent_request(cluster):
            request_task = asyncio.create_task(
                send_request(cluster, prompt, make_greedy_config(1500))
            )
            sequence = await wait_until(find_decoding_sequence)
            get_kv_pages(worker)[:, :, sequence.blocks] = math.nan
            with pytest.raises(GenerationError, match="not finite"):
                await request_task
        sampling = make_greedy_config(3)
        await send_and_verify(cluster, (prompt[:5], sampling), (prompt, sampling))


async def test_nan_in_ctx_prefix_cache_fails_one_request_and_is_evicted(checkpoint):
    prompt = make_random_prompt(150)
    async with LocalCluster(checkpoint, gen=0) as cluster:
        await cluster.add_worker("gen", enable_prefix_caching=False)
        await send_request(cluster, prompt[:40], make_greedy_config(1))
        get_kv_pages(cluster.ctx[0]).fill_(math.nan)
        with pytest.raises(GenerationError, match="not finite"):
            await send_request(cluster, prompt, make_greedy_config(3))
        await cluster.wait_until_idle()
        await send_and_verify(cluster, (prompt, make_greedy_config(3)))


async def test_invalid_fields_are_rejected_by_name_without_affecting_other_requests(checkpoint):
    async with (
        LocalCluster(checkpoint) as cluster,
        aiohttp.ClientSession(cluster.url) as session,
        verify_concurrent_request(cluster),
    ):
        for field, value in INVALID_FIELDS:
            body = {"prompt": "Hi", field: value}
            async with session.post("/v1/completions", json=body) as response:
                assert response.status == 400
                assert field in (await response.json())["error"]["message"]


async def test_options_that_ban_every_token_fail_only_their_request(checkpoint):
    unsatisfiable = make_greedy_config(5, ignore_eos=False, regex="aaa", bad_words=["a", "aa"])
    no_repeats = make_greedy_config(5, no_repeat_ngram_size=1)
    async with LocalCluster(checkpoint) as cluster, verify_concurrent_request(cluster):
        with pytest.raises(InvalidRequestError, match="bans every token"):
            await send_request(cluster, [1, 2, 3], unsatisfiable)
        with pytest.raises(GenerationError, match="sampling options ban"):
            await send_request(cluster, list(range(320)), no_repeats)


@pytest.mark.parametrize("method", ["__init__", "apply", "accept_token"])
async def test_exception_in_logits_processor_fails_only_its_request(
    checkpoint, monkeypatch, method
):
    monkeypatch.setattr(LogitsProcessor, method, raise_zero_division)
    async with LocalCluster(checkpoint) as cluster, verify_concurrent_request(cluster):
        for options in ({"num_return_sequences": 3}, {"beam_width": 3}):
            sampling = make_greedy_config(5, presence_penalty=1, **options)
            with pytest.raises(GenerationError, match="ZeroDivisionError"):
                await send_request(cluster, make_random_prompt(30), sampling)


@pytest.mark.parametrize(("role", "method"), [("ctx", "send"), ("gen", "post_receive")])
async def test_exception_in_kv_transfer_fails_only_its_request(checkpoint, role, method):
    async with LocalCluster(checkpoint) as cluster, verify_concurrent_request(cluster):
        (worker,) = getattr(cluster, role)
        setattr(worker.runtime.transceiver, method, raise_zero_division)
        with pytest.raises(GenerationError, match="ZeroDivisionError"):
            await send_request(cluster, make_random_prompt(30), make_greedy_config(5))


async def test_engine_crash_fails_requests_and_health_check(checkpoint, monkeypatch):
    async with LocalCluster(checkpoint, failover_timeout_s=0) as cluster:
        results = asyncio.gather(
            *(send_request(cluster, [token] * 2, make_greedy_config(2000)) for token in range(3)),
            return_exceptions=True,
        )
        await wait_until(lambda: len(cluster.gen[0].runtime.engine.scheduler.running) == 3)
        monkeypatch.setattr(ModelRunner, "sample_tokens", raise_zero_division)
        assert {type(error) for error in await results} == {UnavailableError}
        async with (
            aiohttp.ClientSession(cluster.url) as session,
            session.get("/health") as response,
        ):
            assert response.status == 503

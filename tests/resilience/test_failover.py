"""A stream continues without lost or repeated tokens when its worker crashes or drains."""

import asyncio
import json

import aiohttp
import pytest

from kvbaton.core.errors import GenerationError, UnavailableError
from support import kv_faults, oracle
from support.cluster import LocalCluster, make_greedy_config
from support.fault_injection import (
    BackgroundStream,
    assert_output_matches_oracle,
    assert_same_reply,
    block_step,
    count_used_blocks,
    generate_baseline,
    make_prompt,
    match_decode,
    match_prefill,
)
from support.polling import wait_until

PROMPT = make_prompt(150)
# The first decode step processes the last prompt token.
FIRST_DECODE = len(PROMPT) - 1
SEEDED = {"temperature": 1.0, "seed": 7}
OPTIONS = {
    "seed": SEEDED | {"top_p": 0.9, "top_p_decay": 0.9, "top_p_min": 0.3},
    "n": SEEDED | {"num_return_sequences": 3},
    "n with early stops": SEEDED | {"num_return_sequences": 4, "stop_token_ids": range(0, 320, 9)},
    "beam search": {"beam_width": 3, "num_return_sequences": 2, "logprobs": 0},
    "grammar": SEEDED | {"regex": "[a-f]{6}-[0-9]{6}-[x-z]{4}", "ignore_eos": False},
    "penalties": {"frequency_penalty": 2.0, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "logprobs": SEEDED | {"logprobs": 3},
    "prompt logprobs": {"prompt_logprobs": 2, "logprobs": 1},
}


async def kill_in_prefill(cluster, role):
    with block_step(cluster.ctx, match_prefill(100)) as gate:
        ctx = await gate.wait_until_blocked()
        await wait_until(lambda: ctx.runtime.transceiver.bytes_sent)
        await (ctx if role == "ctx" else get_busy_worker(cluster.gen)).kill()


async def kill_in_transfer(cluster, role):
    with kv_faults.stall_frame(frame_index=1) as stalled:
        await stalled.wait()
        await get_busy_worker(getattr(cluster, role)).kill()


async def kill_in_decode(cluster, position):
    with block_step(cluster.gen, match_decode(position)) as gate:
        await (await gate.wait_until_blocked()).kill()


async def drain_in_decode(cluster, position):
    with block_step(cluster.gen, match_decode(position)) as gate:
        worker = await gate.wait_until_blocked()
        worker.shutdown_event.set()
        await wait_until(lambda: is_draining_or_disconnected(cluster, worker))
    await worker.task


def is_draining_or_disconnected(cluster, worker):
    handle = cluster.get_worker_handle(worker)
    return handle is None or handle.draining


def get_busy_worker(workers):
    (worker,) = [worker for worker in workers if count_used_blocks(worker)]
    return worker


FAULTS = {
    "ctx crashes in prefill": lambda cluster: kill_in_prefill(cluster, "ctx"),
    "gen crashes in prefill": lambda cluster: kill_in_prefill(cluster, "gen"),
    "ctx crashes in transfer": lambda cluster: kill_in_transfer(cluster, "ctx"),
    "gen crashes in transfer": lambda cluster: kill_in_transfer(cluster, "gen"),
    "gen crashes before its first token": lambda cluster: kill_in_decode(cluster, FIRST_DECODE),
    "gen crashes in decode": lambda cluster: kill_in_decode(cluster, FIRST_DECODE + 8),
    "gen drains before its first token": lambda cluster: drain_in_decode(cluster, FIRST_DECODE),
    "gen drains in decode": lambda cluster: drain_in_decode(cluster, FIRST_DECODE + 8),
}


async def generate_with_fault(model, fault, sampling, *, streaming=True):
    async with LocalCluster(model, ctx=2, gen=2) as cluster:
        fault_task = asyncio.create_task(FAULTS[fault](cluster))
        if streaming:
            reply = await BackgroundStream(cluster.client, PROMPT, sampling)
        else:
            reply = await cluster.client.generate(PROMPT, sampling, timeout_s=60)
        await asyncio.wait_for(fault_task, 60)
        await cluster.wait_until_idle()
        return reply


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
async def test_no_token_is_lost_or_repeated(model, fault, streaming):
    reply = await generate_with_fault(model, fault, make_greedy_config(20), streaming=streaming)
    (output,) = reply.outputs
    assert list(output.token_ids) == oracle.generate_greedy(model, PROMPT, 20)
    assert output.finish_reason == "length"


@pytest.mark.parametrize("option", OPTIONS)
async def test_fault_does_not_change_the_reply_for_any_option(model, option):
    sampling = make_greedy_config(20, **OPTIONS[option])
    expected = await generate_baseline(model, PROMPT, sampling)
    faults = ["gen crashes in decode", "gen drains in decode"]
    if option in ("n", "prompt logprobs"):
        faults = FAULTS
    for fault in faults:
        print(fault)
        assert_same_reply(await generate_with_fault(model, fault, sampling), expected)


@pytest.mark.parametrize("fault", ["gen crashes in decode", "gen drains in decode"])
async def test_stop_string_spanning_a_fault_is_matched(model, fault):
    letters_only = {"logit_bias": dict.fromkeys(range(97, 123), 100.0), **SEEDED}
    text = (await generate_baseline(model, PROMPT, make_greedy_config(20, **letters_only))).text
    sampling = make_greedy_config(20, stop=[text[5:14]], **letters_only)
    (output,) = (await generate_with_fault(model, fault, sampling)).outputs
    assert (output.text, output.finish_reason) == (text[:5], "stop")


async def test_stream_survives_successive_crashes(model):
    async with LocalCluster(model, gen=4) as cluster:
        fault_tasks = [
            asyncio.create_task(kill_in_decode(cluster, FIRST_DECODE + n)) for n in (15, 10, 5)
        ]
        await assert_output_matches_oracle(cluster, PROMPT, 20)
        await asyncio.gather(*fault_tasks)
        assert cluster.router.dispatcher.num_failovers == 3
        await cluster.wait_until_idle()


@pytest.mark.parametrize(
    ("role", "predicate"),
    [("ctx", match_prefill(100)), ("gen", match_decode(FIRST_DECODE + 8))],
)
async def test_step_timeout_stops_the_worker_and_fails_over_its_stream(model, role, predicate):
    async with LocalCluster(model, ctx=0, gen=int(role == "ctx")) as cluster:
        hung_worker = await cluster.add_worker(role, step_timeout_s=2)
        with block_step([hung_worker], predicate) as gate:
            stream = BackgroundStream(cluster.client, PROMPT, make_greedy_config(20))
            await gate.wait_until_blocked()
            await cluster.add_worker(role)
            await stream
        assert stream.token_ids == oracle.generate_greedy(model, PROMPT, 20)
        with pytest.raises(GenerationError, match="step_timeout_s"):
            await hung_worker.task


async def test_gen_worker_prefills_after_the_last_ctx_worker_crashes(model):
    async with LocalCluster(model) as cluster:
        prompts = [make_prompt(150, seed) for seed in range(4)]
        fault_task = asyncio.create_task(kill_in_prefill(cluster, "ctx"))
        outputs = await asyncio.gather(*(cluster.generate_tokens(prompt, 4) for prompt in prompts))
        await fault_task
        assert outputs == [oracle.generate_greedy(model, prompt, 4) for prompt in prompts]
        await cluster.wait_until_idle()


async def test_stream_resumes_on_a_worker_that_joins_within_the_failover_timeout(model):
    async with LocalCluster(model, failover_timeout_s=60) as cluster:
        stream = BackgroundStream(cluster.client, PROMPT, make_greedy_config(20))
        await kill_in_decode(cluster, FIRST_DECODE + 8)
        await wait_until(lambda: not cluster.router.is_healthy)
        await cluster.add_worker("gen")
        await stream
        assert stream.token_ids == oracle.generate_greedy(model, PROMPT, 20)


async def test_failover_timeout_fails_requests_on_every_protocol(model):
    async with (
        LocalCluster(model, failover_timeout_s=0) as cluster,
        aiohttp.ClientSession(cluster.url) as http,
    ):

        async def post_completion(stream):
            body = {"prompt": PROMPT, "max_tokens": 500, "ignore_eos": True, "stream": stream}
            async with http.post("/v1/completions", json=body | {"model": str(model)}) as response:
                return response.status, await response.text()

        def are_all_decoding(step):
            positions = step.decode_positions
            return len(positions) == 4 and min(positions) > FIRST_DECODE + 3

        with block_step(cluster.gen, are_all_decoding) as gate:
            results = asyncio.gather(
                BackgroundStream(cluster.client, PROMPT, make_greedy_config(500)).task,
                cluster.client.generate(PROMPT, make_greedy_config(500)),
                post_completion(stream=False),
                post_completion(stream=True),
                return_exceptions=True,
            )
            await (await gate.wait_until_blocked()).kill()
        streamed, unary, (status, _), (_, events) = await results
        assert isinstance(streamed, UnavailableError)
        assert isinstance(unary, UnavailableError)
        assert status == 503
        *chunks, last = [json.loads(e.removeprefix("data: ")) for e in events.split("\n\n")[:-1]]
        assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
        assert last["error"]["code"] == "service_unavailable"


def inject_crash_on_token(workers, token_id):
    """Make each of `workers` raise a fatal device error when it prefills `token_id`."""

    def install_fault(runner):
        execute_model = runner.execute_model

        def execute_or_crash(step):
            if any(token_id in chunk.tokens for chunk in step.chunks):
                raise RuntimeError("injected device error")
            execute_model(step)

        runner.execute_model = execute_or_crash

    for worker in workers:
        install_fault(worker.runtime.engine.runner)


@pytest.mark.parametrize("ctx", [0, 2])
async def test_request_that_crashes_workers_fails_and_other_requests_finish(model, ctx):
    async with LocalCluster(model, ctx=ctx, gen=4) as cluster:
        inject_crash_on_token(cluster.workers, token_id=1)
        prompts = [make_prompt(40, seed) for seed in range(6)]
        crashing_stream = BackgroundStream(cluster.client, [1] * 40, make_greedy_config(20))
        outputs = asyncio.gather(*(cluster.generate_tokens(prompt, 20) for prompt in prompts))
        with pytest.raises(GenerationError, match="keeps crashing"):
            await crashing_stream
        assert await outputs == [oracle.generate_greedy(model, prompt, 20) for prompt in prompts]
        assert len(cluster.router.get_status().workers) == ctx + 4 - 3
        await cluster.wait_until_idle()


async def test_wrongly_suspected_request_finishes_in_isolation(model):
    async with LocalCluster(model, gen=3) as cluster:
        with block_step(cluster.gen, match_decode(FIRST_DECODE)) as first_gate:
            stream = BackgroundStream(cluster.client, PROMPT, make_greedy_config(20))
            first_worker = await first_gate.wait_until_blocked()
            other_workers = [worker for worker in cluster.gen if worker is not first_worker]
            with block_step(other_workers, match_decode(FIRST_DECODE)) as second_gate:
                await first_worker.kill()
                await (await second_gate.wait_until_blocked()).kill()
        await stream
        assert stream.token_ids == oracle.generate_greedy(model, PROMPT, 20)
        assert await cluster.generate_tokens(PROMPT, 20) == stream.token_ids
        await cluster.wait_until_idle()


async def test_crash_of_a_colocated_process_is_counted_once(model):
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        colocated = await cluster.add_worker("ctx", "gen")
        cluster.gen = [await cluster.add_worker("gen"), await cluster.add_worker("gen")]
        second_crash = asyncio.create_task(kill_in_decode(cluster, FIRST_DECODE))
        with block_step([colocated], match_prefill(0)) as gate:
            stream = BackgroundStream(cluster.client, PROMPT, make_greedy_config(20))
            await gate.wait_until_blocked()
            # The process's gen connection closes before its ctx connection.
            cluster.router.dispatcher.remove_worker(cluster.get_worker_handle(colocated))
            await colocated.kill()
        await asyncio.gather(stream.task, second_crash)
        assert stream.token_ids == oracle.generate_greedy(model, PROMPT, 20)

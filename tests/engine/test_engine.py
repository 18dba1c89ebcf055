"""The step loop with real sequence groups, on a fake runner that verifies every KV read."""

import asyncio
import contextlib
import itertools
import random
import threading
from collections import defaultdict

import pytest

from kvbaton import SamplingConfig
from kvbaton.core.errors import GenerationError
from kvbaton.core.request import TokenizedRequest
from kvbaton.engine.engine import Engine
from kvbaton.engine.prefill_budget import PrefillBudget
from kvbaton.engine.sequence_groups.beam_search import BeamSearchGroup
from kvbaton.engine.sequence_groups.parallel_sampling import ParallelSamplingGroup
from kvbaton.engine.sequence_handle import SequenceHandle
from kvbaton.scheduler.block_pool import BlockPool
from kvbaton.scheduler.config import SchedulerConfig
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.scheduler.sequence import Sequence
from support.fake_runner import (
    VOCAB_SIZE,
    FakeKVCache,
    FakeRunner,
    compute_expected_output,
    make_layout,
)

ROOT_HASH = b"root"
MAX_LENGTH = 24
NUM_SEEDS = 12


class RecordingSink:
    def __init__(self):
        self.tokens = defaultdict(list)
        self.finish_reasons = {}

    def add_token(self, choice, token, _logprob):
        assert choice not in self.finish_reasons
        self.tokens[choice].append(token)

    def finish_choice(self, choice, reason):
        self.finish_reasons[choice] = reason


@contextlib.asynccontextmanager
async def run_engines(
    num_engines, num_blocks, config, windows=(), runner_class=FakeRunner, step_timeout_s=60
):
    """Run engines on one block pool, propagate their errors, and check that no block leaks."""
    layout = make_layout(*windows)
    kv_cache, pool = FakeKVCache(layout), BlockPool(1 + num_blocks, layout.groups)
    engines = [
        Engine(
            Scheduler(pool, layout, config),
            runner_class(kv_cache),
            PrefillBudget(None),
            step_timeout_s,
        )
        for _ in range(num_engines)
    ]
    async with asyncio.timeout(20), asyncio.TaskGroup() as task_group:
        tasks = [task_group.create_task(engine.run()) for engine in engines]
        yield engines
        for engine in engines:
            await engine.wait_until(lambda engine=engine: not engine.scheduler.get_held_blocks())
        for task in tasks:
            task.cancel()
    pool.check_invariants([])


async def generate(engine, request, prefill_engine=None):
    """Serve `request` as a generation worker does. Return tokens and finish reasons by choice."""
    sink, sampling = RecordingSink(), request.sampling
    if sampling.searches_beams:
        group = BeamSearchGroup(engine, request, sink, ROOT_HASH, None, lambda _: False)
    else:
        outputs = {choice: [] for choice in range(sampling.num_return_sequences)}
        group = ParallelSamplingGroup(engine, request, sink, ROOT_HASH, outputs, {})
    prefill = parent = group.parent_handles[0]
    if prefill_engine:
        prompt = request.prompt[:]
        prefill = SequenceHandle(Sequence(prompt, len(prompt), ROOT_HASH, is_pinned=True))
    prefill.sequence.num_prompt_logprobs = sampling.prompt_logprobs
    (prefill_engine or engine).add_sequence(prefill)
    if prefill_engine:
        await prefill.wait_until(lambda: prefill.is_prefilled)
        engine.add_sequence(parent, parent=prefill.sequence)
        prefill_engine.remove_sequence(prefill)
    await group.wait_until_finished()
    assert parent.is_prefilled, "a worker would wait forever to report the prefill"
    if sampling.prompt_logprobs is not None:
        assert [-entry.logprob for entry in prefill.prompt_logprobs] == request.prompt[1:]
    return dict(sink.tokens), sink.finish_reasons


def make_random_request(rng):
    prompt = [1] * rng.choice([0, 4, 9]) + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 9))
    beam_width = rng.choice([1, 1, 3])
    sampling = SamplingConfig(
        max_tokens=rng.choice([1, 3, MAX_LENGTH - len(prompt)]),
        beam_width=beam_width,
        num_return_sequences=rng.choice([1, 2]),
        prompt_logprobs=rng.choice([None, 0]),
        seed=0,
    )
    return TokenizedRequest(prompt, sampling)


@pytest.mark.parametrize("num_engines", [1, 2])
@pytest.mark.parametrize("windows", [(None,), (5, None)], ids=str)
async def test_memory_pressure_does_not_change_outputs(windows, num_engines):
    num_preemptions = 0
    for seed in range(NUM_SEEDS):
        rng = random.Random(seed)
        requests = [make_random_request(rng) for _ in range(6)]
        async with run_engines(1, 1000, SchedulerConfig(1000, 100), windows) as (baseline,):
            expected = await asyncio.gather(*(generate(baseline, request) for request in requests))
        for request, (tokens, _) in zip(requests, expected, strict=True):
            if not request.sampling.searches_beams:
                max_tokens = request.sampling.max_tokens
                assert tokens[0] == compute_expected_output(request.prompt, max_tokens)
        config = SchedulerConfig(
            rng.choice([8, 30]), rng.choice([2, 8]), spill_blocks=rng.choice([0, 9])
        )
        num_blocks = len(windows) * rng.choice([6, 8, 12])
        async with run_engines(num_engines, num_blocks, config, windows) as (engine, *others):
            actual = await asyncio.gather(
                *(generate(engine, request, *others) for request in requests)
            )
            assert actual == expected, seed
        num_preemptions += engine.scheduler.num_preemptions
    assert num_preemptions > NUM_SEEDS // 2


@pytest.mark.parametrize("max_tokens", [1, 3])
async def test_sequence_preempted_in_its_first_step_gets_prompt_logprobs_once(max_tokens):
    """The older request preempts the younger, at a different step in each iteration."""
    num_preemptions = 0
    for lead_tokens, prompt_length in itertools.product([0, 1, 4], range(8, 13)):
        older = TokenizedRequest(
            [0, 1], SamplingConfig(max_tokens=14, num_return_sequences=3, seed=0)
        )
        younger = TokenizedRequest(
            [2] * prompt_length, SamplingConfig(max_tokens=max_tokens, prompt_logprobs=0, seed=0)
        )
        async with run_engines(1, 9, SchedulerConfig(5, 4)) as (engine,):
            older_task = asyncio.create_task(generate(engine, older))
            await engine.wait_until(lambda count=lead_tokens: engine.num_generated_tokens >= count)
            tokens, _ = await generate(engine, younger)
            await older_task
        assert tokens == {0: compute_expected_output(younger.prompt, max_tokens)}
        num_preemptions += engine.scheduler.num_preemptions
    assert num_preemptions


async def test_step_timeout_stops_the_loop():
    unblock = threading.Event()

    class HangingRunner(FakeRunner):
        def execute_model(self, step):
            unblock.wait(60)

    request = TokenizedRequest([1], SamplingConfig(max_tokens=1, seed=0))
    with pytest.RaisesGroup(pytest.RaisesExc(GenerationError, match="step_timeout_s")):
        try:
            async with run_engines(
                1, 8, SchedulerConfig(8, 2), runner_class=HangingRunner, step_timeout_s=0.05
            ) as (engine,):
                await generate(engine, request)
        finally:
            unblock.set()

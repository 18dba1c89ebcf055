import asyncio
import random
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import torch

from kvbaton.core.errors import SettingsError
from kvbaton.core.request import TokenizedRequest
from kvbaton.core.settings.roles import WorkerSettings
from kvbaton.engine.multiplexing.multiplexer import PrefillDecodeMultiplexer
from kvbaton.engine.multiplexing.partition_policy import UNPARTITIONED, SmPartitionPolicy
from kvbaton.engine.multiplexing.sm_partitions import (
    configure_sm_partitions,
    create_partition_pairs,
)
from kvbaton.engine.prefill_budget import PrefillBudget
from kvbaton.engine.sampling.metadata import SamplingMetadata
from kvbaton.engine.sequence_groups.parallel_sampling import ParallelSamplingGroup
from kvbaton.engine.sequence_handle import SequenceHandle
from kvbaton.scheduler.block_pool import BlockPool
from kvbaton.scheduler.config import SchedulerConfig
from kvbaton.scheduler.output import LAST_SAMPLED, SchedulerOutput
from kvbaton.scheduler.sequence import Sequence
from support.checkpoints import get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.fake_runner import (
    VOCAB_SIZE,
    FakeKVCache,
    FakeRunner,
    compute_expected_output,
    make_layout,
)
from support.oracle import generate_greedy
from support.runner_driver import DEVICES, GREEDY, RunnerDriver, load_executor, make_random_prompt


class PartitionRecordingRunner(FakeRunner):
    """Records each step's partition, and in `overlaps` those of concurrent steps of `peer`."""

    def __init__(self, kv_cache):
        super().__init__(kv_cache)
        self.partitions_in_flight, self.partition_history, self.overlaps = [], [], set()

    def switch_partition(self, partition_index):
        self._partition_index = partition_index

    def execute_model(self, step):
        local = self._partition_index
        self.partitions_in_flight.append(local)
        self.partition_history.append(local)
        self.overlaps |= {(local, remote) for remote in self.peer.partitions_in_flight[:]}
        super().execute_model(step)

    def sample_tokens(self, metadata):
        output = super().sample_tokens(metadata).get_output()

        def get_output():
            time.sleep(0.001)
            self.partitions_in_flight.pop(0)
            return output

        return SimpleNamespace(get_output=get_output)


class RandomPartitionPolicy(SmPartitionPolicy):
    """Always partitions, and often switches the partition."""

    rng = random.Random(0)

    def select_partition(self, current_index):
        if current_index and self.rng.random() < 0.8:
            return current_index
        return self.rng.choice([1, 2])

    def should_partition(self, current_index):
        return True

    def get_chunk_tokens(self, index):
        return 8


class TokenListSink(list):
    def add_token(self, choice, token, logprob):
        self.append(token)

    def finish_choice(self, choice, reason):
        pass


@asynccontextmanager
async def run_multiplexer(num_blocks, *windows):
    """Yield a running multiplexer, its decode runner and its prefill runner."""
    layout = make_layout(*windows)
    kv_cache, pool = FakeKVCache(layout), BlockPool(num_blocks, layout.groups)
    runners = PartitionRecordingRunner(kv_cache), PartitionRecordingRunner(kv_cache)
    runners[1].peer, runners[0].peer = runners
    policy = RandomPartitionPolicy(PrefillBudget(None), [0.2, 0.4])
    multiplexer = PrefillDecodeMultiplexer(
        pool, layout, SchedulerConfig(16, 8), runners, policy, step_timeout_s=60
    )
    engines = multiplexer.decode_engine, multiplexer.prefill_engine
    tasks = [asyncio.create_task(engine.run()) for engine in engines]
    async with asyncio.timeout(60):
        yield multiplexer, *runners
        await asyncio.gather(*(engine.wait_until_idle() for engine in engines))
    for task in tasks:
        assert task.cancel()
    pool.check_invariants([])


async def generate(multiplexer, prompt, max_tokens, delay_s=0):
    """Serve a request as a colocated worker does."""
    await asyncio.sleep(delay_s)
    decode_engine, sink = multiplexer.decode_engine, TokenListSink()
    prefill_engine = multiplexer.select_prefill_engine(len(prompt))
    request = TokenizedRequest(prompt, make_greedy_config(max_tokens, seed=0))
    group = ParallelSamplingGroup(decode_engine, request, sink, b"", {0: []}, {})
    prefill = SequenceHandle(Sequence(prompt[:], len(prompt), b"", is_pinned=True))
    prefill_engine.add_sequence(prefill)
    await prefill.wait_until(lambda: prefill.is_prefilled)
    decode_engine.add_sequence(group.parent_handles[0], parent=prefill.sequence)
    prefill_engine.remove_sequence(prefill)
    await group.wait_until_finished()
    return sink


def make_fake_prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


@pytest.mark.parametrize(("num_blocks", "windows"), [(400, ()), (45, ()), (90, (None, 6))])
async def test_two_engines_produce_correct_tokens_and_never_share_sms(num_blocks, windows):
    rng = random.Random(num_blocks)
    requests = [
        (make_fake_prompt(rng.randint(2, 70), seed % 12), rng.randint(1, 25), rng.uniform(0, 0.4))
        for seed in range(40)
    ]
    async with run_multiplexer(num_blocks, *windows) as (multiplexer, decode, prefill):
        outputs = await asyncio.gather(*(generate(multiplexer, *request) for request in requests))
    assert outputs == [compute_expected_output(prompt, count) for prompt, count, _ in requests]
    overlaps = decode.overlaps | prefill.overlaps
    assert all(local == remote != UNPARTITIONED for local, remote in overlaps)


async def test_single_active_engine_uses_the_whole_gpu():
    async with run_multiplexer(400) as (multiplexer, decode, prefill):
        await generate(multiplexer, make_fake_prompt(60), 5)
    assert set(prefill.partition_history) == set(decode.partition_history) == {UNPARTITIONED}


async def test_decode_overlaps_a_long_prefill_and_then_returns_to_the_whole_gpu():
    async with run_multiplexer(400) as (multiplexer, decode, prefill):
        stream_task = asyncio.create_task(generate(multiplexer, make_fake_prompt(5), 300))
        await multiplexer.decode_engine.wait_until(lambda: len(decode.partition_history) > 3)
        await generate(multiplexer, make_fake_prompt(200, 1), 1)
        await stream_task
    assert UNPARTITIONED not in prefill.partition_history
    assert decode.overlaps | prefill.overlaps
    assert decode.partition_history[-1] == UNPARTITIONED
    assert multiplexer.decode_engine.num_prefilled_tokens == 4


async def test_decode_engine_prefills_short_prompts_and_under_memory_pressure():
    async with run_multiplexer(41) as (multiplexer, *_):
        selected = [multiplexer.select_prefill_engine(length) for length in (16, 17, 140, 141)]
    decode, prefill = multiplexer.decode_engine, multiplexer.prefill_engine
    assert selected == [decode, prefill, prefill, decode]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
async def test_worker_with_two_engines_matches_the_reference(device, preset, monkeypatch):
    monkeypatch.setattr("kvbaton.engine.engine_group.SmPartitionPolicy", RandomPartitionPolicy)
    checkpoint = get_tiny_checkpoint(preset)
    prompts = [make_random_prompt(length) for length in (150, 9, 200, 90, 130)]
    async with LocalCluster(checkpoint, 0, 0, enable_sm_partitions=True, device=device) as cluster:
        runtime = (await cluster.add_worker("ctx", "gen")).runtime
        outputs = [await cluster.generate_tokens(prompts[0], 12)]
        outputs += await asyncio.gather(
            *(cluster.generate_tokens(prompt, 12) for prompt in prompts[1:])
        )
        await cluster.wait_until_idle()
    assert outputs == [generate_greedy(checkpoint, prompt, 12) for prompt in prompts]
    assert runtime.engines.multiplexer.prefill_engine.num_prefilled_tokens >= 149
    assert runtime.get_load_stats().prefilled_tokens == sum(len(prompt) - 1 for prompt in prompts)


@pytest.mark.parametrize("conflict", [{"unified_memory_level": 1}, {"tensor_parallel_size": 2}])
def test_partitions_are_off_by_default_and_reject_conflicting_settings(conflict):
    assert not configure_sm_partitions(WorkerSettings(), both_roles=True)
    assert not configure_sm_partitions(WorkerSettings(**conflict), both_roles=True)
    settings = WorkerSettings(enable_sm_partitions=True, **conflict)
    with pytest.raises(SettingsError, match=next(iter(conflict))):
        configure_sm_partitions(settings, both_roles=True)


def test_unsupported_partitioning_is_logged_and_skipped(monkeypatch, caplog):
    driver = pytest.importorskip("cuda.bindings.driver")
    properties = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(driver, "cuDeviceGet", lambda _: (driver.CUresult(801), None))
    assert create_partition_pairs(torch.device("cuda", 0)) == []
    assert "NOT_SUPPORTED" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_runner_switches_partition_while_steps_are_in_flight(device):
    executor = load_executor(get_tiny_checkpoint(), device=device)
    pairs = create_partition_pairs(executor.model.device)
    driver = RunnerDriver(executor, [pair.decode for pair in pairs])
    prompts = [make_random_prompt(30), make_random_prompt(7)]
    step, runner, pending_outputs = driver.prefill(prompts, max_tokens=12), driver.runner, []
    for step_index in range(12):
        runner.switch_partition(step_index % 4)
        if executor.model.is_gpu:  # An unsynchronized step would overtake a delayed one.
            with runner._stream.activate():
                torch.cuda._sleep(10_000_000 * (step_index % 2))
        runner.execute_model(step)
        pending_outputs.append(runner.sample_tokens(SamplingMetadata({1: GREEDY, 2: GREEDY})))
        positions = [position + 1 for position in step.decode_positions]
        step = SchedulerOutput([1, 2], positions, [LAST_SAMPLED] * 2)
    outputs = [pending.get_output() for pending in pending_outputs]
    generated = [[output.tokens[index][0] for output in outputs] for index in range(2)]
    assert generated == [generate_greedy(get_tiny_checkpoint(), prompt, 12) for prompt in prompts]


@pytest.mark.gpu
@torch.inference_mode()
def test_graph_runs_only_on_its_partition():
    """A busy prefill partition must not delay the decode partition, as it would on shared SMs."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    pairs = create_partition_pairs(matrix.device)
    assert pairs
    for decode, prefill in pairs:
        assert decode.sm_fraction + prefill.sm_fraction == pytest.approx(1)
        with torch.cuda.stream(decode.stream):
            vector = matrix[0] + 1
        with torch.cuda.stream(prefill.stream):
            matrix @ matrix
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=prefill.stream):
            for _ in range(200):
                matrix @ matrix
        with torch.cuda.stream(prefill.stream):
            graph.replay()
        with torch.cuda.stream(decode.stream):
            for _ in range(500):
                vector.add_(1)
        decode.stream.synchronize()
        assert not prefill.stream.query()
        prefill.stream.synchronize()

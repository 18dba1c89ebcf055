"""Times steps of many batch shapes on a real engine, and fits a profile to them."""

import asyncio
import statistics
import time
from dataclasses import replace

import numpy as np
import torch

from ...core.errors import GenerationError, SettingsError
from ...core.request import TokenizedRequest
from ...core.sampling import SamplingConfig
from ...core.settings.roles import WorkerSettings
from ...engine.engine import Engine
from ...engine.engine_group import build_scheduler_config
from ...engine.executor import Executor
from ...engine.model_runner.factory import RunnerFactory
from ...engine.model_runner.model_runner import ModelRunner
from ...engine.outputs import PendingOutput
from ...engine.prefill_budget import PrefillBudget
from ...engine.runner_protocol import StepRunner
from ...engine.sampling.metadata import SamplingMetadata
from ...engine.sequence_groups.parallel_sampling import ParallelSamplingGroup
from ...engine.sequence_handle import SequenceHandle
from ...models.hub import resolve_model
from ...scheduler.block_pool import BlockPool
from ...scheduler.output import SchedulerOutput
from ...scheduler.scheduler import Scheduler
from ...scheduler.sequence import Sequence
from .cost_model import StepCostModels, StepFeatures, StepSample
from .profile import Profile
from .step_shapes import STEPS_PER_SHAPE, StepShape, draw_step_shape

# A shape's first steps also upload block tables, and its last step overlaps with no successor.
_STEADY_STATE_STEPS = slice(2, -1)
_MIN_SHAPES = 45
# The range of the adaptive limit on sequence length, which shrinks after a slow step.
_MIN_LENGTH_LIMIT, _MAX_LENGTH_LIMIT = 1024, 65536
_SLOW_STEP_S = 0.15
_NUM_JITTER_QUANTILES = 200


class _RecordingRunner:
    """A `StepRunner` that keeps the scheduler output of every step."""

    def __init__(self, runner: StepRunner) -> None:
        self.scheduler_outputs: list[SchedulerOutput] = []
        self._runner = runner

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        self.scheduler_outputs.append(scheduler_output)
        self._runner.execute_model(scheduler_output)

    def sample_tokens(self, metadata: SamplingMetadata) -> PendingOutput:
        return self._runner.sample_tokens(metadata)

    def release_cpu_cores(self) -> None:
        self._runner.release_cpu_cores()

    def switch_partition(self, partition_index: int) -> None:
        self._runner.switch_partition(partition_index)


class _FixedPrefillBudget(PrefillBudget):
    """Fixes the chunk size, and keeps the step durations that the engine reports."""

    def __init__(self, chunk_tokens: int) -> None:
        super().__init__(None)
        self.step_durations_s: list[float] = []
        self._chunk_tokens = chunk_tokens

    def get_chunk_tokens(self) -> int:
        return self._chunk_tokens

    def record_step(
        self, num_prefill_tokens: int, num_decode_tokens: int, duration_s: float
    ) -> None:
        self.step_durations_s.append(duration_s)


class _NullOutputSink:
    def add_token(self, *_: object) -> None: ...
    def finish_choice(self, *_: object) -> None: ...


def measure_profile(
    settings: WorkerSettings, duration_s: float, runner_factory: RunnerFactory = ModelRunner
) -> Profile:
    """Load the model, and time steps for `duration_s` or until enough shapes are covered."""
    if settings.tensor_parallel_size > 1:
        raise SettingsError(
            "only a worker with tensor_parallel_size=1 can be profiled; use `kvbaton sweep`"
        )
    executor = Executor(settings, resolve_model(settings.model, weights=True))
    runner = _RecordingRunner(executor.create_runner(runner_factory))
    kv_cache = executor.kv_cache
    # The sequences skip prefill, so attention reads blocks that no step has written.
    kv_cache.paged_cache.pages.view(torch.uint8).zero_()
    if executor.model.is_gpu:
        torch.cuda.synchronize(executor.model.device)
    samples_by_shape = _time_shapes(executor, runner, settings, duration_s)
    median_samples = [
        (samples[len(samples) // 2][0], _compute_median_duration_s(samples))
        for samples in samples_by_shape
    ]
    costs = StepCostModels.fit(median_samples)
    relative_errors = [
        abs(costs.predict_duration_s(features) / measured_s - 1)
        for features, measured_s in median_samples
    ]
    return Profile(
        hardware=_describe_hardware(executor),
        settings={"model": settings.model}
        | settings.model_dump(mode="json", exclude_unset=True, exclude_none=True),
        layout=kv_cache.layout,
        limits=build_scheduler_config(settings, executor),
        num_blocks=kv_cache.num_blocks,
        block_bytes=kv_cache.block_bytes,
        max_model_len=executor.limits.max_model_len,
        costs=costs,
        median_fit_error=round(statistics.median(relative_errors), 4),
        jitter=_compute_jitter(samples_by_shape, costs),
    )


def _time_shapes(
    executor: Executor, runner: _RecordingRunner, settings: WorkerSettings, duration_s: float
) -> list[list[StepSample]]:
    samples_by_shape: list[list[StepSample]] = []
    deadline, length_limit = time.monotonic() + duration_s, _MIN_LENGTH_LIMIT
    while len(samples_by_shape) < _MIN_SHAPES or time.monotonic() < deadline:
        shape = draw_step_shape(len(samples_by_shape), executor, length_limit)
        samples = asyncio.run(_time_steps(shape, executor, runner, settings))
        samples_by_shape.append(samples)
        # On a slow machine, a few long sequences would otherwise use up `duration_s`.
        factor = 1.5 if _compute_median_duration_s(samples) < _SLOW_STEP_S else 0.25
        length_limit = min(max(int(factor * length_limit), _MIN_LENGTH_LIMIT), _MAX_LENGTH_LIMIT)
    return samples_by_shape


def _compute_median_duration_s(samples: list[StepSample]) -> float:
    return statistics.median(duration_s for _, duration_s in samples)


def _compute_jitter(samples_by_shape: list[list[StepSample]], costs: StepCostModels) -> list[float]:
    """Durations are divided by their prediction, because a prompt's later chunks cost more."""
    ratios = np.array(
        [
            [duration_s / costs.predict_duration_s(features) for features, duration_s in samples]
            for samples in samples_by_shape
        ]
    )
    ratios /= np.median(ratios, axis=1, keepdims=True)
    quantiles = (np.arange(_NUM_JITTER_QUANTILES) + 0.5) / _NUM_JITTER_QUANTILES
    return list(np.quantile(ratios, quantiles).round(3).clip(min=0.01).tolist())


def _describe_hardware(executor: Executor) -> str:
    if executor.model.is_gpu:
        return torch.cuda.get_device_name(executor.model.device)
    return f"CPU, {torch.get_num_threads()} thread(s)"


async def _time_steps(
    shape: StepShape, executor: Executor, runner: _RecordingRunner, settings: WorkerSettings
) -> list[StepSample]:
    layout = executor.kv_cache.layout
    scheduler_config = replace(
        build_scheduler_config(settings, executor),
        max_step_tokens=shape.num_decode_tokens + shape.num_prefill_tokens,
        chunked_prefill=True,
        prefix_caching=False,
        guaranteed_blocks=0,
        spill_blocks=0,
    )
    block_pool = BlockPool(executor.kv_cache.num_blocks, layout.groups)
    scheduler = Scheduler(block_pool, layout, scheduler_config)
    prefill_budget = _FixedPrefillBudget(shape.num_prefill_tokens)
    durations_s = prefill_budget.step_durations_s
    engine = Engine(scheduler, runner, prefill_budget, settings.step_timeout_s)
    _add_sequences(engine, shape, executor.model.config.vocab_size)
    runner.scheduler_outputs.clear()
    engine_task = asyncio.create_task(engine.run())
    steps_task = asyncio.create_task(
        engine.wait_until(lambda: len(durations_s) == STEPS_PER_SHAPE or not scheduler.running)
    )
    # This wait needs no timeout: `engine.run` raises if a step exceeds step_timeout_s.
    await asyncio.wait((engine_task, steps_task), return_when=asyncio.FIRST_COMPLETED)
    if engine_task.done():
        engine_task.result()
    if len(durations_s) < STEPS_PER_SHAPE:
        raise GenerationError("the model's output is not finite; try another --dtype")
    features = [
        StepFeatures.from_scheduler_output(output, layout) for output in runner.scheduler_outputs
    ]
    return list(zip(features, durations_s, strict=True))[_STEADY_STATE_STEPS]


def _add_sequences(engine: Engine, shape: StepShape, vocab_size: int) -> None:
    """Add sequences whose context counts as computed, with `STEPS_PER_SHAPE` steps remaining."""
    rng = np.random.default_rng(shape)
    for seed in range(shape.num_decode_tokens):
        options = {"max_tokens": STEPS_PER_SHAPE, "temperature": 0.7, "seed": seed}
        prompt = rng.integers(vocab_size, size=shape.decode_context_len).tolist()
        request = TokenizedRequest(prompt, SamplingConfig.parse(options))
        group = ParallelSamplingGroup(engine, request, _NullOutputSink(), b"", {0: []}, {})
        # Skip prefill by completing a KV transfer that never took place.
        handle = group.parent_handles[0]
        handle.sequence.max_local_prefill_tokens = 0
        engine.add_sequence(handle)
        engine.finish_kv_receive(handle)

    def add_prompt(num_prefill_tokens: int) -> Sequence:
        tokens = rng.integers(vocab_size, size=num_prefill_tokens + 1).tolist()
        sequence = Sequence(tokens, len(tokens), b"")
        engine.add_sequence(SequenceHandle(sequence))
        return sequence

    if shape.num_whole_prompts:
        for _ in range(STEPS_PER_SHAPE * shape.num_whole_prompts):
            add_prompt(shape.num_prefill_tokens // shape.num_whole_prompts)
    elif shape.num_prefill_tokens:
        sequence = add_prompt(shape.chunk_start + STEPS_PER_SHAPE * shape.num_prefill_tokens)
        engine.scheduler.admit_sequences()
        sequence.num_computed_tokens = sequence.num_planned_tokens = shape.chunk_start

"""A model runner that replaces the GPU's computation with a timer.

Input preparation and output processing are real. Unlike a model on a CPU, a timer uses no core and
has a constant speed, so a small machine can run several workers at a GPU's step rate.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvbaton.engine.model_runner.model_runner import ModelRunner
from kvbaton.engine.outputs import ModelRunnerOutput, PendingOutput
from kvbaton.engine.sampling.metadata import SamplingMetadata
from kvbaton.engine.sampling.sampler import Sampler
from kvbaton.kernels.attention_metadata import AttentionMetadata
from kvbaton.scheduler.output import SchedulerOutput

# Ordinary tokens in the vocabulary of `kvbaton random-model tiny`.
_MIN_TOKEN_ID, _MAX_TOKEN_ID = 300, 30000


class _RandomSampler(Sampler):
    def run_sampling_kernel(self, num_tokens: int) -> None:
        self.outputs.tokens[:num_tokens].random_(_MIN_TOKEN_ID, _MAX_TOKEN_ID)
        self.outputs.logprobs[:num_tokens].uniform_(-9, 0)


class _DelayedOutput:
    def __init__(self, output: PendingOutput, ready_time: float) -> None:
        self._output, self._ready_time = output, ready_time

    def get_output(self) -> ModelRunnerOutput:
        time.sleep(max(0, self._ready_time - time.monotonic()))
        return self._output.get_output()


class FakeGpuRunner(ModelRunner):
    """`partial(FakeGpuRunner, compute_step_time_s)` is a `RunnerFactory`.

    As on a CUDA stream, steps are enqueued without blocking and complete one after another.
    """

    sampler_class = _RandomSampler

    def __init__(
        self, compute_step_time_s: Callable[[SchedulerOutput], float], *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._compute_step_time_s = compute_step_time_s
        self._busy_until = 0.0

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        super().execute_model(scheduler_output)
        duration_s = self._compute_step_time_s(scheduler_output)
        self._busy_until = max(self._busy_until, time.monotonic()) + duration_s

    def sample_tokens(self, metadata: SamplingMetadata) -> PendingOutput:
        return _DelayedOutput(super().sample_tokens(metadata), self._busy_until)

    def run_decode(self, num_tokens: int) -> None:
        pass

    def run_model(
        self, tokens: Tensor, metadata: AttentionMetadata, *, chunks_need_output: bool = True
    ) -> Tensor:
        return torch.zeros(len(tokens), 1)

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        pass

"""The driver rank's runner under tensor parallelism."""

from dataclasses import replace

from ...scheduler.output import SchedulerOutput
from ..outputs import PendingOutput
from ..runner_protocol import StepRunner
from ..sampling.metadata import SamplingMetadata
from .commands import ExecuteModelCommand, SampleTokensCommand
from .tensor_parallel_group import TensorParallelGroup


class BroadcastingRunner:
    """A `StepRunner` that broadcasts each step to `group`, and then runs it on `local_runner`."""

    def __init__(self, local_runner: StepRunner, group: TensorParallelGroup) -> None:
        self._local_runner = local_runner
        self._group = group

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        self._group.broadcast_command(ExecuteModelCommand(scheduler_output))
        self._local_runner.execute_model(scheduler_output)

    def sample_tokens(self, metadata: SamplingMetadata) -> PendingOutput:
        # Logprobs do not affect the sampled tokens, so only the driver computes them.
        self._group.broadcast_command(SampleTokensCommand(replace(metadata, logprobs={})))
        return self._local_runner.sample_tokens(metadata)

    def switch_partition(self, partition_index: int) -> None:
        self._local_runner.switch_partition(partition_index)

    def release_cpu_cores(self) -> None:
        self._local_runner.release_cpu_cores()

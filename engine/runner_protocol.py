"""The interface through which an engine drives a model runner."""

from typing import Protocol

from ..scheduler.output import SchedulerOutput
from .outputs import PendingOutput
from .sampling.metadata import SamplingMetadata


class StepRunner(Protocol):
    """Each step calls `execute_model` and then `sample_tokens`, from one thread at a time."""

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        """Launch the forward pass."""

    def sample_tokens(self, metadata: SamplingMetadata) -> PendingOutput:
        """Launch sampling on the logits of the last forward pass."""

    def switch_partition(self, partition_index: int) -> None:
        """Run later steps on this SM partition. Index 0 is the whole device."""

    def release_cpu_cores(self) -> None:
        """Leave the CPU cores to other workers. Called when the engine becomes idle."""

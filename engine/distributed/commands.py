"""The commands that the driver rank broadcasts. All ranks execute them in the same order.

Each names the method of `StepRunner` or `Executor` that the other ranks call.
"""

from dataclasses import dataclass
from typing import get_args

from ...scheduler.output import SchedulerOutput
from ..sampling.metadata import SamplingMetadata
from .codec import MessageCodec


@dataclass
class ExecuteModelCommand:
    scheduler_output: SchedulerOutput


@dataclass
class SampleTokensCommand:
    metadata: SamplingMetadata


@dataclass
class LoadCheckpointCommand:
    checkpoint_directory: str


@dataclass
class ReceiveWeightCommand:
    """Precedes the broadcast of the unsharded tensor; see `Executor.broadcast_weight`."""

    name: str
    shape: list[int]
    dtype_name: str


@dataclass
class FinishUpdateCommand:
    version: int


@dataclass
class GatherWeightCommand:
    name: str


@dataclass
class SleepCommand:
    offload_weights: bool


@dataclass
class WakeUpCommand:
    pass


@dataclass
class RestoreWeightsCommand:
    pass


DeviceCommand = (
    ExecuteModelCommand
    | SampleTokensCommand
    | LoadCheckpointCommand
    | ReceiveWeightCommand
    | FinishUpdateCommand
    | GatherWeightCommand
    | SleepCommand
    | WakeUpCommand
    | RestoreWeightsCommand
)
DEVICE_COMMAND_CODEC = MessageCodec[DeviceCommand](get_args(DeviceCommand))

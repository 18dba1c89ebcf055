"""The main loop of a non-driver rank."""

from pathlib import Path
from typing import NoReturn, assert_never

import torch

from .distributed.commands import (
    ExecuteModelCommand,
    FinishUpdateCommand,
    GatherWeightCommand,
    LoadCheckpointCommand,
    ReceiveWeightCommand,
    RestoreWeightsCommand,
    SampleTokensCommand,
    SleepCommand,
    WakeUpCommand,
)
from .executor import Executor


def run_rank_loop(executor: Executor) -> NoReturn:
    """Execute the driver rank's commands. Raises RuntimeError once another rank has exited.

    Every rank gathers the same logits and samples the same tokens, so tokens are never sent.
    """
    assert executor.group is not None
    runner = executor.create_runner()
    while True:
        match command := executor.group.receive_command():
            case ExecuteModelCommand(scheduler_output):
                runner.execute_model(scheduler_output)
            case SampleTokensCommand(metadata):
                runner.sample_tokens(metadata)
            case LoadCheckpointCommand(checkpoint_directory):
                executor.load_checkpoint(Path(checkpoint_directory))
            case ReceiveWeightCommand():
                _receive_weight(executor, command)
            case FinishUpdateCommand(version):
                executor.finish_update(version)
            case GatherWeightCommand(name):
                executor.gather_weight(name)
            case SleepCommand(offload_weights):
                executor.sleep(offload_weights=offload_weights)
            case WakeUpCommand():
                executor.wake_up()
            case RestoreWeightsCommand():
                executor.restore_weights()
            case _:
                assert_never(command)


def _receive_weight(executor: Executor, command: ReceiveWeightCommand) -> None:
    dtype = getattr(torch, command.dtype_name)
    buffer = torch.empty(command.shape, dtype=dtype, device=executor.model.device)
    executor.broadcast_weight(command.name, buffer)

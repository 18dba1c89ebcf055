"""Starts the executor and the engines of a worker process."""

from pathlib import Path

from ..core.settings.roles import WorkerSettings
from ..engine.engine_group import EngineGroup
from ..engine.model_runner.factory import RunnerFactory
from ..engine.multiplexing.sm_partitions import configure_sm_partitions
from .distributed.multiprocess_executor import MultiprocessExecutor


def start_engines(
    settings: WorkerSettings,
    model_directory: Path,
    token: str,
    *,
    both_roles: bool,
    runner_factory: RunnerFactory,
) -> tuple[MultiprocessExecutor, EngineGroup]:
    """Start all ranks, load the model and warm up the runners. Blocks; call before CUDA starts.

    `token` is the cluster token. `both_roles` is set for a worker that both prefills and decodes.
    """
    use_sm_partitions = configure_sm_partitions(settings, both_roles=both_roles)
    executor = MultiprocessExecutor(settings, model_directory, token)
    with executor.guard_startup():
        engines = EngineGroup(
            settings, executor, runner_factory, use_sm_partitions=use_sm_partitions
        )
    return executor, engines

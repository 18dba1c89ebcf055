"""Starts workers as processes on this machine, and assigns them GPUs."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ..core.cluster_token import get_cluster_token
from ..core.errors import LaunchError
from ..core.gpus import VISIBLE_GPUS_VARIABLE, list_visible_gpus
from ..core.network import get_advertised_host, join_host_port
from ..core.settings.launch import ServeSettings
from ..core.settings.roles import WorkerSettings
from .endpoints import get_local_router_host
from .launch_backend import Roles, WorkerProcess, plan_processes
from .managed_process import ManagedProcess


class LocalBackend:
    def __init__(self, settings: ServeSettings, model_directory: Path) -> None:
        self._settings = settings
        self._model_directory = model_directory
        self._workers_per_gpu = Counter(dict.fromkeys(list_visible_gpus(), 0))
        self.initial_processes = plan_processes(settings, len(self._workers_per_gpu))

    @asynccontextmanager
    async def start_worker(self, roles: Roles, control_port: int) -> AsyncIterator[WorkerProcess]:
        # With the resolved directory, a restart neither fetches newer weights nor needs a network.
        overrides = {"model": str(self._model_directory)}
        role_settings = {
            role: self._settings.get_worker_settings(role).model_copy(update=overrides)
            for role in roles
        }
        router_host = get_local_router_host(self._settings.router)
        arguments = {
            "roles": role_settings,
            "router_address": join_host_port(router_host, control_port),
            "token": get_cluster_token(),
        }
        settings = role_settings[roles[-1]]
        gpus = self._select_gpus(settings)
        environment = {VISIBLE_GPUS_VARIABLE: ",".join(gpus)} if gpus else None
        process = ManagedProcess("worker", arguments, environment)
        self._workers_per_gpu.update(gpus)
        try:
            yield WorkerProcess(get_advertised_host(settings), process.pid, process.wait)
        finally:
            await asyncio.to_thread(process.stop)
            self._workers_per_gpu.subtract(gpus)

    def _select_gpus(self, settings: WorkerSettings) -> list[str]:
        """Return the least used GPUs, one per rank, or none if `settings.device` needs none."""
        workers_per_gpu, num_gpus = self._workers_per_gpu, len(self._workers_per_gpu)
        if not num_gpus or settings.device not in ("auto", "cuda"):
            return []
        num_ranks = settings.tensor_parallel_size
        if num_ranks > num_gpus:
            raise LaunchError(f"tensor_parallel_size is {num_ranks}, but there are {num_gpus} GPUs")
        gpus = sorted(workers_per_gpu, key=workers_per_gpu.__getitem__)[:num_ranks]
        if settings.buffer_size_gb is None and any(workers_per_gpu[gpu] for gpu in gpus):
            raise LaunchError(
                f"this machine's {num_gpus} GPU(s) are in use by other workers; lower --ctx or "
                "--gen, or set --buffer-size-gb so that several workers fit on one"
            )
        return gpus

"""Starts workers on Ray's nodes. An actor reserves the resources and owns a ManagedProcess."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..core.cluster_token import get_cluster_token
from ..core.errors import LaunchError
from ..core.network import is_loopback, join_host_port
from ..core.settings.launch import ServeSettings
from .launch_backend import Roles, WorkerProcess, plan_processes
from .managed_process import SHUTDOWN_GRACE_S, ManagedProcess


class WorkerActor:
    async def get_node_address(self) -> str:
        return _get_node_address()

    async def start(self, arguments: Mapping[str, Any], environment: Mapping[str, str]) -> int:
        self._process = ManagedProcess("worker", arguments, environment)
        return self._process.pid

    async def wait(self) -> str:
        return await self._process.wait()

    async def stop(self) -> None:
        await asyncio.to_thread(self._process.stop)


class RayBackend:
    """`environment` is added to that of each worker process."""

    def __init__(
        self, settings: ServeSettings, model_directory: Path, environment: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._environment = environment
        self._node_address = _get_node_address()
        # Other nodes cannot reach such a router, so its workers are pinned to this node.
        self._is_router_on_loopback = is_loopback(settings.router.host)
        # Other nodes download a hub model themselves. A directory must exist at the same path.
        is_hub_model = not Path(settings.router.model).expanduser().is_dir()
        workers_download = is_hub_model and settings.launcher.ray != "local"
        self._model = settings.router.model if workers_download else str(model_directory)
        self._num_gpus = int(ray.cluster_resources().get("GPU", 0))
        self.initial_processes = plan_processes(settings, self._num_gpus)

    @contextlib.asynccontextmanager
    async def start_worker(self, roles: Roles, control_port: int) -> AsyncIterator[WorkerProcess]:
        try:
            async with self._create_actor(self._get_required_resources(roles)) as actor:
                node_address = await self._await_actor_call(actor.get_node_address.remote())
                host = self._settings.router.host if self._is_router_on_loopback else node_address
                arguments = self._build_arguments(roles, host, control_port)
                pid = await self._await_actor_call(actor.start.remote(arguments, self._environment))
                try:
                    yield WorkerProcess(host, pid, lambda: actor.wait.remote())
                finally:
                    with contextlib.suppress(RayError, TimeoutError):
                        await asyncio.wait_for(actor.stop.remote(), 2 * SHUTDOWN_GRACE_S["worker"])
        except RayError as error:
            raise LaunchError(f"its Ray actor failed: {' '.join(str(error).split())}") from None

    def _build_arguments(self, roles: Roles, host: str, control_port: int) -> dict[str, Any]:
        overrides = {"model": self._model, "host": host, "advertised_host": host}
        router = self._settings.router
        router_host = router.advertised_host or (
            self._node_address if router.host in ("0.0.0.0", "::") else router.host
        )
        return {
            "roles": {
                role: self._settings.get_worker_settings(role).model_copy(update=overrides)
                for role in roles
            },
            "router_address": join_host_port(router_host, control_port),
            "token": get_cluster_token(),
        }

    def _get_required_resources(self, roles: Roles) -> dict[str, float]:
        settings = self._settings.get_worker_settings(roles[-1])
        num_ranks = settings.tensor_parallel_size
        num_cpus = num_ranks * self._settings.launcher.ray_cpus_per_worker
        resources: dict[str, float] = {"CPU": num_cpus}
        if settings.device.startswith("cuda") or (settings.device == "auto" and self._num_gpus):
            resources["GPU"] = num_ranks
        return resources

    @contextlib.asynccontextmanager
    async def _create_actor(self, resources: dict[str, float]) -> AsyncIterator[Any]:
        affinity = {f"node:{self._node_address}": 0.001} if self._is_router_on_loopback else {}
        # One bundle, so that all of a worker's ranks are on one node.
        group = placement_group([resources | affinity])
        try:
            await self._wait_for_placement(group, resources)
            yield (
                ray.remote(WorkerActor)
                .options(
                    num_cpus=resources["CPU"],
                    num_gpus=resources.get("GPU", 0),
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group),
                )
                .remote()
            )
        finally:
            # This also kills the actor.
            await asyncio.to_thread(remove_placement_group, group)

    async def _wait_for_placement(
        self, group: PlacementGroup, resources: Mapping[str, float]
    ) -> None:
        timeout_s = self._settings.launcher.ray_placement_timeout_s
        try:
            await asyncio.wait_for(group.ready(), timeout_s)
        except TimeoutError:
            total, free = ray.cluster_resources(), ray.available_resources()
            requirements = " and ".join(
                f"{amount:g} {name} (the cluster has {total.get(name, 0):g}, "
                f"{free.get(name, 0):g} free)"
                for name, amount in resources.items()
            )
            hint = "add nodes, or lower --ctx or --gen"
            if self._is_router_on_loopback and len(ray.nodes()) > 1:  # type: ignore[no-untyped-call, unused-ignore]
                hint = "set --host, without which only this node is used"
            raise LaunchError(
                f"in {timeout_s:g} s Ray found no node with {requirements}; {hint}"
            ) from None

    async def _await_actor_call(self, call: Any) -> Any:
        timeout_s = self._settings.router.start_timeout_s
        try:
            return await asyncio.wait_for(call, timeout_s)
        except TimeoutError:
            raise LaunchError(
                f"its Ray actor did not respond within start_timeout_s ({timeout_s:g} s)"
            ) from None


def _get_node_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call, unused-ignore]

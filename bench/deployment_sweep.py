"""Launches and benchmarks one deployment after another."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..cluster import launch
from ..cluster.ray_session import connect_to_ray
from ..core.network import is_loopback, join_host_port
from ..core.settings.launch import load_settings
from .benchmark_runner import BenchmarkRunner
from .load.endpoint import ServerEndpoint, normalize_base_url
from .load.load_generator_pool import GeneratorHandle, start_local_generators, start_ray_generators
from .load.probe import probe_endpoint
from .load.settings import ClientSettings
from .results.schema import Series
from .results.slo import SloSettings
from .role_counts import RoleCounts
from .workload.schedule import RequestSchedule
from .workload.settings import Workload

_EPHEMERAL_PORTS = {"port": 0, "grpc_port": 0, "control_port": 0}
_WILDCARD_HOSTS = ("0.0.0.0", "::")


class DeploymentSweep:
    """`serve_flags` and `config_path` are those of `kvbaton serve`, except the role counts."""

    def __init__(
        self,
        serve_flags: Mapping[str, Any],
        config_path: Path | None,
        client_settings: ClientSettings,
        *,
        use_grpc: bool,
    ) -> None:
        self._serve_flags, self._config_path = serve_flags, config_path
        self._client_settings, self._use_grpc = client_settings, use_grpc
        self._settings = load_settings(serve_flags, config_path)
        # Generators on other nodes cannot reach a router that listens on loopback.
        has_ray_cluster = self._settings.launcher.ray not in (None, "local")
        self._use_ray_generators = has_ray_cluster and not is_loopback(self._settings.router.host)

    def create_series(
        self, role_counts: RoleCounts, label: str, workload: Workload, slo: SloSettings
    ) -> Series:
        """The series' `server` has every setting that must match when a sweep is resumed."""
        settings = self._settings
        explicit_settings = settings.model_dump(
            mode="json", exclude_unset=True, exclude={"launcher": {"ray"}}
        )
        return Series(
            label=f"{label}: {role_counts}" if label else str(role_counts),
            gpus=role_counts.ctx * settings.ctx_worker.tensor_parallel_size
            + role_counts.gen * settings.gen_worker.tensor_parallel_size,
            workload=workload,
            goal=slo,
            server={**role_counts._asdict(), "grpc": self._use_grpc, "settings": explicit_settings},
        )

    @contextmanager
    def start_generators(self) -> Iterator[list[GeneratorHandle]]:
        count = self._client_settings.generators
        with ExitStack() as stack:
            if self._use_ray_generators:
                stack.enter_context(connect_to_ray(self._settings.launcher.ray or ""))
                yield stack.enter_context(start_ray_generators(count))
            else:
                yield stack.enter_context(start_local_generators(count))

    def measure_series(
        self, runner: BenchmarkRunner, series: Series, schedule: RequestSchedule
    ) -> None:
        """The deployment is launched only if `series` lacks a run."""

        @cache
        def get_endpoint() -> ServerEndpoint:
            endpoint = self._launch_deployment(series, stack)
            runner.warm_up_server(schedule, endpoint, series.gpus)
            return endpoint

        with ExitStack() as stack:
            runner.measure_series(series, schedule, get_endpoint)

    def _launch_deployment(self, series: Series, stack: ExitStack) -> ServerEndpoint:
        role_counts = {role: series.server[role] for role in RoleCounts._fields}
        flags = {**_EPHEMERAL_PORTS, **self._serve_flags, **role_counts}
        cluster = stack.enter_context(launch(config=self._config_path, **flags))
        scheme, _, http_address = cluster.url.partition("://")
        if self._use_grpc:
            address = self._get_routable_address(cluster.grpc_address)
        else:
            address = normalize_base_url(f"{scheme}://{self._get_routable_address(http_address)}")
        return probe_endpoint(ServerEndpoint(address, tls=scheme == "https"), self._client_settings)

    def _get_routable_address(self, address: str) -> str:
        """Give remote generators this node's IP if the router listens on a wildcard address."""
        router = self._settings.router
        is_wildcard = router.host in _WILDCARD_HOSTS and not router.advertised_host
        if not (self._use_ray_generators and is_wildcard):
            return address
        import ray

        node_ip = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call, unused-ignore]
        return join_host_port(node_ip, urlsplit(f"//{address}").port or 0)

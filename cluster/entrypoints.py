"""Runs one router or one worker in this process, until it receives a signal."""

import asyncio
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ..core.cluster_token import get_cluster_token
from ..core.handshake import Role
from ..core.settings.roles import RouterSettings, WorkerSettings
from .endpoints import Cluster
from .gc_tuning import freeze_gc_heap
from .process import run_with_signals

if TYPE_CHECKING:
    from ..engine.model_runner.factory import RunnerFactory

# By default an OpenMP thread spins for milliseconds after each operation, which starves other
# workers on the same cores and slows both down several times over.
_OPENMP_DEFAULTS = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}


def serve_worker(
    roles: Mapping[Role, WorkerSettings],
    router_address: str,
    token: str,
    runner_factory: "RunnerFactory | None" = None,
) -> None:
    """Serve `roles` until drained. SIGTERM starts a drain, and SIGINT stops immediately."""
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in _OPENMP_DEFAULTS.items():
            os.environ.setdefault(name, value)
    # OpenMP reads its environment when torch is imported.
    from .worker_process import run_worker

    run_with_signals(
        lambda shutdown_event: run_worker(
            roles, router_address, token, shutdown_event, runner_factory
        )
    )


def serve_router(
    settings: RouterSettings, primary_address: str | None, on_ready: Callable[[Cluster], None]
) -> None:
    """Run a router: a secondary one if `primary_address` is a primary router's control port."""
    from ..router.server import Router

    async def run_router(shutdown_event: asyncio.Event) -> None:
        async with Router(settings, get_cluster_token(), primary_address) as router:
            freeze_gc_heap()
            on_ready(Cluster.behind(router, settings))
            await shutdown_event.wait()

    run_with_signals(run_router)

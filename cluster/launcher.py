"""Runs a router in this process, and supervises its workers."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ..core.cluster_token import get_cluster_token
from ..core.settings.launch import ServeSettings
from ..models.hub import resolve_model
from ..router.server import Router
from .endpoints import Cluster
from .gc_tuning import freeze_gc_heap
from .launch_backend import LaunchBackend
from .local_backend import LocalBackend
from .process import run_with_signals
from .ray_session import open_ray_backend, require_ray
from .supervisor import Supervisor

logger = logging.getLogger(__name__)


def serve_cluster(settings: ServeSettings, on_ready: Callable[[Cluster], None]) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` is called once every worker has joined."""

    async def serve(shutdown_event: asyncio.Event) -> None:
        async with Router(settings.router, get_cluster_token()) as router:
            freeze_gc_heap()
            cluster = Cluster.behind(router, settings.router)
            supervisor = Supervisor(settings, backend, router)
            await supervisor.run(lambda: on_ready(cluster), shutdown_event)

    if settings.launcher.ray is not None:
        require_ray()  # Fail before the download, which can take minutes.
    logger.info("loading %s", settings.router.model)
    has_local_workers = settings.launcher.ray in (None, "local")
    model_directory = resolve_model(settings.router.model, weights=has_local_workers).absolute()
    with _open_backend(settings, model_directory) as backend:
        run_with_signals(serve)


def _open_backend(
    settings: ServeSettings, model_directory: Path
) -> AbstractContextManager[LaunchBackend]:
    if settings.launcher.ray is None:
        return nullcontext(LocalBackend(settings, model_directory))
    return open_ray_backend(settings, model_directory)

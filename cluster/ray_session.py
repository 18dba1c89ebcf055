"""Connects to a Ray cluster, or starts a private one. Ray reads its environment on import."""

import importlib.util
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import LaunchError, SettingsError
from ..core.settings.launch import ServeSettings
from .launch_backend import LaunchBackend
from .managed_process import ManagedProcess

OFFLINE_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any OS, this makes a node without an explicit address use loopback. By default it would
    # find its address by opening a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Tokens and KV never pass through Ray, which would otherwise reserve 30% of the memory.
_OBJECT_STORE_BYTES = 80 << 20


@contextmanager
def open_ray_backend(settings: ServeSettings, model_directory: Path) -> Iterator[LaunchBackend]:
    address, environment = settings.launcher.ray or "auto", {}
    with ExitStack() as stack:
        if address == "local":
            address = stack.enter_context(_start_private_ray(settings.router.start_timeout_s))
            # The private head has a temporary HOME, but the workers need the user's caches.
            environment["HOME"] = str(Path.home())
        stack.enter_context(connect_to_ray(address))
        from .ray_backend import RayBackend

        yield RayBackend(settings, model_directory, environment)


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect as a driver to the Ray cluster at `address`, of which this machine is a node."""
    if "://" in address:
        raise SettingsError(
            "ray: this command must run on a node of the Ray cluster; run it there with "
            "--ray auto, or through `ray job submit`"
        )
    _prepare_ray_import()
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        reason = " ".join(str(error).split())
        raise LaunchError(
            f"cannot join Ray at {address}; run this command on one of its nodes. Reason: {reason}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def run_ray_head(
    node_address: str, parent_directory: Path = Path("/tmp"), **resources: Any
) -> Iterator[str]:
    """Run a Ray head that makes no connections outside its cluster, and yield its address."""
    # The path must be short, because Unix socket paths have a length limit.
    with tempfile.TemporaryDirectory(prefix="ray", dir=parent_directory) as directory:
        # Without this file in HOME, a head queries the cloud metadata addresses.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.update(OFFLINE_RAY_ENVIRONMENT, HOME=directory)
        import ray

        try:
            ray.init(
                "local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.WARNING,
                object_store_memory=_OBJECT_STORE_BYTES,
                _node_ip_address=node_address,
                _temp_dir=directory,
                **resources,
            )
            yield ray.get_runtime_context().gcs_address
        finally:
            ray.shutdown()


@contextmanager
def _start_private_ray(timeout_s: float) -> Iterator[str]:
    """Run the head in a child process, which shuts Ray down even if this process is killed."""
    _prepare_ray_import()
    # Without a token, any user of this machine could run code through Ray.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with ManagedProcess("ray", {}) as head:
        reply = head.read_reply(timeout_s)
        if "address" not in reply:
            raise LaunchError(f"Ray did not start: {reply.get('error', 'no error was reported')}")
        yield reply["address"]


def require_ray() -> None:
    """Raise LaunchError unless Ray is installed."""
    if importlib.util.find_spec("ray") is not None:
        return
    if sys.version_info >= (3, 15):
        raise LaunchError(
            "--ray needs Ray, which has no build for Python 3.15; "
            "install kvbaton with its extra, ray, on Python 3.14"
        )
    raise LaunchError("--ray needs Ray; install kvbaton with its extra, ray")


def _prepare_ray_import() -> None:
    require_ray()
    for name, value in OFFLINE_RAY_ENVIRONMENT.items():
        os.environ.setdefault(name, value)

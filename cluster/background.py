"""Runs the launcher in a separate process, for `launch` and for `kvbaton serve --detach`."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from ..core.errors import LaunchError
from ..core.settings.launch import ServeSettings, load_settings
from .endpoints import Cluster
from .managed_process import SHUTDOWN_GRACE_S, ManagedProcess

logger = logging.getLogger(__name__)

# A change of the system clock shifts the creation time that psutil reports.
_CREATE_TIME_TOLERANCE_S = 60


@contextmanager
def launch(
    model: str | Path | None = None, config: str | Path | None = None, **settings: Any
) -> Iterator[Cluster]:
    """Run a cluster for the duration of a `with` block, entered once every worker has joined.

    `config` is the path of a config file. `settings` are those of `kvbaton serve`; `ctx_worker` and
    `gen_worker` take a dict of overrides. No process outlives the block, or this process.
    """
    flags = settings if model is None else {**settings, "model": str(model)}
    serve_settings = load_settings(flags, Path(config) if config else None)
    with ManagedProcess("launcher", {"settings": serve_settings}) as launcher:
        yield _wait_until_ready(launcher)


def start_detached(settings: ServeSettings) -> Cluster:
    """Start a cluster that outlives this process and its terminal, until `stop_detached`."""
    log_path = _create_state_directory() / f"{settings.router.control_port}.log"
    logger.info("starting in the background; the log is %s", log_path)
    with log_path.open("ab") as log_file:
        launcher = ManagedProcess("launcher", {"settings": settings}, log_file=log_file)
    try:
        cluster = _wait_until_ready(launcher)
        create_time = psutil.Process(cluster.pid).create_time()
        _get_pid_path(cluster.control_port).write_text(f"{cluster.pid} {create_time}")
    except BaseException:
        launcher.stop()
        raise
    launcher.detach()
    return cluster


def stop_detached(control_port: int) -> None:
    """Stop the detached cluster on this machine that listens on `control_port`."""
    launcher = _find_detached_launcher(control_port)
    if launcher is None:
        ports = sorted(int(path.stem) for path in _create_state_directory().glob("*.pid"))
        running_ports = ", ".join(str(port) for port in ports if _find_detached_launcher(port))
        hint = f"; running servers have {running_ports}" if running_ports else ""
        raise LaunchError(
            f"no detached server on this machine has control port {control_port}{hint}"
        )
    processes = [launcher, *launcher.children(recursive=True)]
    launcher.terminate()
    _, survivors = psutil.wait_procs(processes, timeout=SHUTDOWN_GRACE_S["launcher"])
    for process in survivors:
        process.kill()
    _get_pid_path(control_port).unlink()


def _create_state_directory() -> Path:
    directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "kvbaton"
    # A home directory may be shared by many machines.
    directory /= os.uname().nodename
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def _wait_until_ready(launcher: ManagedProcess) -> Cluster:
    # The launcher enforces its own timeouts, and a model download may take hours.
    reply = launcher.read_reply(timeout_s=None)
    if "url" not in reply:
        raise LaunchError(reply.get("error", "the launcher was killed before it was ready"))
    return Cluster(**reply)


def _get_pid_path(control_port: int) -> Path:
    return _create_state_directory() / f"{control_port}.pid"


def _find_detached_launcher(control_port: int) -> psutil.Process | None:
    try:
        pid, create_time = _get_pid_path(control_port).read_text().split()
        process = psutil.Process(int(pid))
        # The pid may have been reused by another process.
        time_difference_s = abs(process.create_time() - float(create_time))
        is_launcher = (
            time_difference_s < _CREATE_TIME_TOLERANCE_S and "launcher" in process.cmdline()
        )
    except (FileNotFoundError, psutil.Error):
        return None
    return process if is_launcher else None

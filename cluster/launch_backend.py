"""The interface through which the supervisor starts worker processes, locally or on Ray."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from ..core.handshake import Role
from ..core.settings.launch import ServeSettings

# The roles of one process: two if a context and a generation worker are colocated.
Roles = tuple[Role, ...]


@dataclass(frozen=True)
class WorkerProcess:
    """`host` and `pid` match the router's status. `wait` returns the exit reason."""

    host: str
    pid: int
    wait: Callable[[], Awaitable[str]]


class LaunchBackend(Protocol):
    initial_processes: list[Roles]

    def start_worker(
        self, roles: Roles, control_port: int
    ) -> AbstractAsyncContextManager[WorkerProcess]:
        """Leaving the `async with` block stops the process and releases its resources."""


def plan_processes(settings: ServeSettings, num_gpus: int) -> list[Roles]:
    """Return the roles of each process to start. By default, roles are colocated on one GPU."""
    num_ctx, num_gen = settings.launcher.ctx, settings.launcher.gen
    colocate = settings.launcher.share_process
    if colocate is None:
        device = settings.gen_worker.device
        has_one_gpu = ":" in device or (device != "cpu" and num_gpus == 1)
        colocate = num_ctx == num_gen == 1 and settings.ctx_worker.device == device and has_one_gpu
    num_pairs = min(num_ctx, num_gen) if colocate else 0
    counts: dict[Roles, int] = {
        ("ctx", "gen"): num_pairs,
        ("ctx",): num_ctx - num_pairs,
        ("gen",): num_gen - num_pairs,
    }
    return [roles for roles, count in counts.items() for _ in range(count)]

"""Keeps the target number of worker processes running: starts, restarts and replaces them."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..core.errors import LaunchError
from ..core.handshake import Role
from ..core.settings.launch import ServeSettings
from ..proto.codec import ROLE_FROM_WIRE
from ..proto.v1 import control_pb2
from .launch_backend import LaunchBackend, Roles

logger = logging.getLogger(__name__)


class RouterView(Protocol):
    """The part of a router that the supervisor reads."""

    @property
    def control_port(self) -> int: ...

    @property
    def is_healthy(self) -> bool: ...

    def get_status(self) -> control_pb2.StatusResponse: ...


@dataclass(frozen=True)
class RestartPolicy:
    poll_interval_s: float = 0.1
    initial_backoff_s: float = 0.5
    max_backoff_s: float = 30.0
    # The backoff is reset for a worker that had served for this long when it exited.
    backoff_reset_s: float = 60.0


class _ProcessId(NamedTuple):
    host: str
    pid: int


@dataclass(eq=False)
class _Replica:
    """One supervised worker, whose process is restarted whenever it exits."""

    roles: Roles
    process_id: _ProcessId | None = None
    # Expires unless the router's status keeps listing the process.
    liveness_timeout: asyncio.Timeout | None = None
    joined_at: float | None = None
    # The process is draining, and a new replica has been started to replace it.
    is_replaced: bool = False

    def __str__(self) -> str:
        name = f"the {'+'.join(self.roles)} worker"
        if self.process_id is None:
            return name
        return f"{name} (pid {self.process_id.pid} on {self.process_id.host})"


class Supervisor:
    def __init__(
        self,
        settings: ServeSettings,
        backend: LaunchBackend,
        router: RouterView,
        policy: RestartPolicy | None = None,
    ) -> None:
        self._settings = settings
        self._backend = backend
        self._router = router
        self._policy = policy or RestartPolicy()
        self._replicas: dict[_Replica, asyncio.Task[None]] = {}
        self._is_ready = False

    async def run(self, on_ready: Callable[[], None], shutdown_event: asyncio.Event) -> None:
        """Supervise until `shutdown_event` is set, and then stop all workers.

        `on_ready` is called once every initial worker has joined. Before that, a worker's failure
        raises LaunchError; afterwards it causes a restart.
        """
        try:
            async with asyncio.TaskGroup() as self._task_group:
                for roles in self._backend.initial_processes:
                    self._add_replica(roles)
                while not shutdown_event.is_set():
                    self._reconcile(self._router.get_status())
                    if not self._is_ready and self._have_all_joined() and self._router.is_healthy:
                        self._is_ready = True
                        on_ready()
                    await asyncio.sleep(self._policy.poll_interval_s)
                for task in self._replicas.values():
                    task.cancel()
        except* LaunchError as failures:
            raise failures.exceptions[0] from None

    def _have_all_joined(self) -> bool:
        return all(replica.joined_at is not None for replica in self._replicas)

    def _add_replica(self, roles: Roles) -> None:
        replica = _Replica(roles)
        self._replicas[replica] = self._task_group.create_task(self._run_replica(replica))

    async def _run_replica(self, replica: _Replica) -> None:
        policy, loop = self._policy, asyncio.get_running_loop()
        backoff_s = policy.initial_backoff_s
        while True:
            exit_reason = await self._run_process(replica)
            if replica.is_replaced:
                del self._replicas[replica]
                return
            if not self._is_ready:
                raise LaunchError(f"{replica} did not start: {exit_reason}")
            logger.warning("%s has stopped: %s", replica, exit_reason)
            joined_at, replica.joined_at = replica.joined_at, None
            if joined_at is not None and loop.time() - joined_at > policy.backoff_reset_s:
                backoff_s = policy.initial_backoff_s
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, policy.max_backoff_s)

    async def _run_process(self, replica: _Replica) -> str:
        """Start a process for `replica`, wait until it exits or hangs, and return the reason."""
        start_timeout_s = self._settings.get_worker_settings(replica.roles[-1]).start_timeout_s
        control_port = self._router.control_port
        replica.process_id = None
        try:
            async with self._backend.start_worker(replica.roles, control_port) as process:
                replica.process_id = _ProcessId(process.host, process.pid)
                logger.info("starting %s", replica)
                try:
                    async with asyncio.timeout(start_timeout_s) as replica.liveness_timeout:
                        return await process.wait()
                finally:
                    replica.liveness_timeout = None
        except LaunchError as error:
            return str(error)
        except TimeoutError:
            if replica.joined_at is None:
                return f"it had not joined after {start_timeout_s:g} s (start_timeout_s)"
            return f"it hung for {self._settings.launcher.hang_timeout_s:g} s (hang_timeout_s)"

    def _reconcile(self, status: control_pb2.StatusResponse) -> None:
        joined_roles: dict[_ProcessId | None, list[Role]] = defaultdict(list)
        for worker in status.workers:
            joined_roles[_ProcessId(worker.host, worker.pid)].append(ROLE_FROM_WIRE[worker.role])
        for replica in self._replicas:
            roles = joined_roles.pop(replica.process_id, [])
            # A colocated pair has joined once both roles have. After that, one shows liveness.
            if len(roles) >= (1 if replica.joined_at else len(replica.roles)):
                self._record_liveness(replica, tuple(roles))
        # For each role, the number of workers minus the target.
        surplus = Counter(
            role for replica in self._replicas if not replica.is_replaced for role in replica.roles
        )
        if status.HasField("target"):
            # An explicit target includes the workers that this supervisor did not start.
            surplus.update(role for roles in joined_roles.values() for role in roles)
            surplus.subtract({"ctx": status.target.ctx, "gen": status.target.gen})
        else:
            surplus.subtract(role for roles in self._backend.initial_processes for role in roles)
        self._replace_draining_workers(status, surplus)
        self._scale_to_target(surplus)

    def _replace_draining_workers(
        self, status: control_pb2.StatusResponse, surplus: Counter[Role]
    ) -> None:
        """Start replacements early: a worker that drains on SIGTERM needs a migration target."""
        draining = {(worker.host, worker.pid) for worker in status.workers if worker.load.draining}
        for replica in list(self._replicas):
            if replica.process_id not in draining or replica.is_replaced:
                continue
            if all(surplus[role] <= 0 for role in replica.roles) and surplus.total() <= 0:
                replica.is_replaced = True
                self._add_replica(replica.roles)

    def _record_liveness(self, replica: _Replica, roles: Roles) -> None:
        if replica.liveness_timeout is None or replica.liveness_timeout.expired():
            return
        now = asyncio.get_running_loop().time()
        if len(replica.roles) == 1:
            replica.roles = roles[:1]  # The router may have changed the worker's role.
        replica.joined_at = replica.joined_at or now
        replica.liveness_timeout.reschedule(now + self._settings.launcher.hang_timeout_s)

    def _scale_to_target(self, surplus: Counter[Role]) -> None:
        """Match the total count only. The router changes roles and drains joined workers."""
        while surplus.total() < 0:
            role = min(surplus, key=surplus.__getitem__)
            self._add_replica((role,))
            surplus[role] += 1
        for replica in [replica for replica in self._replicas if replica.joined_at is None]:
            if surplus.total() > 0 and all(surplus[role] > 0 for role in replica.roles):
                self._replicas.pop(replica).cancel()
                surplus.subtract(replica.roles)

"""Implements the `drain` and `scale` admin commands."""

import asyncio
import contextlib

from ...core.errors import InvalidRequestError
from ...core.handshake import Role
from ...core.settings.launch import MAX_WORKERS
from ...proto.codec import ROLE_TO_WIRE
from ...proto.v1 import control_pb2, work_pb2
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.worker_handle import WorkerHandle, format_worker_id

_ROLES: tuple[Role, Role] = ("ctx", "gen")
_POLL_INTERVAL_S = 0.02


class ScalingController:
    """Drains workers, switches their roles, and sets the target counts that a launcher maintains.

    Args:
        dispatcher: Holds the workers and `target_counts`.
        rejoin_timeout_s: How long to wait for a drained worker to register in its new role.
    """

    def __init__(self, dispatcher: Dispatcher, rejoin_timeout_s: float) -> None:
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._rejoin_timeout_s = rejoin_timeout_s
        self._scale_lock = asyncio.Lock()

    async def drain_process(self, id_or_pid: str) -> None:
        """Drain all roles of the process with this worker id or pid, and wait for the drain."""
        workers = list(self._registry.workers.values())
        instance_ids = {
            worker.instance_id
            for worker in workers
            if id_or_pid in (worker.id, str(worker.registration.pid))
        }
        if len(instance_ids) != 1:
            raise InvalidRequestError(
                "worker",
                f"{id_or_pid!r} matches {len(instance_ids)} workers; `kvbaton status` lists the "
                "worker ids",
            )
        selected = [worker for worker in workers if worker.instance_id in instance_ids]
        target = self._copy_target_counts()
        for worker in selected:
            if not worker.draining:
                setattr(target, worker.role, max(0, getattr(target, worker.role) - 1))
        self._dispatcher.target_counts = target
        await asyncio.gather(*(self._drain_worker(worker, None) for worker in selected))

    async def scale_workers(self, request: control_pb2.ScaleRequest) -> control_pb2.WorkerCounts:
        """Apply the counts that are set in `request`, and return the new target counts.

        The least loaded surplus workers switch to a role that is below its target, or else exit.
        """
        async with self._scale_lock:
            target = self._copy_target_counts()
            for role in filter(request.HasField, _ROLES):
                setattr(target, role, getattr(request, role))
            _validate_target_counts(target)
            surplus_workers: list[WorkerHandle] = []
            missing_roles: list[Role] = []
            for role in _ROLES:
                workers = self._registry.get_non_draining_workers(role)
                workers.sort(key=lambda worker: worker.num_sequences, reverse=True)
                surplus_workers += workers[getattr(target, role) :]
                missing_roles += [role] * (getattr(target, role) - len(workers))
            if any(map(self._registry.get_colocated_worker, surplus_workers)):
                raise InvalidRequestError(
                    "ctx",
                    "cannot scale down one role of a process that runs both; `kvbaton drain` "
                    "removes them together",
                )
            self._dispatcher.target_counts = target
            new_roles = [*missing_roles, *[None] * len(surplus_workers)]
            await asyncio.gather(*map(self._drain_worker, surplus_workers, new_roles))
            return target

    def _copy_target_counts(self) -> control_pb2.WorkerCounts:
        """Return a copy of the target counts, which default to the current counts."""
        counts = self._dispatcher.target_counts or control_pb2.WorkerCounts(
            ctx=len(self._registry.get_non_draining_workers("ctx")),
            gen=len(self._registry.get_non_draining_workers("gen")),
        )
        return control_pb2.WorkerCounts(ctx=counts.ctx, gen=counts.gen)

    async def _drain_worker(self, worker: WorkerHandle, new_role: Role | None) -> None:
        # The dispatcher starts migrating requests when the worker reports that it is draining.
        wire_role = ROLE_TO_WIRE[new_role] if new_role else work_pb2.ROLE_UNSPECIFIED
        worker.send_command(work_pb2.Order(leave=work_pb2.Leave(new_role=wire_role)))
        await worker.disconnected.wait()
        if new_role is None:
            return
        new_id = format_worker_id(new_role, worker.instance_id)
        # If the process exits instead of rejoining, the launcher starts a replacement.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._rejoin_timeout_s):
                while new_id not in self._registry.workers:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_INTERVAL_S)


def _validate_target_counts(target: control_pb2.WorkerCounts) -> None:
    if not 1 <= target.gen <= MAX_WORKERS:
        raise InvalidRequestError("gen", f"must be from 1 to {MAX_WORKERS}")
    if target.ctx > MAX_WORKERS:
        raise InvalidRequestError("ctx", f"must be at most {MAX_WORKERS}")

"""Serializes cluster-wide weight operations, and reconciles workers that have missed one."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from ...core.errors import KvbatonError, UnavailableError
from ...core.handshake import WeightsVersion
from ...core.settings.roles import RouterSettings
from ...proto.v1 import weights_pb2
from ...proto.v1.weights_pb2 import VisitRequest
from ..dispatch.worker_registry import WorkerRegistry
from .worker_weights_client import WorkerWeightsClient, WorkerWeightsGroup, open_weights_group

logger = logging.getLogger(__name__)

_INITIAL_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_POLL_INTERVAL_S = 0.002


class WeightsCoordinator:
    """Converges the workers in `registry` on the latest weights and on `sleep_level`."""

    def __init__(self, settings: RouterSettings, token: str, registry: WorkerRegistry) -> None:
        # Unspecified until an admin sets it, or until a sleeping worker joins a restarted router.
        self.sleep_level = weights_pb2.REST_UNSPECIFIED
        self._settings = settings
        self._token = token
        self._registry = registry
        self._operation_lock = asyncio.Lock()
        self._reconcile_task: asyncio.Task[None] | None = None
        self._last_snapshot: object = None
        self._backoff_s = _INITIAL_BACKOFF_S
        self._next_retry_time: float | None = None

    def tick(self) -> None:
        """Start reconciling if workers may have diverged. Only the primary router calls this."""
        if self._reconcile_task or self._operation_lock.locked():
            return
        workers = self._registry.workers.values()
        if self.sleep_level <= weights_pb2.REST_AWAKE and all(
            self._registry.has_current_weights(worker) and not worker.suspended
            for worker in workers
        ):
            return
        # An unchanged state is reconciled again only after a failure.
        snapshot = self.sleep_level, [(w, w.weights, w.suspended) for w in workers]
        is_retry_due = self._next_retry_time and self._next_retry_time < time.monotonic()
        if snapshot != self._last_snapshot or is_retry_due:
            self._last_snapshot, self._next_retry_time = snapshot, None
            self._reconcile_task = asyncio.create_task(self._reconcile_workers())

    async def close(self) -> None:
        if self._reconcile_task:
            self._reconcile_task.cancel()
            await asyncio.wait([self._reconcile_task])

    @contextlib.asynccontextmanager
    async def open_operation(self) -> AsyncIterator[WorkerWeightsGroup]:
        """Yield exclusive connections to all worker processes.

        A normal exit waits until the registry reflects the operation, so that the caller's next
        request or status query observes it.
        """
        settings, registry = self._settings, self._registry
        async with self._operation_lock:
            async with open_weights_group(
                registry.workers.values(), registry.peer_info, settings, self._token
            ) as group:
                yield group
            deadline = time.monotonic() + settings.peer_timeout_s
            while self._is_registry_stale(group) and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_INTERVAL_S)

    def get_latest_weights(self, clients: list[WorkerWeightsClient]) -> WeightsVersion:
        # The registry also covers workers that have disconnected, but can lag by one update.
        candidates = [self._registry.peer_info.weights, *(client.weights for client in clients)]
        return max(filter(None, candidates), key=lambda weights: weights.version)

    def _is_registry_stale(self, group: WorkerWeightsGroup) -> bool:
        expected_states = {}
        for client in group.clients:
            response = client.last_response
            is_suspended = response.damaged or response.rest != weights_pb2.REST_AWAKE
            expected_states[client.instance_id] = (client.weights, is_suspended)
        return any(
            (worker.weights, worker.suspended) != expected_states[worker.instance_id]
            for worker in self._registry.workers.values()
            if worker.instance_id in expected_states
        )

    async def _reconcile_workers(self) -> None:
        try:
            async with self.open_operation() as group:
                await self._reconcile_sleep_level(group.clients)
                await self._reconcile_weights(group.clients)
                if group.failures:
                    raise UnavailableError("; ".join(group.failures))
            self._backoff_s = _INITIAL_BACKOFF_S
        except KvbatonError as error:
            logger.warning("%s; retrying in %g s", error, self._backoff_s)
            self._next_retry_time = time.monotonic() + self._backoff_s
            self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)
        finally:
            self._reconcile_task = None

    async def _reconcile_sleep_level(self, clients: list[WorkerWeightsClient]) -> None:
        max_level = max(client.last_response.rest for client in clients)
        if not self.sleep_level and max_level != weights_pb2.REST_AWAKE:
            self.sleep_level = max_level
        level = self.sleep_level
        diverged = WorkerWeightsGroup(c for c in clients if c.last_response.rest != level)
        if level and diverged.clients:
            await diverged.broadcast(VisitRequest(suspend=weights_pb2.POLICY_RECOMPUTE))
            await diverged.broadcast(VisitRequest(rest=level))

    async def _reconcile_weights(self, clients: list[WorkerWeightsClient]) -> None:
        """Copy the latest weights to stale workers from a worker that continues to serve."""
        latest = self.get_latest_weights(clients)
        stale = WorkerWeightsGroup(client for client in clients if not client.has_weights(latest))
        # Exporting offloaded weights would reallocate GPU memory that a trainer may be using.
        if not stale.clients or self.sleep_level == weights_pb2.REST_POOL_AND_WEIGHTS:
            return
        source = next((client for client in clients if client.has_weights(latest)), None)
        if source is None:
            logger.error("no worker has weights version %d; send the weights again", latest.version)
            return
        export_request = VisitRequest(export=VisitRequest.Export())
        while (response := await source.send_request(export_request)).HasField("parcel"):
            await stale.broadcast_best_effort(VisitRequest(stage=response.parcel))
        await stale.broadcast_best_effort(VisitRequest(check=VisitRequest.Check(partial=False)))
        await stale.broadcast_best_effort(VisitRequest(suspend=weights_pb2.POLICY_RECOMPUTE))
        await stale.broadcast_best_effort(VisitRequest(write_version=latest.version))
        for client in stale.clients:
            if client.has_weights(latest):
                logger.info("%s was updated to weights version %d", client.name, latest.version)
            else:
                stale.failures.append(
                    f"{client.name}: the copied weights have fingerprint "
                    f"{client.weights.fingerprint}; expected {latest.fingerprint}"
                )
        if stale.failures:
            raise KvbatonError("; ".join(stale.failures))

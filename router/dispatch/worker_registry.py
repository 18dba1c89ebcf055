"""The set of workers that are registered with this router."""

import logging
from collections import deque
from dataclasses import replace

from ...core.errors import IncompatiblePeerError, WireError
from ...core.handshake import PeerInfo, Role
from ...proto.codec import ROLE_FROM_WIRE, decode_weights_version, require_fields
from ...proto.compatibility import validate_worker_peer
from ...proto.v1 import control_pb2, work_pb2
from .worker_handle import WorkerHandle, format_worker_id

logger = logging.getLogger(__name__)

_MAX_REJECTIONS = 16
_MAX_REJECTION_FIELD_CHARS = 1000
_REQUIRED_REGISTRATION_FIELDS = (
    "role",
    "rank_addresses",
    "max_sequence_tokens",
    "max_running_sequences",
    "max_step_tokens",
    "num_blocks",
    "heartbeat_s",
)


class WorkerRegistry:
    """Validates workers against the cluster's `peer_info`, and tracks which ones are routable.

    The first accepted worker sets `peer_info.layout`. `peer_info.weights` is the highest weights
    version that any worker has reported.
    """

    def __init__(self, peer_info: PeerInfo) -> None:
        self.peer_info = peer_info
        self.workers: dict[str, WorkerHandle] = {}
        self.rejections: deque[control_pb2.Refusal] = deque(maxlen=_MAX_REJECTIONS)
        # The minimum over all generation workers. It keeps its value when the last one disconnects,
        # so that requests can still be validated during a failover.
        self.max_model_len: int | None = None
        self._routable_workers: dict[Role, list[WorkerHandle]] = {"ctx": [], "gen": []}

    def validate_worker(self, registration: control_pb2.Introduction) -> WorkerHandle:
        """Return a handle for a compatible worker, without adding it.

        Raises:
            IncompatiblePeerError: The worker is rejected. The reason is also kept in `rejections`.
        """
        try:
            peer_info = validate_worker_peer(
                self.peer_info,
                registration.hello,
                local_name="the cluster",
                remote_name="the worker",
            )
            require_fields(registration, *_REQUIRED_REGISTRATION_FIELDS)
            if registration.role not in ROLE_FROM_WIRE:
                raise WireError(f"role {registration.role} is unknown to this router")
        except (IncompatiblePeerError, WireError) as error:
            reason = str(error)[:_MAX_REJECTION_FIELD_CHARS]
            self.rejections.append(
                control_pb2.Refusal(
                    host=registration.host[:_MAX_REJECTION_FIELD_CHARS],
                    pid=registration.pid,
                    build=registration.hello.build[:_MAX_REJECTION_FIELD_CHARS],
                    reason=reason,
                )
            )
            raise IncompatiblePeerError(reason) from None
        if self.peer_info.layout is None:
            self.peer_info = replace(self.peer_info, layout=peer_info.layout)
        return WorkerHandle(peer_info, registration)

    def add_worker(self, worker: WorkerHandle) -> None:
        self.workers[worker.id] = worker
        self._refresh_routable_workers()

    def remove_worker(self, worker: WorkerHandle) -> None:
        del self.workers[worker.id]
        self._refresh_routable_workers()

    def update_load(self, worker: WorkerHandle, load: work_pb2.Load) -> bool:
        """Apply `load` to `worker`. Return whether a queued request may have become routable."""
        previous = worker.load
        worker.update_load(load)
        state = load.draining, load.suspended, load.weights
        if state == (previous.draining, previous.suspended, previous.weights):
            return load.blocks_used < previous.blocks_used
        worker.draining |= load.draining
        worker.suspended = load.suspended
        if load.HasField("weights"):
            worker.weights = decode_weights_version(load.weights)
        self._refresh_routable_workers()
        return True

    def has_current_weights(self, worker: WorkerHandle) -> bool:
        return worker.weights == self.peer_info.weights

    def get_non_draining_workers(self, role: Role) -> list[WorkerHandle]:
        return [w for w in self.workers.values() if w.role == role and not w.draining]

    def get_routable_workers(self, role: Role) -> list[WorkerHandle]:
        """Return the workers that have the current weights and are not draining or suspended."""
        return self._routable_workers[role]

    def get_colocated_worker(self, worker: WorkerHandle) -> WorkerHandle | None:
        """Return the worker of the other role in the same process as `worker`, if there is one."""
        other_role: Role = "ctx" if worker.role == "gen" else "gen"
        return self.workers.get(format_worker_id(other_role, worker.instance_id))

    def _refresh_routable_workers(self) -> None:
        for worker in self.workers.values():
            weights = self.peer_info.weights
            if weights is None or worker.weights.version > weights.version:
                self.peer_info = replace(self.peer_info, weights=worker.weights)
        for role in self._routable_workers:
            self._routable_workers[role] = [
                worker
                for worker in self.get_non_draining_workers(role)
                if not worker.suspended and self.has_current_weights(worker)
            ]
        limits = [w.max_sequence_tokens for w in self.workers.values() if w.role == "gen"]
        if limits and self.max_model_len not in (None, min(limits)):
            logger.warning(
                "max_model_len is now %d, the minimum over all generation workers", min(limits)
            )
        self.max_model_len = min(limits, default=self.max_model_len)

"""The router's state for one connected worker."""

import asyncio
from collections import deque

from ...core.errors import WireError
from ...core.handshake import PeerInfo, Role
from ...proto.codec import ROLE_FROM_WIRE
from ...proto.v1 import control_pb2, work_pb2
from .worker_load import WorkerLoad

# Keeps a burst of long prompts below gRPC's message size limit.
_MAX_COMMAND_BATCH_BYTES = 1 << 22


def format_worker_id(role: Role, instance_id: str) -> str:
    return f"{role}-{instance_id}"


class WorkerHandle(WorkerLoad):
    """One role of one worker process, for the lifetime of its control connection.

    Args:
        peer_info: The worker's decoded handshake, which must include its KV layout and weights.
        registration: The first message of the connection, with the worker's role and limits.
    """

    def __init__(self, peer_info: PeerInfo, registration: control_pb2.Introduction) -> None:
        assert peer_info.layout is not None
        assert peer_info.weights is not None
        super().__init__(
            peer_info.layout.block_size_tokens,
            registration.max_running_sequences,
            registration.max_step_tokens,
        )
        self.role = ROLE_FROM_WIRE[registration.role]
        self.instance_id = peer_info.instance_id
        self.id = format_worker_id(self.role, self.instance_id)
        self.weights = peer_info.weights
        self.registration = registration
        self.max_sequence_tokens = registration.max_sequence_tokens
        self.draining = False
        self.suspended = registration.suspended
        # Maps the id of a worker whose KV transfers to this one failed to the end of its cooldown.
        self.unreachable_until: dict[str, float] = {}
        self.should_disconnect = asyncio.Event()
        self.disconnected = asyncio.Event()
        self._num_layer_groups = len(peer_info.layout.groups)
        self._commands: deque[work_pb2.Order] = deque()
        self._has_commands = asyncio.Event()
        self.update_load(
            work_pb2.Load(suspended=self.suspended, weights=registration.hello.weights)
        )

    def send_command(self, command: work_pb2.Order) -> None:
        """Queue `command` for the control connection, without blocking."""
        self._commands.append(command)
        self._has_commands.set()

    async def get_command_batch(self) -> work_pb2.Orders:
        """Wait for queued commands, and dequeue as many as fit in one message."""
        await self._has_commands.wait()
        batch, size_bytes = work_pb2.Orders(), 0
        while self._commands and size_bytes < _MAX_COMMAND_BATCH_BYTES:
            size_bytes += self._commands[0].ByteSize()
            batch.orders.append(self._commands.popleft())
        if not self._commands:
            self._has_commands.clear()
        return batch

    def update_load(self, load: work_pb2.Load) -> None:
        self.load = load
        num_free_blocks = self.registration.num_blocks - load.blocks_used
        self.free_tokens = num_free_blocks // self._num_layer_groups * self.block_size_tokens
        self.num_reported_sequences = load.running + load.waiting
        self.prefill_tokens_per_s = load.prefill_tokens_per_s

    def apply_cache_events(self, events: work_pb2.CacheEvents) -> None:
        self.cached_hashes.difference_update(events.evicted)
        self.cached_hashes.update(events.stored)
        if len(self.cached_hashes) > self.registration.num_blocks:
            raise WireError(
                f"CacheEvents: {len(self.cached_hashes)} blocks are cached; expected at most "
                f"num_blocks={self.registration.num_blocks}"
            )

    def get_status(self) -> control_pb2.WorkerStatus:
        registration = self.registration
        return control_pb2.WorkerStatus(
            id=self.id,
            role=registration.role,
            host=registration.host,
            pid=registration.pid,
            build=registration.hello.build,
            weight_version=self.weights.version,
            num_blocks=registration.num_blocks,
            load=self.load,
        )

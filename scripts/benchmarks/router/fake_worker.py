"""A worker without a model, which implements the control connection's wire protocol."""

import asyncio
import itertools
import random
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace

from kvbaton.core.cluster_token import get_cluster_token
from kvbaton.core.handshake import PeerInfo, Role, WeightsVersion
from kvbaton.core.layout import KVLayout, LayerGroup
from kvbaton.core.settings.base import NodeSettings
from kvbaton.proto.codec import FINISH_REASON_TO_WIRE, ROLE_TO_WIRE, encode_peer_info
from kvbaton.proto.rpc import build_token_metadata, open_channel
from kvbaton.proto.v1 import control_pb2, control_pb2_grpc, work_pb2
from kvbaton.worker.update_buffer import UpdateBuffer

WEIGHTS = WeightsVersion("fake", "float32")
LAYOUT = KVLayout((LayerGroup((0,)),), 1, 64, "float32", block_size_tokens=16)
NUM_BLOCKS = 4096
MAX_MODEL_LEN = 1 << 16
PEER_TIMEOUT_S = 60.0
# Each prefill reports cache events for a prompt of this length.
PROMPT_TOKENS = 65


def build_registration(cluster_info: PeerInfo, role: Role) -> control_pb2.Introduction:
    instance_id = secrets.token_hex(8)
    peer_info = replace(cluster_info, weights=WEIGHTS, layout=LAYOUT, instance_id=instance_id)
    return control_pb2.Introduction(
        hello=encode_peer_info(peer_info),
        role=ROLE_TO_WIRE[role],
        rank_addresses=["unused"],
        max_sequence_tokens=MAX_MODEL_LEN,
        max_running_sequences=1 << 15,
        max_step_tokens=1 << 13,
        num_blocks=NUM_BLOCKS,
        heartbeat_s=PEER_TIMEOUT_S / 4,
    )


class FakeWorker:
    """Emits a request's first token immediately, and one more at each step.

    Args:
        cluster_info: The model config and tokenizer fingerprint that the router expects.
        role: The role to register in.
        token_id: The only token that this worker generates.
        peers: All fake workers by instance id, to which this one adds itself. A KV transfer is a
            method call on a peer.
    """

    def __init__(
        self, cluster_info: PeerInfo, role: Role, token_id: int, peers: dict[str, "FakeWorker"]
    ) -> None:
        self.registered = asyncio.Event()
        self._registration = build_registration(cluster_info, role)
        self._token_id = token_id
        self._peers = peers
        self._updates = UpdateBuffer(lambda: work_pb2.Load(running=len(self._running)))
        # Both map a request id to its number of remaining tokens.
        self._waiting_for_kv: dict[int, int] = {}
        self._running: dict[int, int] = {}
        self._cached_hashes: deque[bytes] = deque()
        peers[self._registration.hello.instance_id] = self

    async def serve_router(self, control_address: str) -> None:
        settings = NodeSettings(peer_timeout_s=PEER_TIMEOUT_S)
        async with open_channel(control_address, settings) as channel:
            stub = control_pb2_grpc.ControlServiceStub(channel)
            metadata = build_token_metadata(get_cluster_token())
            async for response in stub.Join(self._stream_updates(), metadata=metadata):
                self.registered.set()
                for command in response.orders.orders:
                    self._handle_command(command)

    async def run_decode_loop(self, step_interval_s: float) -> None:
        # A random phase keeps the workers' steps from coinciding.
        start_time = time.monotonic() + random.uniform(0, step_interval_s)
        for step in itertools.count():
            await asyncio.sleep(start_time + step * step_interval_s - time.monotonic())
            for request_id in list(self._running):
                self._decode_token(request_id)

    def finish_kv_receive(self, request_id: int) -> None:
        if request_id in self._waiting_for_kv:
            self._running[request_id] = self._waiting_for_kv.pop(request_id)
            self._report_prefilled(request_id)
            self._decode_token(request_id)

    async def _stream_updates(self) -> AsyncIterator[control_pb2.JoinRequest]:
        yield control_pb2.JoinRequest(introduction=self._registration)
        while True:
            update = await self._updates.wait_for_update(self._registration.heartbeat_s)
            yield control_pb2.JoinRequest(report=update)

    def _handle_command(self, command: work_pb2.Order) -> None:
        request_id = command.request_id
        match command.WhichOneof("kind"):
            case "start":
                self._waiting_for_kv[request_id] = command.start.sampling.max_tokens
                self._updates.pending_update.leases.add(request_id=request_id, transfer_id=b"id")
                self._updates.pending_update.started.add(request_id=request_id)
            case "ship":
                self._report_prefilled(request_id)
                self._peers[command.ship.destination_id].finish_kv_receive(request_id)
            case "cancel":
                self._waiting_for_kv.pop(request_id, None)
                self._running.pop(request_id, None)

    def _report_prefilled(self, request_id: int) -> None:
        self._updates.pending_update.prefilled.add(request_id=request_id)
        for _ in range(PROMPT_TOKENS // LAYOUT.block_size_tokens):
            if len(self._cached_hashes) == NUM_BLOCKS:
                self._updates.add_cache_event(self._cached_hashes.popleft(), stored=False)
            self._cached_hashes.append(random.randbytes(8))
            self._updates.add_cache_event(self._cached_hashes[-1], stored=True)

    def _decode_token(self, request_id: int) -> None:
        self._updates.add_token(request_id, 0, self._token_id, None)
        self._running[request_id] -= 1
        if not self._running[request_id]:
            del self._running[request_id]
            reason = FINISH_REASON_TO_WIRE["length"]
            self._updates.pending_update.finished.add(request_id=request_id, reason=reason)

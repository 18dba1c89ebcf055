"""Sends and receives the KV cache blocks of one rank.

The receiving worker generates a `TransferKey` and calls `post_receive`, which creates a
`KVReceiver`. The sending worker calls `send`: a `KVSender` opens that key on a `SendConnection`,
sends frames as prefill progresses, and commits. At the other end, a `ReceiveConnection` passes the
frames to the `KVReceiver`, which validates and stores them and acknowledges the commit.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, closing

import grpc

from ..core.errors import (
    IncompatiblePeerError,
    KvbatonError,
    SettingsError,
    TransferError,
    WireError,
)
from ..core.handshake import KVEndpoint, PeerInfo, TransferKey
from ..core.layout import BlockSpan
from ..core.network import get_advertised_host, join_host_port
from ..core.settings.transfer import TransferSettings
from ..core.tasks import gather_or_cancel
from ..kernels.kv_cache import PagedKVCache
from ..proto.rpc import MethodHandler, open_server
from .context import TransceiverContext
from .copier import KVCopier
from .receive_connection import ReceiveConnection
from .receiver import KVReceiver
from .send_connection import SendConnection
from .sender import KVSender, route_heads
from .stream import SERVICE_NAME, wrap_server_call

_SHUTDOWN_REASON = "the worker is shutting down"
_SHUTDOWN_GRACE_S = 0.5
_MAX_PORT = 65535
_MAX_STATUS_DETAILS_LENGTH = 1000
_STATUS_CODES: dict[type[Exception], grpc.StatusCode] = {
    IncompatiblePeerError: grpc.StatusCode.FAILED_PRECONDITION,
    WireError: grpc.StatusCode.INVALID_ARGUMENT,
    TimeoutError: grpc.StatusCode.DEADLINE_EXCEEDED,
}

logger = logging.getLogger(__name__)


class KVTransceiver:
    """Transfers KV to and from `cache`, which holds the heads of `rank` out of `num_ranks`.

    `get_peer_info` returns the worker's current handshake data, and `token` is the cluster token.
    All methods must be called on one event loop. On a GPU, no stream may have pending work on the
    blocks that are passed in.
    """

    def __init__(
        self,
        cache: PagedKVCache,
        get_peer_info: Callable[[], PeerInfo],
        settings: TransferSettings,
        token: str,
        rank: int = 0,
        num_ranks: int = 1,
    ) -> None:
        layout = get_peer_info().layout
        assert layout is not None, "a worker's PeerInfo has a KV layout"
        self._num_kv_heads = layout.num_kv_heads
        self._rank = rank
        self._num_ranks = num_ranks
        self._context = TransceiverContext(KVCopier(cache), get_peer_info, settings, token)
        self._server: grpc.aio.Server | None = None
        self._is_closed = False
        self._receivers: dict[bytes, KVReceiver] = {}
        self._send_connections: set[SendConnection] = set()
        self._receive_connections: dict[ReceiveConnection, asyncio.Task[None]] = {}

    @property
    def bytes_sent(self) -> int:
        return self._context.bytes_sent

    @property
    def bytes_received(self) -> int:
        return self._context.bytes_received

    @property
    def num_failures(self) -> int:
        """Failed or rejected transfers in either direction, excluding locally cancelled ones."""
        return self._context.num_failures

    @property
    def transports(self) -> dict[str, str]:
        """The transport name of each established connection, by the peer's instance id."""
        connections: list[SendConnection | ReceiveConnection]
        connections = [*self._receive_connections, *self._send_connections]
        return {
            connection.peer_instance_id: connection.transport_name
            for connection in connections
            if connection.transport_name
        }

    async def start(self) -> str:
        """Start the gRPC server, and return the address that senders connect to."""
        context, settings = self._context, self._context.settings
        port = settings.transfer_port and settings.transfer_port + self._rank
        if port > _MAX_PORT:
            raise SettingsError(
                f"rank {self._rank} would listen on port {port}; lower transfer_port"
            )
        await context.copier.run(context.copier.warm_up)
        self._server, port = open_server(settings, port, context.cluster_token)
        # No deserializer: payloads are raw bytes, and a malformed message must raise WireError.
        methods: dict[str, MethodHandler] = {
            "Carry": grpc.stream_stream_rpc_method_handler(self._serve_connection)
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, methods)]
        )
        await self._server.start()
        return join_host_port(get_advertised_host(settings), port)

    async def close(self) -> None:
        """Fail all transfers, and return once none can access the cache."""
        self._is_closed = True
        for connection in self._send_connections:
            connection.close(_SHUTDOWN_REASON)
        for receiver in self._receivers.values():
            receiver.fail(_SHUTDOWN_REASON)
        for task in self._receive_connections.values():
            task.cancel()
        if self._server:
            await self._server.stop(_SHUTDOWN_GRACE_S)
        tasks = [
            *self._receive_connections.values(),
            *(connection.task for connection in self._send_connections),
            *(receiver.task for receiver in self._receivers.values()),
        ]
        if tasks:
            await asyncio.wait(tasks)
        self._context.copier.close()

    def post_receive(self, key: TransferKey, spans: list[BlockSpan]) -> asyncio.Task[None]:
        """Start to receive this rank's heads of `spans`, from senders that present `key`.

        The task succeeds only if all of them were received exactly once, verified and committed;
        otherwise it raises TransferError. It may be cancelled. Once it is done, nothing writes to
        the blocks.
        """
        if key.transfer_id in self._receivers:
            raise TransferError("a receive is already posted for this transfer id")
        receiver = KVReceiver(self._context, key, spans)
        self._receivers[key.transfer_id] = receiver
        receiver.task.add_done_callback(lambda _: self._receivers.pop(key.transfer_id))
        if self._is_closed:
            receiver.fail(_SHUTDOWN_REASON)
        return receiver.task

    async def send(
        self, key: TransferKey, endpoint: KVEndpoint, span_batches: AsyncIterator[list[BlockSpan]]
    ) -> None:
        """Send each of `span_batches` to `endpoint`, commit, and wait for the acknowledgement.

        An empty batch is a keepalive. A failure raises TransferError at once, even while the next
        batch is awaited. After this returns or raises, nothing reads the blocks.
        """
        addresses = endpoint.rank_addresses
        try:
            if self._is_closed:
                raise TransferError(_SHUTDOWN_REASON)
            if not addresses:
                raise TransferError("the destination has no rank addresses")
            routes = route_heads(self._num_kv_heads, self._rank, self._num_ranks, len(addresses))
            with ExitStack() as stack:
                senders = []
                for rank, heads in routes:
                    connection = self._get_connection(endpoint.instance_id, addresses[rank])
                    senders.append(stack.enter_context(closing(KVSender(connection, key, heads))))
                await gather_or_cancel(
                    *(sender.check_result() for sender in senders),
                    _send_and_commit(senders, span_batches),
                )
        except TransferError:
            self._context.num_failures += 1
            raise

    def _get_connection(self, instance_id: str, address: str) -> SendConnection:
        """Return the open connection to a rank, creating it if there is none."""
        for connection in self._send_connections:
            peer = connection.peer_instance_id, connection.address
            if peer == (instance_id, address) and not connection.close_reason:
                return connection
        connection = SendConnection(self._context, instance_id, address)
        self._send_connections.add(connection)
        connection.task.add_done_callback(lambda _: self._send_connections.remove(connection))
        return connection

    async def _serve_connection(
        self, _requests: object, call: grpc.aio.ServicerContext[bytes, bytes]
    ) -> None:
        connection = ReceiveConnection(self._context, wrap_server_call(call), self._receivers)
        task = self._receive_connections[connection] = asyncio.create_task(connection.run())
        task.add_done_callback(lambda _: self._receive_connections.pop(connection))
        if self._is_closed:
            task.cancel()
        try:
            await task
        except asyncio.CancelledError:
            if self._is_closed:
                await call.abort(grpc.StatusCode.UNAVAILABLE, _SHUTDOWN_REASON)
            raise
        except (EOFError, grpc.aio.BaseError):
            return
        except (KvbatonError, OSError) as error:
            # asyncio's TimeoutError is an OSError without a message.
            reason = str(error) or "timed out waiting for the sender"
            logger.warning("dropped a KV connection from %s: %r", call.peer(), reason)
            self._context.num_failures += 1
            status_code = _STATUS_CODES.get(type(error), grpc.StatusCode.ABORTED)
            await call.abort(status_code, reason[:_MAX_STATUS_DETAILS_LENGTH])


async def _send_and_commit(
    senders: list[KVSender], span_batches: AsyncIterator[list[BlockSpan]]
) -> None:
    async for spans in span_batches:
        await gather_or_cancel(*(sender.send_spans(spans) for sender in senders))
    await gather_or_cancel(*(sender.commit() for sender in senders))

"""Parallel TCP streams: each staging buffer has a socket, and a thread on each side."""

import asyncio
import contextlib
import hmac
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from torch import Tensor

from ...core.errors import TransferError
from ...core.tasks import wait_shielded
from ...proto.v1.transfer_pb2 import Answer, Offer
from .base import (
    HOST_BUFFER_BYTES,
    NUM_HOST_BUFFERS,
    TransportContext,
    TransportReceiver,
    TransportSender,
)

SIGNATURE_BYTES = 32


def compute_signature(cluster_token: str, challenge: bytes, buffer_index: int) -> bytes:
    """Return a socket's first bytes, which authenticate it and bind it to `buffer_index`."""
    return hmac.digest(cluster_token.encode(), challenge + bytes([buffer_index]), "sha256")


class _SocketPool:
    """One side's sockets, by buffer index, and the threads that block on them."""

    def __init__(self, context: TransportContext, num_buffers: int) -> None:
        context.require_plaintext("tcp")
        # Short, because behind a firewall that drops packets it delays the fallback to gRPC.
        self.connect_timeout_s = context.settings.peer_timeout_s / 4
        self.sockets: dict[int, socket.socket] = {}
        self.executor = ThreadPoolExecutor(num_buffers, "kv-tcp")
        context.cleanup.callback(self._close)

    def _close(self) -> None:
        for sock in self.sockets.values():
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # Unblocks its thread.
        self.executor.shutdown()
        for sock in self.sockets.values():
            sock.close()


class TcpSender(TransportSender):
    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self._pool = _SocketPool(context, NUM_HOST_BUFFERS)
        self.buffers = context.allocate_host_buffers(NUM_HOST_BUFFERS, HOST_BUFFER_BYTES)

    async def connect(self, address: str, answer: Answer) -> None:
        if not 0 < answer.tcp_port < 1 << 16:
            raise TransferError(f"Answer.tcp_port is {answer.tcp_port}; expected 1 to 65535")
        host = urlsplit(f"//{address}").hostname
        loop = asyncio.get_running_loop()
        await wait_shielded(
            loop.run_in_executor(self._pool.executor, self._connect_sockets, host, answer)
        )

    async def send_payload(self, buffer_index: int, num_bytes: int) -> None:
        # The result is ignored: if the send fails, the receiver closes the connection.
        payload = self.buffers[buffer_index, :num_bytes].numpy().data
        self._pool.executor.submit(self._pool.sockets[buffer_index].sendall, payload)

    def _connect_sockets(self, host: str | None, answer: Answer) -> None:
        pool, cluster_token = self._pool, self.context.cluster_token
        for buffer_index in range(NUM_HOST_BUFFERS):
            sock = socket.create_connection((host, answer.tcp_port), pool.connect_timeout_s)
            pool.sockets[buffer_index] = sock
            sock.settimeout(None)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(compute_signature(cluster_token, answer.tcp_challenge, buffer_index))


class TcpReceiver(TransportReceiver):
    """Listens on an ephemeral port, only until all of the sender's sockets have connected."""

    def __init__(self, context: TransportContext, offer: Offer) -> None:
        super().__init__(context, offer)
        self._pool = _SocketPool(context, offer.num_slots)
        self._pending_reads: dict[int, asyncio.Future[bool]] = {}
        self.buffers = context.allocate_host_buffers(offer.num_slots, offer.slot_bytes)
        host = context.settings.host
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, 0), family=family, dualstack_ipv6=host == "::")
        self._listener = context.cleanup.enter_context(listener)
        self.answer = Answer(
            tcp_port=listener.getsockname()[1], tcp_challenge=secrets.token_bytes(16)
        )

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        await wait_shielded(loop.run_in_executor(self._pool.executor, self._accept_sockets))

    async def start_receive(self, buffer_index: int, num_bytes: int) -> None:
        self._pending_reads[buffer_index] = asyncio.get_running_loop().run_in_executor(
            self._pool.executor,
            _receive_exactly,
            self._pool.sockets[buffer_index],
            self.buffers[buffer_index, :num_bytes].numpy().data,
        )

    async def wait_for_payload(self, buffer_index: int, num_bytes: int) -> Tensor:
        if not await self._pending_reads.pop(buffer_index):
            raise TransferError(f"a TCP socket closed during a payload of {num_bytes} bytes")
        return await super().wait_for_payload(buffer_index, num_bytes)

    def _accept_sockets(self) -> None:
        pool = self._pool
        deadline = time.monotonic() + self.context.settings.peer_timeout_s
        self._listener.settimeout(pool.connect_timeout_s)
        with self._listener:
            while len(pool.sockets) < len(self.buffers):
                if time.monotonic() > deadline:
                    raise TimeoutError("the sender's sockets did not connect within peer_timeout_s")
                sock, _ = self._listener.accept()
                if (buffer_index := self._authenticate_socket(sock)) is None:
                    sock.close()
                else:
                    pool.sockets[buffer_index] = sock

    def _authenticate_socket(self, sock: socket.socket) -> int | None:
        """Return the unassigned buffer index that the socket's signature matches, if any."""
        signature = bytearray(SIGNATURE_BYTES)
        sock.settimeout(self._pool.connect_timeout_s)
        _receive_exactly(sock, memoryview(signature))
        sock.settimeout(None)
        for buffer_index in range(len(self.buffers)):
            expected = compute_signature(
                self.context.cluster_token, self.answer.tcp_challenge, buffer_index
            )
            if buffer_index not in self._pool.sockets and hmac.compare_digest(signature, expected):
                return buffer_index
        return None


def _receive_exactly(sock: socket.socket, buffer: memoryview) -> bool:
    """Fill `buffer`. Returns False if the socket closes or fails first."""
    with contextlib.suppress(OSError):
        while buffer and (num_received := sock.recv_into(buffer, 0, socket.MSG_WAITALL)):
            buffer = buffer[num_received:]
    return not buffer

"""The HTTP port's listening socket and TLS context."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable

from ...core.errors import LaunchError, SettingsError
from ...core.network import join_host_port
from ...core.settings.frontend import FrontendSettings

_BACKLOG = 16384
_MAX_ACCEPTS_PER_ITERATION = 256
_ACCEPT_RETRY_DELAY_S = 0.1


class TcpListener:
    """Accepts connections in batches.

    uvloop accepts one connection per event loop iteration. Iterations are long on a busy router,
    so new clients would wait for seconds.
    """

    def __init__(
        self,
        host: str,
        port: int,
        protocol_factory: Callable[[], asyncio.Protocol],
        ssl_context: ssl.SSLContext | None,
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server(
                (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            raise LaunchError(
                f"cannot listen on {join_host_port(host, port)}: {os.strerror(error.errno or 0)}; "
                "choose another --port or --host"
            ) from None
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._protocol_factory = protocol_factory
        self._ssl_context = ssl_context
        self._loop = asyncio.get_running_loop()
        self._handshake_tasks: set[asyncio.Task[None]] = set()
        self._start_handle = self._loop.call_soon(self._start_accepting)

    def close(self) -> None:
        self._start_handle.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()
        for task in self._handshake_tasks:
            task.cancel()

    def _start_accepting(self) -> None:
        self._loop.add_reader(self._socket, self._accept_connections)

    def _accept_connections(self) -> None:
        for _ in range(_MAX_ACCEPTS_PER_ITERATION):
            try:
                connection, _address = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                # Typically EMFILE. The socket stays readable, so retrying at once would spin.
                self._loop.remove_reader(self._socket)
                self._start_handle = self._loop.call_later(
                    _ACCEPT_RETRY_DELAY_S, self._start_accepting
                )
                return
            task = asyncio.create_task(self._create_transport(connection))
            self._handshake_tasks.add(task)
            task.add_done_callback(self._handshake_tasks.discard)

    async def _create_transport(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client disconnected, or the TLS handshake failed.
            await self._loop.connect_accepted_socket(
                self._protocol_factory, connection, ssl=self._ssl_context
            )


def create_ssl_context(settings: FrontendSettings) -> ssl.SSLContext | None:
    cert_path, key_path = settings.tls_cert, settings.tls_key
    if cert_path is None and key_path is None:
        return None
    if cert_path is None or key_path is None:
        raise SettingsError("tls_cert and tls_key must be set together")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # An explicit password makes an encrypted key fail instead of prompting on the terminal.
        context.load_cert_chain(cert_path, key_path, password="")
    except OSError as error:
        raise SettingsError(
            f"cannot load tls_cert {cert_path} and tls_key {key_path}: {error}; expected a PEM "
            "certificate chain and its unencrypted key"
        ) from None
    return context

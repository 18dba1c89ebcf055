"""gRPC servers and channels for the internal ports: token, TLS and keepalive."""

import hmac
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from ..core.cluster_token import TOKEN_VARIABLE
from ..core.errors import LaunchError, SettingsError
from ..core.network import join_host_port
from ..core.settings.base import NodeSettings
from .v1 import control_pb2

MAX_MESSAGE_BYTES = 256 << 20
_TOKEN_HEADER = "authorization"

GrpcOptions = list[tuple[str, int]]
MethodHandler = Any  # grpc.RpcMethodHandler, which is generic only in the type stubs


def get_control_method_path(name: str) -> str:
    """Return the gRPC path of a ControlService method, for callers that bypass its stub."""
    return f"/{control_pb2.DESCRIPTOR.services_by_name['ControlService'].full_name}/{name}"


def build_token_metadata(token: str) -> tuple[tuple[str, str]]:
    return ((_TOKEN_HEADER, f"Bearer {token}"),)


def open_channel(address: str, settings: NodeSettings) -> grpc.aio.Channel:
    options = [
        *_build_common_options(settings),
        # A proxy from the environment must never see the token or KV.
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    if settings.cluster_tls_ca is None:
        return grpc.aio.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(read_pem(settings.cluster_tls_ca))
    return grpc.aio.secure_channel(address, credentials, options)


def open_server(settings: NodeSettings, port: int, token: str) -> tuple[grpc.aio.Server, int]:
    """Return a bound, unstarted server that rejects calls without `token`, and its port."""
    server = grpc.aio.server(
        interceptors=[_TokenInterceptor(token)], options=build_server_options(settings)
    )
    tls = (settings.cluster_tls_cert, settings.cluster_tls_key, settings.cluster_tls_ca)
    if any(tls) and not all(tls):
        raise SettingsError(
            "cluster_tls_cert, cluster_tls_key and cluster_tls_ca must be set together"
        )
    return server, bind_server(server, settings.host, port, *tls[:2])


def bind_server(
    server: grpc.aio.Server, host: str, port: int, cert: Path | None, key: Path | None
) -> int:
    """Return the bound port. TLS is used if both `cert` and `key` are given."""
    address = join_host_port(host, port)
    try:
        if cert is None or key is None:
            return server.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials([(read_pem(key), read_pem(cert))])
        return server.add_secure_port(address, credentials)
    except RuntimeError:
        tls_cause = ", or the TLS key does not match the certificate" if cert else ""
        raise LaunchError(
            f"cannot listen on {address}: the port is in use, or the host is not local{tls_cause}"
        ) from None


def build_server_options(settings: NodeSettings) -> GrpcOptions:
    return [
        *_build_common_options(settings),
        # With gRPC's default, a second server could bind the port and take some of its traffic.
        ("grpc.so_reuseport", 0),
        # Accept keepalive pings at any rate, since a peer's peer_timeout_s may be shorter.
        ("grpc.http2.max_ping_strikes", 0),
    ]


def read_pem(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None


def _build_common_options(settings: NodeSettings) -> GrpcOptions:
    timeout_ms = max(1, round(settings.peer_timeout_s * 1000))
    return [
        ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", timeout_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


class _TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = build_token_metadata(token)[0][1].encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[MethodHandler]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> MethodHandler:
        received = dict(handler_call_details.invocation_metadata).get(_TOKEN_HEADER, "")
        if hmac.compare_digest(str(received).encode(), self._expected):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_reject_unauthenticated)


async def _reject_unauthenticated(_requests: object, context: Any) -> Any:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"the cluster token is missing or wrong; give every process the same {TOKEN_VARIABLE}",
    )

"""Converts the final status of a call to a router's control port into a typed error."""

import grpc

from ..core.errors import (
    AuthenticationError,
    IncompatiblePeerError,
    KvbatonError,
    UnavailableError,
)
from ..core.handshake import PeerInfo
from .compatibility import make_handshake_error

# gRPC reports UNAVAILABLE both for a server that is still starting and for one that uses another
# protocol. Only the status details distinguish them.
_NON_GRPC_DETAILS = ("Failed parsing HTTP/2", "http1.x server", "Received http2 header")


async def convert_call_status(
    call: grpc.aio.Call, local: PeerInfo, remote_name: str
) -> KvbatonError:
    """Return the error that ended `call`. Only an UnavailableError is retryable."""
    code, details = await call.code(), await call.details() or "it closed the connection"
    if code is grpc.StatusCode.UNAUTHENTICATED:
        return AuthenticationError(f"{remote_name} rejected the connection: {details}")
    if code is grpc.StatusCode.FAILED_PRECONDITION:
        return IncompatiblePeerError(f"{remote_name} rejected the connection: {details}")
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return make_handshake_error(local, remote_name, "it does not serve this ControlService")
    if any(fragment in details for fragment in _NON_GRPC_DETAILS):
        return make_handshake_error(local, remote_name, "it is not a gRPC server")
    return UnavailableError(f"{remote_name} is unavailable: {details}")

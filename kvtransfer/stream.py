"""The gRPC stream of a KV connection, with one interface for its client and server sides.

Messages are not deserialized here, because the `grpc` transport interleaves raw payloads with them.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import grpc

from ..core.errors import WireError
from ..proto.rpc import build_token_metadata
from ..proto.v1 import transfer_pb2

SERVICE_NAME = transfer_pb2.DESCRIPTOR.services_by_name["TransferService"].full_name


class MessageStream(NamedTuple):
    read: Callable[[], Awaitable[bytes]]
    write: Callable[[bytes], Awaitable[None]]


def open_client_stream(channel: grpc.aio.Channel, cluster_token: str) -> MessageStream:
    """Start a `Carry` call. At the end of the stream, `read` raises WireError."""
    metadata = build_token_metadata(cluster_token)
    call: Any = channel.stream_stream(f"/{SERVICE_NAME}/Carry")(metadata=metadata)

    async def read() -> bytes:
        message = await call.read()
        if not isinstance(message, bytes):
            raise WireError("the receiver closed the connection")
        return message

    async def write(message: bytes) -> None:
        # A write fails only after the call has ended, and the next read raises its status.
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
            await call.write(message)

    return MessageStream(read, write)


def wrap_server_call(call: grpc.aio.ServicerContext[bytes, bytes]) -> MessageStream:
    """Adapt an incoming `Carry` call. At the end of the stream, `read` raises EOFError."""

    async def read() -> bytes:
        message: object = await call.read()
        if not isinstance(message, bytes):
            raise EOFError
        return message

    return MessageStream(read, call.write)

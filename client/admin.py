"""Administration through a router's control port."""

from collections.abc import Awaitable
from typing import Any, Self

import grpc
from google.protobuf.message import Message

from ..core.cluster_token import get_cluster_token
from ..core.errors import AuthenticationError, KvbatonError, UnavailableError
from ..core.settings.base import NodeSettings
from ..proto.codec import ROLE_FROM_WIRE
from ..proto.rpc import build_token_metadata, open_channel
from ..proto.v1 import control_pb2, control_pb2_grpc

DEFAULT_ROUTER = "127.0.0.1:50052"


class Admin:
    """Use as `async with Admin("host:50052") as admin`.

    `router` is the address of a control port. `token` defaults to this machine's cluster token.
    `settings` supplies `cluster_tls_ca` and `peer_timeout_s`.
    """

    def __init__(
        self,
        router: str = DEFAULT_ROUTER,
        token: str | None = None,
        settings: NodeSettings | None = None,
    ) -> None:
        self._router = router
        self._settings = settings or NodeSettings()
        self._metadata = build_token_metadata(token or get_cluster_token())
        self._channel = open_channel(router, self._settings)
        self._stub = control_pb2_grpc.ControlServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    async def status(self) -> dict[str, Any]:
        """Return the object that `kvbaton status --json` prints."""
        request = control_pb2.StatusRequest()
        response = await self._await_response(
            self._stub.Status(
                request, metadata=self._metadata, timeout=self._settings.peer_timeout_s
            )
        )
        status = _convert_to_dict(response)
        for worker in status["workers"]:
            worker |= worker.pop("load")
            worker["role"] = ROLE_FROM_WIRE.get(worker["role"], "unknown")
        if not response.HasField("target"):
            status["target"] = None
        return status

    async def drain(self, worker: str, timeout_s: float = 600.0) -> None:
        """Wait until `worker`, an id or a pid, has migrated its requests and disconnected."""
        request = control_pb2.DrainRequest(worker=worker)
        await self._await_response(
            self._stub.Drain(request, metadata=self._metadata, timeout=timeout_s)
        )

    async def scale(
        self, ctx: int | None = None, gen: int | None = None, timeout_s: float = 600.0
    ) -> dict[str, int]:
        """Return the new target once roles have changed and surplus workers have been drained."""
        request = control_pb2.ScaleRequest(ctx=ctx, gen=gen)
        call = self._stub.Scale(request, metadata=self._metadata, timeout=timeout_s)
        return _convert_to_dict((await self._await_response(call)).target)

    async def _await_response[ResponseT](self, call: Awaitable[ResponseT]) -> ResponseT:
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: grpc.aio.AioRpcError) -> KvbatonError:
        match error.code():
            case grpc.StatusCode.UNAUTHENTICATED:
                return AuthenticationError(error.details())
            case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.UNIMPLEMENTED:
                return UnavailableError(
                    f"cannot reach a router's control port at {self._router} ({error.details()}); "
                    "check --router, that the server is running, and --cluster-tls-ca"
                )
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return UnavailableError(
                    f"the router at {self._router} did not respond within the timeout"
                )
        return KvbatonError(error.details())


def _convert_to_dict(message: Message) -> dict[str, Any]:
    """Unlike protobuf's MessageToDict, keep zero values, and 64-bit integers as integers."""
    values = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Message):
            value = _convert_to_dict(value)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value = dict(value)
        elif field.is_repeated:
            value = [_convert_to_dict(item) if field.message_type else item for item in value]
        values[field.name] = value
    return values

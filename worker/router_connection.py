"""The control stream to one router: it receives commands and sends worker updates."""

import asyncio
import logging
from collections.abc import Callable

import grpc

from ..core.errors import UnavailableError, WireError
from ..core.tasks import gather_or_cancel
from ..proto.codec import parse_message
from ..proto.compatibility import validate_peer
from ..proto.control_errors import convert_call_status
from ..proto.rpc import build_token_metadata, get_control_method_path, open_channel
from ..proto.v1.control_pb2 import Introduction, JoinRequest, JoinResponse
from .command_handler import CommandHandler
from .runtime import WorkerRuntime
from .update_buffer import UpdateBuffer

logger = logging.getLogger(__name__)

_JoinCall = grpc.aio.StreamStreamCall[bytes, bytes]


class RouterConnection:
    """Registers `runtime` with the router at `address`, in the role of `handler_type`.

    `on_secondary_routers` is called with each list of secondary routers that this router sends.
    """

    def __init__(
        self,
        runtime: WorkerRuntime,
        handler_type: type[CommandHandler],
        address: str,
        on_secondary_routers: Callable[[list[str]], None],
    ) -> None:
        self.has_registered = False
        self._runtime = runtime
        self._handler_type = handler_type
        self._address = address
        self._router_name = f"the router at {address}"
        self._on_secondary_routers = on_secondary_routers

    async def run(self) -> None:
        """Connect and serve until the stream ends. Call it again to reconnect.

        Always raises: UnavailableError if the router is unreachable or closed the stream, and
        another KvbatonError if either side rejected the other.
        """
        runtime = self._runtime
        async with open_channel(self._address, runtime.settings) as channel:
            # No deserializer, so that a malformed response raises WireError and not a gRPC error.
            join: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
            join = channel.stream_stream(get_control_method_path("Join"))
            call = join(metadata=build_token_metadata(runtime.token))
            try:
                registration = runtime.build_registration(self._handler_type.role)
                await self._register(call, registration)
                await self._serve(call, registration.heartbeat_s)
            except (grpc.aio.BaseError, grpc.aio.AioRpcError, asyncio.InvalidStateError, EOFError):
                error = await convert_call_status(call, runtime.get_peer_info(), self._router_name)
                raise error from None
            finally:
                call.cancel()

    async def _register(self, call: _JoinCall, registration: Introduction) -> None:
        timeout_s = self._runtime.settings.peer_timeout_s
        registration.rejoining = self.has_registered
        try:
            async with asyncio.timeout(timeout_s):
                await call.write(JoinRequest(introduction=registration).SerializeToString())
                response = await _read_response(call)
        except TimeoutError:
            raise UnavailableError(
                f"{self._router_name} sent no handshake within peer_timeout_s ({timeout_s:g} s)"
            ) from None
        except WireError:
            response = JoinResponse()  # Fails validation as a wire version mismatch.
        validate_peer(
            self._runtime.get_peer_info(),
            response.hello,
            local_name="this worker",
            remote_name=self._router_name,
        )
        self.has_registered = True
        logger.info("joined %s", self._router_name)

    async def _serve(self, call: _JoinCall, heartbeat_interval_s: float) -> None:
        handler = self._handler_type(self._runtime)
        try:
            await gather_or_cancel(
                self._read_commands(call, handler),
                _write_updates(call, handler.updates, heartbeat_interval_s),
            )
        finally:
            await handler.close()

    async def _read_commands(self, call: _JoinCall, handler: CommandHandler) -> None:
        while True:
            for command in (await _read_response(call)).orders.orders:
                if command.HasField("routers"):
                    self._on_secondary_routers(list(command.routers.addresses))
                else:
                    handler.handle_command(command)


async def _write_updates(
    call: _JoinCall, updates: UpdateBuffer, heartbeat_interval_s: float
) -> None:
    updates.request_flush()
    while True:
        update = await updates.wait_for_update(heartbeat_interval_s)
        await call.write(JoinRequest(report=update).SerializeToString())


async def _read_response(call: _JoinCall) -> JoinResponse:
    data: object = await call.read()
    if not isinstance(data, bytes):
        raise EOFError
    return parse_message(JoinResponse, data)

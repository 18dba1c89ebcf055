"""Keeps a secondary router registered with the primary router."""

import asyncio
import contextlib
import logging

import grpc

from ...core.errors import KvbatonError, LaunchError, UnavailableError, WireError
from ...core.settings.roles import RouterSettings
from ...proto.codec import encode_peer_info, parse_message
from ...proto.compatibility import validate_peer
from ...proto.control_errors import convert_call_status
from ...proto.rpc import build_token_metadata, get_control_method_path, open_channel
from ...proto.v1 import control_pb2
from ..dispatch.worker_registry import WorkerRegistry

logger = logging.getLogger(__name__)

_RECONNECT_DELAY_S = 0.5


class SecondaryRouterClient:
    """Holds a `Follow` call open, so that the primary tells its workers to join this router too.

    Args:
        settings: The TLS and timeout settings.
        token: The cluster token.
        registry: Supplies this router's handshake.
        primary_address: The primary router's control address.
        control_address: The address at which workers reach this router's control port.
    """

    def __init__(
        self,
        settings: RouterSettings,
        token: str,
        registry: WorkerRegistry,
        primary_address: str,
        control_address: str,
    ) -> None:
        self._settings = settings
        self._token = token
        self._registry = registry
        self._primary_address = primary_address
        self._control_address = control_address
        self._accepted = asyncio.Event()

    async def start(self) -> asyncio.Task[None]:
        """Wait until the primary accepts this router. Cancel the returned task to unregister."""
        task = asyncio.create_task(self._run_reconnect_loop())
        accepted = asyncio.create_task(self._accepted.wait())
        timeout_s = self._settings.start_timeout_s
        try:
            await asyncio.wait([task, accepted], timeout=timeout_s, return_when="FIRST_COMPLETED")
            if task.done():
                task.result()
            if not accepted.done():
                raise LaunchError(
                    f"no router responded at {self._primary_address} within start_timeout_s "
                    f"({timeout_s:g} s)"
                )
        except BaseException:
            task.cancel()
            accepted.cancel()
            raise
        return task

    async def _run_reconnect_loop(self) -> None:
        while True:
            try:
                with contextlib.suppress(UnavailableError):
                    await self._run_follow_call()
            except KvbatonError as error:
                # A rejection is fatal only at startup; later, this router has requests to serve.
                if not self._accepted.is_set():
                    raise
                logger.warning("%s", error)
            await asyncio.sleep(_RECONNECT_DELAY_S)

    async def _run_follow_call(self) -> None:
        peer_info = self._registry.peer_info
        remote_name = f"the router at {self._primary_address}"
        request = control_pb2.FollowRequest(
            hello=encode_peer_info(peer_info), control_address=self._control_address
        )
        async with open_channel(self._primary_address, self._settings) as channel:
            method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(
                get_control_method_path("Follow")
            )
            call = method(request.SerializeToString(), metadata=build_token_metadata(self._token))
            with contextlib.suppress(grpc.aio.AioRpcError):
                async for data in call:
                    # An unparsable response is rejected as an empty handshake.
                    response = control_pb2.FollowResponse()
                    with contextlib.suppress(WireError):
                        response = parse_message(control_pb2.FollowResponse, data)
                    validate_peer(
                        peer_info, response.hello, local_name="this router", remote_name=remote_name
                    )
                    self._accepted.set()
            raise await convert_call_status(call, peer_info, remote_name)

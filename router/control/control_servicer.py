"""The `ControlService` RPCs: worker and secondary router registration, and admin commands."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc

from ...core.errors import IncompatiblePeerError, InvalidRequestError, WireError
from ...core.settings.roles import RouterSettings
from ...core.tasks import wait_for_first
from ...proto.codec import encode_peer_info, parse_message
from ...proto.compatibility import validate_peer
from ...proto.rpc import MethodHandler
from ...proto.v1 import control_pb2, work_pb2
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.worker_handle import WorkerHandle
from ..dispatch.worker_updates import handle_worker_update
from .common import RpcContext, abort_if_secondary
from .scaling_controller import ScalingController

logger = logging.getLogger(__name__)

_MAX_MISSED_HEARTBEATS = 4


class ControlServicer:
    """Connects workers to `dispatcher`. `primary_address` is set on a secondary router."""

    def __init__(
        self, settings: RouterSettings, dispatcher: Dispatcher, primary_address: str | None
    ) -> None:
        self._settings = settings
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._scaling_controller = ScalingController(dispatcher, settings.start_timeout_s)
        self._primary_address = primary_address
        self._rejoin_window_end_time = time.monotonic() + settings.rejoin_window_s
        # The number of open Follow calls by control address; a reconnect can overlap the old call.
        self._secondary_routers: Counter[str] = Counter()

    def build_rpc_handler(self) -> grpc.GenericRpcHandler:
        def build_unary_handler(method: Any, request_type: Any) -> MethodHandler:
            return grpc.unary_unary_rpc_method_handler(
                method, request_type.FromString, _serialize_message
            )

        methods: dict[str, MethodHandler] = {
            # No deserializer, so that an unparsable handshake is rejected with a specific reason.
            "Join": grpc.stream_stream_rpc_method_handler(
                self._handle_join, None, _serialize_message
            ),
            "Follow": grpc.unary_stream_rpc_method_handler(
                self._handle_follow, control_pb2.FollowRequest.FromString, _serialize_message
            ),
            "Status": build_unary_handler(self._handle_status, control_pb2.StatusRequest),
            "Drain": build_unary_handler(self._handle_drain, control_pb2.DrainRequest),
            "Scale": build_unary_handler(self._handle_scale, control_pb2.ScaleRequest),
        }
        service = control_pb2.DESCRIPTOR.services_by_name["ControlService"]
        return grpc.method_handlers_generic_handler(service.full_name, methods)

    async def _handle_join(self, _requests: object, context: RpcContext) -> None:
        """Keep a worker registered for the duration of its call."""
        worker = await self._accept_registration(context)
        self._dispatcher.add_worker(worker)
        logger.info("%s joined (pid %d)", worker.id, worker.registration.pid)
        self._send_router_addresses([worker])
        heartbeat = asyncio.Event()
        try:
            await wait_for_first(
                self._write_commands(context, worker),
                self._read_updates(context, worker, heartbeat),
                self._wait_for_heartbeat_timeout(worker, heartbeat),
                worker.should_disconnect.wait(),
            )
        except WireError as error:
            logger.warning("%s sent an invalid update: %r", worker.id, str(error))
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except (EOFError, grpc.aio.BaseError):
            pass
        finally:
            level = logging.INFO if worker.should_disconnect.is_set() else logging.WARNING
            logger.log(level, "%s disconnected (pid %d)", worker.id, worker.registration.pid)
            self._dispatcher.remove_worker(worker)

    async def _accept_registration(self, context: RpcContext) -> WorkerHandle:
        try:
            async with asyncio.timeout(self._settings.peer_timeout_s):
                registration = (await _read_join_request(context)).introduction
        except (WireError, EOFError, TimeoutError):
            registration = control_pb2.Introduction()  # Rejected below, with the reason recorded.
        if not registration.rejoining:
            # After a router restart, the existing workers determine the cluster's weights.
            await asyncio.sleep(max(0, self._rejoin_window_end_time - time.monotonic()))
        try:
            return self._registry.validate_worker(registration)
        except IncompatiblePeerError as error:
            logger.warning("rejected a worker (pid %d): %r", registration.pid, str(error))
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _write_commands(self, context: RpcContext, worker: WorkerHandle) -> None:
        handshake = encode_peer_info(self._registry.peer_info)
        await context.write(control_pb2.JoinResponse(hello=handshake))
        while True:
            await context.write(control_pb2.JoinResponse(orders=await worker.get_command_batch()))

    async def _read_updates(
        self, context: RpcContext, worker: WorkerHandle, heartbeat: asyncio.Event
    ) -> None:
        while True:
            request = await _read_join_request(context)
            heartbeat.set()
            if request.HasField("report") and not worker.disconnected.is_set():
                handle_worker_update(self._dispatcher, worker, request.report)

    async def _wait_for_heartbeat_timeout(
        self, worker: WorkerHandle, heartbeat: asyncio.Event
    ) -> None:
        # Counts intervals instead of elapsed time, so that a stall of this router's event loop
        # does not time out healthy workers.
        interval_s = max(
            worker.registration.heartbeat_s, self._settings.peer_timeout_s / _MAX_MISSED_HEARTBEATS
        )
        num_missed = 0
        while num_missed < _MAX_MISSED_HEARTBEATS:
            heartbeat.clear()
            await asyncio.sleep(interval_s)
            num_missed = 0 if heartbeat.is_set() else num_missed + 1
        logger.warning("%s sent no heartbeat for %.1f s", worker.id, num_missed * interval_s)

    async def _handle_follow(
        self, request: control_pb2.FollowRequest, context: RpcContext
    ) -> AsyncIterator[control_pb2.FollowResponse]:
        """Advertise a secondary router to all workers for the duration of its call."""
        await abort_if_secondary(context, self._primary_address)
        peer_info = self._registry.peer_info
        try:
            validate_peer(
                peer_info, request.hello, local_name="the cluster", remote_name="the new router"
            )
        except IncompatiblePeerError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self._secondary_routers[request.control_address] += 1
        self._send_router_addresses(self._registry.workers.values())
        try:
            yield control_pb2.FollowResponse(hello=encode_peer_info(peer_info))
            # gRPC cancels this handler when the call ends or its keepalive times out.
            await asyncio.Future()
        finally:
            self._secondary_routers -= Counter([request.control_address])
            self._send_router_addresses(self._registry.workers.values())

    def _send_router_addresses(self, workers: Iterable[WorkerHandle]) -> None:
        for worker in workers:
            routers = work_pb2.Routers(addresses=self._secondary_routers)
            worker.send_command(work_pb2.Order(routers=routers))

    async def _handle_status(
        self, _request: object, _context: RpcContext
    ) -> control_pb2.StatusResponse:
        return self._dispatcher.get_status()

    async def _handle_drain(
        self, request: control_pb2.DrainRequest, context: RpcContext
    ) -> control_pb2.DrainResponse:
        await abort_if_secondary(context, self._primary_address)
        try:
            await self._scaling_controller.drain_process(request.worker)
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return control_pb2.DrainResponse()

    async def _handle_scale(
        self, request: control_pb2.ScaleRequest, context: RpcContext
    ) -> control_pb2.ScaleResponse:
        await abort_if_secondary(context, self._primary_address)
        try:
            target_counts = await self._scaling_controller.scale_workers(request)
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return control_pb2.ScaleResponse(target=target_counts)


def _serialize_message(message: Any) -> bytes:
    data: bytes = message.SerializeToString()
    return data


async def _read_join_request(context: RpcContext) -> control_pb2.JoinRequest:
    data = await context.read()
    if not isinstance(data, bytes):
        raise EOFError
    return parse_message(control_pb2.JoinRequest, data)

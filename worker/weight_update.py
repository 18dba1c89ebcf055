"""The gRPC service through which the primary router updates or exports weights and sets sleep."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import grpc
from torch import Tensor

from ..core.errors import CheckpointError, WireError, sanitize_error
from ..core.handshake import PeerInfo
from ..core.network import get_advertised_host, join_host_port
from ..core.settings.roles import WorkerSettings
from ..core.tasks import wait_shielded
from ..engine.engine import Engine
from ..engine.executor import Executor
from ..proto.codec import encode_peer_info, encode_weights_version
from ..proto.compatibility import validate_peer
from ..proto.rpc import open_server
from ..proto.v1 import weights_pb2_grpc
from ..proto.v1.weights_pb2 import (
    REST_AWAKE,
    REST_POOL,
    REST_POOL_AND_WEIGHTS,
    Rest,
    VisitRequest,
    VisitResponse,
)
from ..proto.weights_codec import POLICY_FROM_WIRE, SuspendPolicy, encode_weight_batches
from .weight_staging import WeightStagingArea

_SLEEP_LEVELS = (REST_AWAKE, REST_POOL, REST_POOL_AND_WEIGHTS)


class SuspendableWorker(Protocol):
    """The part of `WorkerRuntime` that weight updates use."""

    is_suspended: bool

    def get_peer_info(self) -> PeerInfo: ...

    async def suspend(self, policy: SuspendPolicy) -> None: ...

    def resume(self) -> None: ...

    def notify_routers(self) -> None: ...


@dataclass
class _WeightsStatus:
    """The state that persists across streams."""

    sleep_level: Rest.ValueType = REST_AWAKE
    # An update failed partway through its writes, so the fingerprint does not match the weights.
    is_corrupt: bool = False


class WeightUpdateServicer(weights_pb2_grpc.WorkerWeightsServiceServicer):
    """Serves one stream at a time. Calls to `executor` run on the device thread of `engine`."""

    def __init__(self, worker: SuspendableWorker, executor: Executor, engine: Engine) -> None:
        self._worker = worker
        self._executor = executor
        self._engine = engine
        self._status = _WeightsStatus()
        self._stream_lock = asyncio.Lock()

    async def start(self, settings: WorkerSettings, cluster_token: str) -> str:
        """Start the server on an ephemeral port, and return its address."""
        self._server, port = open_server(settings, 0, cluster_token)
        weights_pb2_grpc.add_WorkerWeightsServiceServicer_to_server(self, self._server)
        await self._server.start()
        return join_host_port(get_advertised_host(settings), port)

    async def close(self) -> None:
        await self._server.stop(None)

    async def Visit(  # type: ignore[override]
        self, requests: AsyncIterator[VisitRequest], call: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        async with self._stream_lock:
            stream = _WeightUpdateStream(self._worker, self._executor, self._engine, self._status)
            try:
                async for request in requests:
                    await call.write(await stream.handle_request(request))
            finally:
                await stream.close()


class _WeightUpdateStream:
    """The state of one `Visit` call. An update is staged, validated, and written once suspended."""

    def __init__(
        self, worker: SuspendableWorker, executor: Executor, engine: Engine, status: _WeightsStatus
    ) -> None:
        self._worker = worker
        self._executor = executor
        self._engine = engine
        self._status = status
        self._staging_area = WeightStagingArea(executor.model)
        self._validated_update: dict[str, Tensor] | Path | None = None
        self._is_partial_update = False
        self._export_batches = encode_weight_batches(executor.export_weights())
        self._has_handshake = False
        # This stream has suspended the worker, so no step or transfer is in flight.
        self._is_idle = False

    async def handle_request(self, request: VisitRequest) -> VisitResponse:
        response = VisitResponse()
        try:
            await self._dispatch_request(request, response)
        except Exception as error:  # The router must be told of any failure, such as CUDA OOM.
            operation = f"the command {request.WhichOneof('kind')!r}"
            response.error = str(sanitize_error(error, operation))
        response.weights.CopyFrom(encode_weights_version(self._executor.model.weights_version))
        response.rest, response.damaged = self._status.sleep_level, self._status.is_corrupt
        return response

    async def close(self) -> None:
        """Drop the staged update, and resume the worker unless it is asleep or corrupt."""
        status = self._status
        if self._worker.is_suspended and status.sleep_level == REST_AWAKE and not status.is_corrupt:
            self._worker.resume()
        # The weights version may have changed even if the worker stays suspended.
        self._worker.notify_routers()
        await _run_in_thread(self._release_staged_update)

    async def _dispatch_request(self, request: VisitRequest, response: VisitResponse) -> None:
        match request.WhichOneof("kind"):
            case "hello":
                local_info = self._worker.get_peer_info()
                validate_peer(
                    replace(local_info, weights=None),
                    request.hello,
                    local_name="this worker",
                    remote_name="the router",
                )
                response.hello.CopyFrom(encode_peer_info(local_info))
                self._has_handshake = True
            case _ if not self._has_handshake:
                raise WireError("the first VisitRequest must set hello")
            case "stage":
                self._validated_update = None
                await _run_in_thread(lambda: self._staging_area.add_batch(request.stage))
            case "check":
                partial = request.check.partial
                self._validated_update = await _run_in_thread(
                    lambda: self._staging_area.validate_update(partial=partial)
                )
                self._is_partial_update = partial
            case "export" if not self._status.is_corrupt:
                if batch := await self._run_on_device(lambda: next(self._export_batches, None)):
                    response.parcel.CopyFrom(batch)
            case "suspend" if request.suspend in POLICY_FROM_WIRE:
                await self._worker.suspend(POLICY_FROM_WIRE[request.suspend])
                self._is_idle = True
            case "write_version" if self._is_idle:
                await self._run_on_device(lambda: self._write_update(request.write_version))
            case "renumber_version" if self._is_idle:
                model, version = self._executor.model, request.renumber_version
                model.weights_version = replace(model.weights_version, version=version)
            case "rest" if self._is_idle and request.rest in _SLEEP_LEVELS:
                await self._run_on_device(lambda: self._set_sleep_level(request.rest))
            case kind:
                raise WireError(f"the command {kind!r} is unknown, or invalid in the current state")

    def _write_update(self, version: int) -> None:
        status, was_corrupt = self._status, self._status.is_corrupt
        if self._validated_update is None:
            raise WireError("write_version requires a validated update")
        if was_corrupt and self._is_partial_update:
            raise WireError("this worker's weights are corrupt, and require a complete update")
        self._executor.restore_weights()
        try:
            status.is_corrupt = True
            self._executor.update_weights(self._validated_update, version)
            status.is_corrupt = False
        except CheckpointError:  # The directory changed after validation; nothing was written.
            status.is_corrupt = was_corrupt
            raise
        finally:
            if status.sleep_level == REST_POOL_AND_WEIGHTS:
                self._executor.sleep(offload_weights=True)

    def _set_sleep_level(self, level: Rest.ValueType) -> None:
        # A failed transition can leave memory unmapped, so the deeper level applies until it ends.
        self._status.sleep_level = max(self._status.sleep_level, level)
        if level == REST_AWAKE:
            self._executor.wake_up()
        elif level == REST_POOL_AND_WEIGHTS:
            self._executor.sleep(offload_weights=True)
        else:
            self._executor.restore_weights()
            self._executor.sleep(offload_weights=False)
        self._status.sleep_level = level

    def _release_staged_update(self) -> None:
        self._validated_update = None  # Unmapping a large file is too slow for the event loop.
        self._staging_area.close()

    async def _run_on_device[T](self, function: Callable[[], T]) -> T:
        return await wait_shielded(self._engine.run_on_device(function))


async def _run_in_thread[T](function: Callable[[], T]) -> T:
    return await wait_shielded(asyncio.get_running_loop().run_in_executor(None, function))

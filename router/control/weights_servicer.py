"""The `WeightsService` RPCs: cluster-wide weight updates and sleep.

An update is a two-phase commit. Every worker first stages and validates it while still serving.
The workers are then suspended to write it, and that phase completes even if the caller disconnects.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator

import grpc

from ...core.errors import KvbatonError, UnavailableError, WireError
from ...core.handshake import WeightsVersion
from ...core.settings.roles import RouterSettings
from ...core.tasks import wait_shielded
from ...proto.codec import encode_weights_version
from ...proto.rpc import MethodHandler
from ...proto.v1 import weights_pb2
from ...proto.v1.weights_pb2 import (
    SetRestRequest,
    SetRestResponse,
    UpdateCommit,
    UpdateRequest,
    UpdateResponse,
    VisitRequest,
)
from .common import RpcContext, abort_if_secondary
from .weights_coordinator import WeightsCoordinator
from .worker_weights_client import WorkerWeightsGroup

logger = logging.getLogger(__name__)

# gRPC drops a status whose details exceed 8 KiB.
_MAX_ERROR_CHARS = 2000


class WeightsServicer:
    """Runs operations through `coordinator`. `primary_address` is set on a secondary router."""

    def __init__(
        self, settings: RouterSettings, coordinator: WeightsCoordinator, primary_address: str | None
    ) -> None:
        self._settings = settings
        self._coordinator = coordinator
        self._primary_address = primary_address

    def build_rpc_handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, MethodHandler] = {
            "Update": grpc.stream_stream_rpc_method_handler(
                self._handle_update, UpdateRequest.FromString, UpdateResponse.SerializeToString
            ),
            "SetRest": grpc.unary_unary_rpc_method_handler(
                self._handle_set_sleep_level,
                SetRestRequest.FromString,
                SetRestResponse.SerializeToString,
            ),
        }
        service = weights_pb2.DESCRIPTOR.services_by_name["WeightsService"]
        return grpc.method_handlers_generic_handler(service.full_name, methods)

    async def _handle_update(self, _requests: object, context: RpcContext) -> None:
        async with self._open_operation(context) as group:
            try:
                commit = await self._stage_update(context, group)
                await group.broadcast(VisitRequest(suspend=commit.policy))
            except KvbatonError as error:
                raise KvbatonError(f"nothing was changed: {error}") from None
            weights = await wait_shielded(asyncio.create_task(self._commit_update(group)))
        await context.write(
            UpdateResponse(weights=encode_weights_version(weights), failures=group.failures)
        )

    async def _stage_update(self, context: RpcContext, group: WorkerWeightsGroup) -> UpdateCommit:
        """Forward the caller's weight batches to `group`, and have each worker validate them."""
        request = await self._read_update_request(context)
        while request.HasField("parcel"):
            next_request = asyncio.create_task(self._read_update_request(context))
            try:
                await group.broadcast(VisitRequest(stage=request.parcel))
            finally:
                # Also awaited on an error: gRPC can lose a status that races with a client write.
                request = await next_request
        is_partial = request.commit.partial
        if is_partial:
            # Stale workers are skipped here, and reconciled afterwards.
            latest = self._coordinator.get_latest_weights(group.clients)
            group.clients = [client for client in group.clients if client.has_weights(latest)]
            if not group.clients:
                raise KvbatonError(
                    f"a partial update requires a worker with weights version {latest.version}, "
                    "but none has it; send all tensors"
                )
        await group.broadcast(VisitRequest(check=VisitRequest.Check(partial=is_partial)))
        return request.commit

    async def _read_update_request(self, context: RpcContext) -> UpdateRequest:
        request = None
        with contextlib.suppress(TimeoutError, grpc.aio.BaseError):
            async with asyncio.timeout(self._settings.start_timeout_s):
                # Flow control: the client sends one request per empty response.
                await context.write(UpdateResponse())
                request = await context.read()
        if not isinstance(request, UpdateRequest) or not request.WhichOneof("kind"):
            raise WireError("the update stream ended or timed out before its commit")
        return request

    async def _commit_update(self, group: WorkerWeightsGroup) -> WeightsVersion:
        """Write the staged update, and keep the workers with the most common fingerprint."""
        version = self._coordinator.get_latest_weights(group.clients).version + 1
        try:
            await group.broadcast_best_effort(VisitRequest(write_version=version))
        except UnavailableError as error:
            raise KvbatonError(
                f"the update failed on every worker; send a full update: {error}"
            ) from None
        fingerprint_counts = Counter(client.weights.fingerprint for client in group.clients)
        if len(fingerprint_counts) > 1:
            [(expected, _)] = fingerprint_counts.most_common(1)
            for client in list(group.clients):
                if (actual := client.weights.fingerprint) != expected:
                    reason = f"{client.name}: its fingerprint is {actual}; expected {expected}"
                    group.remove_client(client, reason)
            # A router keeps the first fingerprint that it sees for a version, which may have come
            # from a removed worker. A higher version number overrides it.
            await group.broadcast_best_effort(VisitRequest(renumber_version=version + 1))
        weights = group.clients[0].weights
        logger.info("the weights are now version %d (%s)", weights.version, weights.fingerprint)
        return weights

    async def _handle_set_sleep_level(
        self, request: SetRestRequest, context: RpcContext
    ) -> SetRestResponse:
        level = request.rest
        async with self._open_operation(context) as group:
            if level == weights_pb2.REST_UNSPECIFIED or level not in weights_pb2.Rest.values():
                raise WireError(f"sleep level {level} is unknown to this router")
            # Waking a worker that is already awake must not interrupt its requests.
            affected = WorkerWeightsGroup(
                client
                for client in group.clients
                if not client.last_response.rest == level == weights_pb2.REST_AWAKE
            )
            if affected.clients:
                await affected.broadcast(VisitRequest(suspend=request.policy))
            self._coordinator.sleep_level = level
            if affected.clients:
                await affected.broadcast(VisitRequest(rest=level))
            if failures := group.failures + affected.failures:
                raise UnavailableError("; ".join(failures))
        return SetRestResponse()

    @contextlib.asynccontextmanager
    async def _open_operation(self, context: RpcContext) -> AsyncIterator[WorkerWeightsGroup]:
        """Open a coordinator operation, and abort the RPC with any KvbatonError that it raises."""
        await abort_if_secondary(context, self._primary_address)
        try:
            async with self._coordinator.open_operation() as group:
                yield group
        except KvbatonError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:_MAX_ERROR_CHARS])

"""Clients of `WorkerWeightsService`: for one worker process, and for a group in lockstep."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace

import grpc

from ...core.errors import KvbatonError, UnavailableError
from ...core.handshake import PeerInfo, WeightsVersion
from ...core.settings.roles import RouterSettings
from ...core.tasks import wait_shielded
from ...proto.codec import decode_weights_version, encode_peer_info
from ...proto.compatibility import validate_worker_peer
from ...proto.rpc import build_token_metadata, open_channel
from ...proto.v1.weights_pb2 import VisitRequest, VisitResponse
from ...proto.v1.weights_pb2_grpc import WorkerWeightsServiceStub
from ..dispatch.worker_handle import WorkerHandle


class WorkerWeightsClient:
    """One open `Visit` call. `last_response` has the worker's weights version and sleep level."""

    def __init__(self, worker: WorkerHandle, settings: RouterSettings, token: str) -> None:
        self.instance_id = worker.instance_id
        self.name = f"{worker.id} (pid {worker.registration.pid})"
        self.last_response = VisitResponse()
        self._settings = settings
        self._channel = open_channel(worker.registration.weights_address, settings)
        stub = WorkerWeightsServiceStub(self._channel)
        self._call = stub.Visit(metadata=build_token_metadata(token))

    @property
    def weights(self) -> WeightsVersion:
        return decode_weights_version(self.last_response.weights)

    def has_weights(self, weights: WeightsVersion) -> bool:
        """Return whether the worker has `weights`, with no partially written update."""
        return self.weights == weights and not self.last_response.damaged

    async def send_request(self, request: VisitRequest) -> VisitResponse:
        """Send `request` and return the worker's response.

        Raises:
            UnavailableError: The connection was lost.
            KvbatonError: The request failed or timed out.
        """
        timeout_s = self._settings.start_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                await self._call.write(request)
                response = await self._call.read()
        except TimeoutError:
            raise KvbatonError(
                f"{self.name}: {request.WhichOneof('kind')} took longer than start_timeout_s "
                f"({timeout_s:g} s)"
            ) from None
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            response = None
        if not isinstance(response, VisitResponse):
            raise UnavailableError(f"{self.name}: connection lost ({await self._call.details()})")
        self.last_response = response
        if response.error:
            raise KvbatonError(f"{self.name}: {response.error}")
        return response

    async def close(self) -> None:
        """End the call, and wait until the worker has released any mapped trainer memory."""
        try:
            with contextlib.suppress(TimeoutError, grpc.aio.AioRpcError):
                async with asyncio.timeout(self._settings.peer_timeout_s):
                    if not self._call.done():
                        await self._call.done_writing()
                        await self._call.code()
        finally:
            self._call.cancel()
            await self._channel.close()


class WorkerWeightsGroup:
    """Broadcasts requests to `clients`. The reason for each removed client is kept in `failures`.

    A broadcast raises UnavailableError if no client remains.
    """

    def __init__(self, clients: Iterable[WorkerWeightsClient]) -> None:
        self.clients = list(clients)
        self.failures: list[str] = []

    async def broadcast(self, request: VisitRequest) -> None:
        """Remove the workers that have disconnected, and raise any other worker's error."""
        await self._broadcast(request, tolerated_error=UnavailableError)

    async def broadcast_best_effort(self, request: VisitRequest) -> None:
        """Remove every worker that fails `request`."""
        await self._broadcast(request, tolerated_error=KvbatonError)

    def remove_client(self, client: WorkerWeightsClient, reason: str) -> None:
        self.clients.remove(client)
        self.failures.append(reason)

    async def _broadcast(self, request: VisitRequest, tolerated_error: type[KvbatonError]) -> None:
        clients = list(self.clients)
        results = await asyncio.gather(
            *(client.send_request(request) for client in clients), return_exceptions=True
        )
        for client, result in zip(clients, results, strict=True):
            if isinstance(result, tolerated_error):
                self.remove_client(client, str(result))
            elif isinstance(result, BaseException):
                raise result
        if not self.clients:
            raise UnavailableError("; ".join(self.failures) or "no worker has joined")


@contextlib.asynccontextmanager
async def open_weights_group(
    workers: Iterable[WorkerHandle], peer_info: PeerInfo, settings: RouterSettings, token: str
) -> AsyncIterator[WorkerWeightsGroup]:
    """Connect once to each process among `workers`, and validate it against `peer_info`.

    The handshake omits the weights, which are allowed to differ here.
    """
    worker_by_process = {worker.instance_id: worker for worker in workers}
    clients = [WorkerWeightsClient(w, settings, token) for w in worker_by_process.values()]
    group, local_info = WorkerWeightsGroup(clients), replace(peer_info, weights=None)
    try:
        await group.broadcast(VisitRequest(hello=encode_peer_info(local_info)))
        for client in group.clients:
            handshake = client.last_response.hello
            validate_worker_peer(
                local_info, handshake, local_name="the cluster", remote_name=client.name
            )
        yield group
    finally:
        # A worker serves one call at a time, so a leaked call would block all later ones.
        await wait_shielded(asyncio.gather(*(client.close() for client in clients)))

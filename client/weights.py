"""Weight updates, sleep and wake, through a router's control port."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core.errors import InvalidRequestError, KvbatonError
from ..proto.v1 import weights_pb2 as pb
from ..proto.v1.weights_pb2_grpc import WeightsServiceStub
from ..proto.weights_codec import POLICY_TO_WIRE, SuspendPolicy, TorchTensor, encode_weight_batches
from .admin import Admin

DEFAULT_TIMEOUT_S = 3600.0

# A checkpoint directory, a state dict, or (name, tensor) pairs, which may be generated lazily.
WeightSource = (
    str | os.PathLike[str] | Mapping[str, TorchTensor] | Iterable[tuple[str, TorchTensor]]
)


class PartialUpdateError(KvbatonError):
    """The cluster serves the new `version`, but the workers in `failures` have not loaded it."""

    def __init__(self, version: int, failures: list[str]) -> None:
        super().__init__(
            f"version {version} is being served, but these workers get no traffic until they have "
            f"copied it from another worker: {'; '.join(failures)}"
        )
        self.version = version
        self.failures = failures


class WeightsAdmin(Admin):
    """`running` selects whether running requests finish, abort, or recompute their KV."""

    async def update_weights(
        self,
        source: WeightSource,
        *,
        running: SuspendPolicy = "finish",
        partial: bool = False,
        cuda_ipc: bool = False,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> int:
        """Return the new version. With `partial`, omitted tensors keep their values.

        With `cuda_ipc` the workers read the tensors in place, so do not modify them meanwhile.
        """
        commit = pb.UpdateCommit(policy=_encode_policy(running), partial=partial)
        with _open_weight_batches(source, cuda_ipc) as batches:
            stub = WeightsServiceStub(self._channel)
            call: Any = stub.Update(metadata=self._metadata, timeout=timeout_s)
            try:
                for batch in batches:
                    await self._await_response(_send_request(call, pb.UpdateRequest(parcel=batch)))
                await self._await_response(_send_request(call, pb.UpdateRequest(commit=commit)))
                response: pb.UpdateResponse = await self._await_response(call.read())
            finally:
                call.cancel()
        if response.failures:
            raise PartialUpdateError(response.weights.version, list(response.failures))
        return response.weights.version

    async def sleep(
        self,
        *,
        weights: bool = False,
        running: SuspendPolicy = "finish",
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        """Free the KV cache and, with `weights`, offload the weights. Requests wait for `wake`."""
        level = pb.REST_POOL_AND_WEIGHTS if weights else pb.REST_POOL
        await self._set_sleep_level(level, running, timeout_s)

    async def wake(self, *, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        await self._set_sleep_level(pb.REST_AWAKE, "finish", timeout_s)

    async def _set_sleep_level(
        self, level: pb.Rest.ValueType, running: SuspendPolicy, timeout_s: float
    ) -> None:
        request = pb.SetRestRequest(rest=level, policy=_encode_policy(running))
        stub = WeightsServiceStub(self._channel)
        await self._await_response(
            stub.SetRest(request, metadata=self._metadata, timeout=timeout_s)
        )


async def _send_request(call: Any, request: pb.UpdateRequest) -> None:
    await call.read()  # The router sends an empty response when it is ready for a request.
    # If the call has ended, the next read raises its error.
    with contextlib.suppress(asyncio.InvalidStateError):
        await call.write(request)


def _encode_policy(running: SuspendPolicy) -> pb.Policy.ValueType:
    if running not in POLICY_TO_WIRE:
        raise InvalidRequestError("running", f"must be one of {', '.join(POLICY_TO_WIRE)}")
    return POLICY_TO_WIRE[running]


@contextlib.contextmanager
def _open_weight_batches(source: WeightSource, cuda_ipc: bool) -> Iterator[Iterable[pb.Parcel]]:
    if isinstance(source, str | os.PathLike):
        if cuda_ipc:
            raise InvalidRequestError("cuda_ipc", "requires tensors, not a directory")
        yield [pb.Parcel(folder=str(Path(source).expanduser().absolute()))]
    elif cuda_ipc:
        from .weights_ipc import export_tensors

        # These references keep the tensors alive while the workers read them.
        tensors = [
            (name, tensor.detach().contiguous()) for name, tensor in _iter_named_tensors(source)
        ]
        yield [export_tensors(tensors)]
    else:
        yield encode_weight_batches(_iter_named_tensors(source))


def _iter_named_tensors(
    source: Mapping[str, TorchTensor] | Iterable[tuple[str, TorchTensor]],
) -> Iterator[tuple[str, TorchTensor]]:
    for name, tensor in source.items() if isinstance(source, Mapping) else source:
        if hasattr(tensor, "full_tensor"):
            raise InvalidRequestError(name, "is sharded; send its full_tensor()")
        if not hasattr(tensor, "detach") or tensor.is_meta:
            raise InvalidRequestError(name, "must be a torch tensor with values, not a meta tensor")
        yield name, tensor

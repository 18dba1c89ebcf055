"""The blocking client, which is thread-safe."""

import contextlib
import queue
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import grpc

from ..core.reply import ModelInfo, Reply
from ..core.sampling import SamplingConfig
from ..proto.public_codec import decode_model_info, decode_reply
from ..proto.v1.inference_pb2 import GetModelInfoRequest
from ..proto.v1.inference_pb2_grpc import InferenceServiceStub
from . import common
from .common import BatchSampling, PromptLike, convert_rpc_errors


class ReplyStream(contextlib.AbstractContextManager["ReplyStream"]):
    """Iterates over the deltas of a reply. Leaving its `with` block cancels the request."""

    def __init__(self, call: Any, target: str) -> None:
        self._call = call
        self._target = target
        self._cancelled = False

    def cancel(self) -> None:
        """Cancel the request, which ends the iteration. Thread-safe."""
        self._cancelled = True
        self._call.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply:
        with convert_rpc_errors(self._target):
            try:
                return decode_reply(next(self._call))
            except grpc.RpcError:
                if not self._cancelled:
                    raise
        raise StopIteration

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client(contextlib.AbstractContextManager["Client"]):
    """A client of the public gRPC port at `target`.

    `api_key` defaults to KVBATON_API_KEY. `tls` is True to trust the default CAs, or the path of a
    CA certificate in PEM format.
    """

    def __init__(
        self,
        target: str = common.DEFAULT_TARGET,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        self._target = target
        self._metadata = common.build_api_key_metadata(api_key)
        self._channel = (
            grpc.secure_channel(
                target, common.build_channel_credentials(tls), common.CHANNEL_OPTIONS
            )
            if tls
            else grpc.insecure_channel(target, common.CHANNEL_OPTIONS)
        )
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self,
        prompt: PromptLike,
        sampling: SamplingConfig | None = None,
        *,
        timeout_s: float | None = None,
    ) -> Reply:
        request = common.build_request(prompt, sampling)
        with convert_rpc_errors(self._target):
            return decode_reply(self._stub.Generate(request, timeout_s, self._metadata))

    def stream(
        self,
        prompt: PromptLike,
        sampling: SamplingConfig | None = None,
        *,
        timeout_s: float | None = None,
    ) -> ReplyStream:
        request = common.build_request(prompt, sampling)
        call = self._stub.GenerateStream(request, timeout_s, self._metadata)
        return ReplyStream(call, self._target)

    def generate_batch(
        self,
        prompts: Sequence[PromptLike],
        sampling: BatchSampling = None,
        *,
        timeout_s: float | None = None,
    ) -> list[Reply]:
        """Run `prompts` concurrently, and return replies in order. A failure cancels the rest."""
        deadline = common.Deadline(timeout_s)
        started: list[Any] = []
        completed: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with convert_rpc_errors(self._target), contextlib.ExitStack() as cleanup:
            for request in common.build_batch(prompts, sampling):
                if len(started) >= common.BATCH_CONCURRENCY:
                    completed.get().result()
                call = self._stub.Generate.future(request, deadline.remaining_s, self._metadata)
                cleanup.callback(call.cancel)
                call.add_done_callback(completed.put)
                started.append(call)
            for _ in started[: common.BATCH_CONCURRENCY]:
                completed.get().result()
            return [decode_reply(call.result()) for call in started]

    def model_info(self, *, timeout_s: float | None = 30) -> ModelInfo:
        with convert_rpc_errors(self._target):
            message = self._stub.GetModelInfo(GetModelInfoRequest(), timeout_s, self._metadata)
        return decode_model_info(message)

    def close(self) -> None:
        """Cancel the calls in flight and close the connection."""
        self._channel.close()

    def __exit__(self, *_: object) -> None:
        self.close()

"""The asyncio client. Cancelling a task cancels its call."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import grpc

from ..core.reply import ModelInfo, Reply
from ..core.sampling import SamplingConfig
from ..core.tasks import gather_or_cancel
from ..proto.public_codec import decode_model_info, decode_reply
from ..proto.v1.inference_pb2 import GenerateRequest, GetModelInfoRequest
from ..proto.v1.inference_pb2_grpc import InferenceServiceStub
from . import common
from .common import BatchSampling, PromptLike, convert_rpc_errors


class AsyncReplyStream(contextlib.AbstractAsyncContextManager["AsyncReplyStream"]):
    """Iterates over the deltas of a reply. Leaving its `async with` block cancels the request."""

    def __init__(self, call: Any, target: str) -> None:
        self._call = call
        self._target = target

    def cancel(self) -> None:
        """Cancel the request, which ends the iteration."""
        self._call.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Reply:
        try:
            with convert_rpc_errors(self._target):
                message = await self._call.read()
        except asyncio.CancelledError:
            # gRPC also raises this for a cancelled call. Propagate only the task's cancellation.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise StopAsyncIteration from None
        if message is grpc.aio.EOF:
            raise StopAsyncIteration
        return decode_reply(message)

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # A loop that breaks out of the stream must not leave the server generating.
        with contextlib.suppress(RuntimeError):
            self.cancel()


class AsyncClient(contextlib.AbstractAsyncContextManager["AsyncClient"]):
    """The asyncio counterpart of Client. Create and use it within one event loop."""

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
            grpc.aio.secure_channel(
                target, common.build_channel_credentials(tls), common.CHANNEL_OPTIONS
            )
            if tls
            else grpc.aio.insecure_channel(target, common.CHANNEL_OPTIONS)
        )
        self._stub = InferenceServiceStub(self._channel)

    async def generate(
        self,
        prompt: PromptLike,
        sampling: SamplingConfig | None = None,
        *,
        timeout_s: float | None = None,
    ) -> Reply:
        return await self._generate(common.build_request(prompt, sampling), timeout_s)

    def stream(
        self,
        prompt: PromptLike,
        sampling: SamplingConfig | None = None,
        *,
        timeout_s: float | None = None,
    ) -> AsyncReplyStream:
        request = common.build_request(prompt, sampling)
        call = self._stub.GenerateStream(request, timeout=timeout_s, metadata=self._metadata)
        return AsyncReplyStream(call, self._target)

    async def generate_batch(
        self,
        prompts: Sequence[PromptLike],
        sampling: BatchSampling = None,
        *,
        timeout_s: float | None = None,
    ) -> list[Reply]:
        """Run `prompts` concurrently, and return replies in order. A failure cancels the rest."""
        deadline = common.Deadline(timeout_s)
        semaphore = asyncio.Semaphore(common.BATCH_CONCURRENCY)

        async def send_request(request: GenerateRequest) -> Reply:
            async with semaphore:
                return await self._generate(request, deadline.remaining_s)

        return await gather_or_cancel(*map(send_request, common.build_batch(prompts, sampling)))

    async def model_info(self, *, timeout_s: float | None = 30) -> ModelInfo:
        with convert_rpc_errors(self._target):
            message = await self._stub.GetModelInfo(
                GetModelInfoRequest(), timeout=timeout_s, metadata=self._metadata
            )
        return decode_model_info(message)

    async def close(self) -> None:
        """Cancel the calls in flight and close the connection."""
        await self._channel.close()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _generate(self, request: GenerateRequest, timeout_s: float | None) -> Reply:
        with convert_rpc_errors(self._target):
            message = await self._stub.Generate(request, timeout=timeout_s, metadata=self._metadata)
        return decode_reply(message)

"""The load client for kvbaton's gRPC API."""

from functools import partial
from typing import Any

from ...client.aio import AsyncClient
from ...core.sampling import SamplingConfig
from ..results.records import RequestRecord
from .base_client import ElapsedTime, LoadClient, PreparedRequest
from .endpoint import ServerEndpoint


class GrpcLoadClient(LoadClient):
    def __init__(self, endpoint: ServerEndpoint) -> None:
        self._client = AsyncClient(endpoint.address, api_key=endpoint.api_key, tls=endpoint.tls)

    async def close(self) -> None:
        await self._client.close()

    async def get_model_name(self) -> str:
        return (await self._client.model_info()).model

    def prepare_request(self, prompt: Any, options: dict[str, Any]) -> PreparedRequest:
        return partial(self._send_request, prompt, options)

    async def _send_request(
        self,
        prompt: Any,
        options: dict[str, Any],
        record: RequestRecord,
        get_elapsed_s: ElapsedTime,
    ) -> None:
        async with self._client.stream(prompt, SamplingConfig.parse(options)) as replies:
            async for reply in replies:
                if any(output.token_ids and not output.index for output in reply.outputs):
                    record.arrivals_s.append(get_elapsed_s())
                if reply.usage:
                    record.prompt_tokens = reply.usage.prompt_tokens
                    record.output_tokens = reply.usage.completion_tokens
                    record.cached_tokens = reply.usage.cached_tokens
                if reply.times:
                    record.stages_s = vars(reply.times)

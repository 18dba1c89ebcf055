"""The load client for any OpenAI-compatible server."""

import json
from collections.abc import AsyncIterator
from dataclasses import fields
from functools import partial
from typing import Any

import aiohttp

from ...client.common import build_api_key_metadata
from ...core.errors import GenerationError
from ...core.request import StageTimes
from ..results.records import MAX_ERROR_CHARS, RequestRecord
from .base_client import ElapsedTime, LoadClient, PreparedRequest
from .endpoint import ServerEndpoint

_MAX_EVENT_BYTES = 1 << 24
_STAGE_NAMES = [stage.name for stage in fields(StageTimes)]
_DELTA_CONTENT_KEYS = ("content", "reasoning_content", "reasoning", "tool_calls")


class HttpStatusError(GenerationError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"HTTP {status}: {body.decode(errors='replace')}")
        self.status = status


class HttpLoadClient(LoadClient):
    def __init__(self, endpoint: ServerEndpoint, *, keep_alive: bool) -> None:
        self._endpoint = endpoint
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive),
            timeout=aiohttp.ClientTimeout(),
            headers={
                "Content-Type": "application/json",
                "Accept-Encoding": "identity",
                **dict(build_api_key_metadata(endpoint.api_key)),
            },
        )

    async def close(self) -> None:
        await self._session.close()

    async def get_model_name(self) -> str | None:
        url = f"{self._endpoint.address}/models"
        async with self._session.get(url, allow_redirects=False) as response:
            try:
                return str((await response.json(content_type=None))["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                return None

    def prepare_request(self, prompt: Any, options: dict[str, Any]) -> PreparedRequest:
        body = {**options, "stream": True, "stream_options": {"include_usage": True}}
        if num_choices := body.pop("num_return_sequences", None):
            body["n"] = num_choices
        if self._endpoint.model:
            body["model"] = self._endpoint.model
        is_chat = isinstance(prompt[0], dict)
        if is_chat and "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        body["messages" if is_chat else "prompt"] = prompt
        url = self._endpoint.address + ("/chat/completions" if is_chat else "/completions")
        return partial(self._send_request, url, json.dumps(body, separators=(",", ":")).encode())

    async def _send_request(
        self, url: str, body: bytes, record: RequestRecord, get_elapsed_s: ElapsedTime
    ) -> None:
        is_complete, usage_event = False, {}
        async with self._session.post(url, data=body, allow_redirects=False) as response:
            if response.status != 200:
                raise HttpStatusError(response.status, await response.content.read(MAX_ERROR_CHARS))
            async for arrival_s, data in _iter_sse_data(response.content, get_elapsed_s):
                if data == b"[DONE]":
                    is_complete = True
                    continue
                event = json.loads(data)
                if event.get("error"):
                    raise GenerationError(f"error event: {event['error']}")
                for choice in event.get("choices") or ():
                    is_complete = is_complete or bool(choice.get("finish_reason"))
                    if _has_tokens(choice):
                        record.output_tokens += 1
                        if not choice.get("index"):
                            record.arrivals_s.append(arrival_s)
                if event.get("usage"):
                    usage_event = event
        if not is_complete:
            raise GenerationError("the response is not an event stream, or has no finish_reason")
        if usage_event:
            _record_usage(usage_event, record)


async def _iter_sse_data(
    content: aiohttp.StreamReader, get_elapsed_s: ElapsedTime
) -> AsyncIterator[tuple[float, bytes]]:
    """Yield the arrival time and the payload of each `data:` line."""
    partial_line = b""
    async for chunk in content.iter_any():
        arrival_s = get_elapsed_s()
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        if len(partial_line) > _MAX_EVENT_BYTES:
            raise GenerationError(f"an event exceeds {_MAX_EVENT_BYTES} bytes")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield arrival_s, data


def _has_tokens(choice: dict[str, Any]) -> bool:
    """A token can decode to empty text, so only an empty role or finish event has no token."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(map(delta.get, _DELTA_CONTENT_KEYS)):
        return True
    return not (choice.get("finish_reason") or delta.get("role"))


def _record_usage(event: dict[str, Any], record: RequestRecord) -> None:
    usage, timings = event["usage"], event.get("timings") or {}
    token_counts = (
        usage.get("prompt_tokens") or 0,
        usage.get("completion_tokens") or record.output_tokens,
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
    )
    stages_s = {name: float(timings[name]) for name in _STAGE_NAMES if name in timings}
    if not all(0 <= value < 2**31 for value in (*token_counts, *stages_s.values())):
        raise GenerationError("usage or timings has a value outside [0, 2**31)")
    record.prompt_tokens, record.output_tokens, record.cached_tokens = map(int, token_counts)
    record.stages_s = stages_s

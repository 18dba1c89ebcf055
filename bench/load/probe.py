"""Detects a server's model name and accepted request format with one-token requests."""

import asyncio
import itertools
import os
from typing import get_args

import aiohttp

from ...core.errors import AuthenticationError, UnavailableError
from ...core.settings.frontend import API_KEY_VARIABLE
from ..workload.settings import MIN_TOKEN_ID
from .clients import REQUEST_ERRORS, open_load_client
from .endpoint import PromptFormat, ServerEndpoint
from .http_client import HttpStatusError
from .settings import ClientSettings

_PROBE_TIMEOUT_S = 30.0
_AUTHENTICATION_STATUSES = (401, 403)
_UNSUPPORTED_FORMAT_STATUSES = (400, 404, 405, 422, 501)


def probe_endpoint(endpoint: ServerEndpoint, settings: ClientSettings) -> ServerEndpoint:
    """Return `endpoint` with its model, API key and request format filled in.

    If the server rejects every format, the first is returned, so that the run records the errors.
    """
    endpoint = endpoint._replace(api_key=os.environ.get(API_KEY_VARIABLE, ""))
    prompt_formats: tuple[PromptFormat, ...] = (
        get_args(PromptFormat) if settings.prompts_as == "auto" else (settings.prompts_as,)
    )
    extension_modes = (True, False) if settings.extensions is None else (settings.extensions,)
    timeout_s = min(_PROBE_TIMEOUT_S, settings.request_timeout_s)

    async def select_format() -> ServerEndpoint:
        served_model = await _fetch_model_name(endpoint)
        model = endpoint.model or served_model
        candidates = [
            endpoint._replace(model=model, prompt_format=prompt_format, use_extensions=extensions)
            for prompt_format, extensions in itertools.product(prompt_formats, extension_modes)
        ]
        for candidate in candidates:
            if await _is_format_accepted(candidate, timeout_s):
                return candidate
        return candidates[0]

    return asyncio.run(select_format())


async def _fetch_model_name(endpoint: ServerEndpoint) -> str | None:
    try:
        async with open_load_client(endpoint) as client, asyncio.timeout(_PROBE_TIMEOUT_S):
            return await client.get_model_name()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UnavailableError(
            f"no HTTP server responds at {endpoint.address} ({str(error)[:200] or 'timed out'}); "
            "check --url, and that the server is ready"
        ) from None


async def _is_format_accepted(endpoint: ServerEndpoint, timeout_s: float) -> bool:
    prompt = endpoint.format_token_ids([MIN_TOKEN_ID] * 2)
    options = endpoint.build_options({}, max_tokens=1, cache_salt="probe")
    async with open_load_client(endpoint) as client:
        try:
            await asyncio.wait_for(client.measure_request(prompt, options), timeout_s)
        except HttpStatusError as error:
            if error.status in _AUTHENTICATION_STATUSES:
                raise AuthenticationError(
                    f"{endpoint.address} returned HTTP {error.status}; set {API_KEY_VARIABLE}"
                ) from None
            return error.status not in _UNSUPPORTED_FORMAT_STATUSES
        except REQUEST_ERRORS:
            return True  # Not a format error: the run records such failures per request.
    return True

"""The address of a server under test, and the request format that it accepts."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from ...core.errors import SettingsError
from ..workload.requests import convert_ids_to_words

PromptFormat = Literal["ids", "text", "chat"]


class ServerEndpoint(NamedTuple):
    """A server to send requests to.

    Attributes:
        address: The base URL of an OpenAI-compatible API, or the HOST:PORT of a gRPC server.
        model: The `model` field of HTTP requests.
        prompt_format: How prompts are encoded.
        use_extensions: Whether to send the non-OpenAI fields `ignore_eos` and `cache_salt`.
        tls: Whether a gRPC channel uses TLS.
        api_key: If empty, KVBATON_API_KEY is used.
    """

    address: str
    model: str | None = None
    prompt_format: PromptFormat = "ids"
    use_extensions: bool = True
    tls: bool = False
    api_key: str = ""

    @property
    def is_http(self) -> bool:
        return self.address.startswith(("http://", "https://"))

    def format_token_ids(self, token_ids: list[int]) -> Any:
        """Convert a synthetic prompt to `prompt_format`."""
        if self.prompt_format == "ids":
            return token_ids
        return self.format_prompt(convert_ids_to_words(token_ids))

    def format_prompt(self, prompt: Any) -> Any:
        """Wrap text in a user message if `prompt_format` is "chat"."""
        if self.prompt_format == "chat" and isinstance(prompt, str):
            return [{"role": "user", "content": prompt}]
        return prompt

    def build_options(
        self, sampling: Mapping[str, Any], max_tokens: int, cache_salt: str
    ) -> dict[str, Any]:
        """`ignore_eos` fixes the output length; `cache_salt` prevents cache hits across runs."""
        extensions = {"ignore_eos": True, "cache_salt": cache_salt} if self.use_extensions else {}
        return {**sampling, "max_tokens": max_tokens, **extensions}


def normalize_base_url(url: str) -> str:
    """Return the API's base URL. `url` is a server's root, its base URL or a completions route."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.username or parts.password or parts.query:
        raise SettingsError(
            "--url must have the form http://127.0.0.1:8000; pass an API key in KVBATON_API_KEY"
        )
    path, had_route = re.subn(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    is_base_path = had_route or re.search(r"/v\d", path)
    return f"{parts.scheme}://{parts.netloc}{path if is_base_path else f'{path}/v1'}"

"""Channel options, request encoding and error conversion, shared by Client and AsyncClient."""

import contextlib
import operator
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc

from ..core import errors
from ..core.chat import Chat, Prompt
from ..core.sampling import SamplingConfig
from ..core.settings.frontend import API_KEY_VARIABLE
from ..proto import public_codec
from ..proto.rpc import read_pem
from ..proto.v1.inference_pb2 import GenerateRequest

DEFAULT_TARGET = "127.0.0.1:50051"
# Enough to fill a large server's batch, and far below the default max_queued_requests.
BATCH_CONCURRENCY = 1024
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A call without a deadline still fails if the server becomes unreachable.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]

# Text to continue, token ids, messages in OpenAI's format, or a Chat with tools.
PromptLike = str | Sequence[int] | Sequence[Mapping[str, Any]] | Chat
# One config for all prompts, or one per prompt.
BatchSampling = SamplingConfig | Sequence[SamplingConfig] | None


class DeadlineError(errors.KvbatonError, TimeoutError):
    """The call took longer than its `timeout_s`; the server has cancelled the request."""


def build_channel_credentials(tls: bool | str | Path) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(None if isinstance(tls, bool) else read_pem(Path(tls)))


def build_api_key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or os.environ.get(API_KEY_VARIABLE, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise errors.AuthenticationError("an API key must be printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


def build_request(prompt: PromptLike, sampling: SamplingConfig | None) -> GenerateRequest:
    try:
        return public_codec.encode_request(_normalize_prompt(prompt), sampling or SamplingConfig())
    except (TypeError, ValueError) as error:
        problem = f"must be valid text, token ids or chat messages ({error})"
        raise errors.InvalidRequestError("prompt", problem) from None


def build_batch(prompts: Sequence[PromptLike], sampling: BatchSampling) -> list[GenerateRequest]:
    return list(map(build_request, prompts, broadcast_sampling(prompts, sampling)))


def broadcast_sampling(
    prompts: Sequence[object], sampling: BatchSampling
) -> Sequence[SamplingConfig]:
    """Return one config per prompt."""
    if isinstance(prompts, str):
        raise errors.InvalidRequestError("prompts", "must be a list of prompts, not one string")
    if not isinstance(sampling, Sequence):
        return [sampling or SamplingConfig()] * len(prompts)
    if len(sampling) != len(prompts):
        problem = (
            f"has {len(sampling)} configs for {len(prompts)} prompts; pass 1 or {len(prompts)}"
        )
        raise errors.InvalidRequestError("sampling", problem)
    return sampling


class Deadline:
    """One timeout for all the calls of a batch."""

    def __init__(self, timeout_s: float | None) -> None:
        self._expires_at = None if timeout_s is None else time.monotonic() + timeout_s

    @property
    def remaining_s(self) -> float | None:
        return None if self._expires_at is None else self._expires_at - time.monotonic()


@contextlib.contextmanager
def convert_rpc_errors(target: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as rpc_error:
        raise _convert_rpc_error(rpc_error, target) from None


def _normalize_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, str | Chat):
        return prompt
    if any(isinstance(item, Mapping) for item in prompt[:1]):
        return Chat.parse({"messages": prompt})
    return [operator.index(token_id) for token_id in prompt]


def _convert_rpc_error(rpc_error: Any, target: str) -> errors.KvbatonError:
    details = rpc_error.details() or rpc_error.code().name
    match rpc_error.code():
        case grpc.StatusCode.INVALID_ARGUMENT:
            field, _, problem = details.partition(": ")
            return errors.InvalidRequestError(field, problem)
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            metadata = dict(tuple(rpc_error.trailing_metadata() or ()))
            retry_after_ms = metadata.get(public_codec.RETRY_AFTER_HEADER)
            if retry_after_ms is None:  # gRPC itself rejected an oversized message.
                return errors.InvalidRequestError("request", details)
            return errors.OverloadedError(details, int(retry_after_ms) / 1000)
        case grpc.StatusCode.UNAUTHENTICATED:
            return errors.AuthenticationError(details)
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineError(f"{target} did not finish within the timeout")
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.UNIMPLEMENTED:
            return errors.UnavailableError(
                f"{target} cannot serve: {details}; check that it is a ready router's gRPC port"
            )
    return errors.GenerationError(details)

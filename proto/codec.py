"""Converts between protobuf messages and core types. Malformed input raises WireError."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, get_args

from google.protobuf.message import DecodeError, Message

from ..core.errors import WireError
from ..core.handshake import PeerInfo, Role, WeightsVersion
from ..core.layout import KVLayout, LayerGroup, TokenRange
from ..core.reply import OutputFinishReason
from ..core.request import FinishReason, TokenizedRequest, TokenLogprob
from ..core.sampling import SamplingConfig
from .v1 import hello_pb2, sampling_pb2, work_pb2

ROLE_TO_WIRE: dict[Role, work_pb2.Role.ValueType] = {
    "ctx": work_pb2.ROLE_CTX,
    "gen": work_pb2.ROLE_GEN,
}
ROLE_FROM_WIRE = {number: role for role, number in ROLE_TO_WIRE.items()}
FINISH_REASON_TO_WIRE: dict[OutputFinishReason, sampling_pb2.FinishReason.ValueType] = {
    "stop": sampling_pb2.FINISH_REASON_STOP,
    "length": sampling_pb2.FINISH_REASON_LENGTH,
    "tool_calls": sampling_pb2.FINISH_REASON_TOOL_CALLS,
}
FINISH_REASON_FROM_WIRE = {number: reason for reason, number in FINISH_REASON_TO_WIRE.items()}
# Tool calls are parsed by the router, so a worker never reports that reason.
WORKER_FINISH_REASON_FROM_WIRE: dict[sampling_pb2.FinishReason.ValueType, FinishReason] = {
    FINISH_REASON_TO_WIRE[reason]: reason for reason in get_args(FinishReason)
}


def parse_message[M: Message](message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise WireError(
            f"cannot parse {len(data)} bytes as {message_type.DESCRIPTOR.full_name}"
        ) from None


def require_fields(message: Message, *names: str) -> None:
    """Raise WireError unless all of `names` are set: protobuf reads unset fields as zero."""
    present = {field.name for field, _ in message.ListFields()}
    for name in names:
        if name not in present:
            raise WireError(f"{message.DESCRIPTOR.name}.{name} is missing")


def encode_peer_info(peer_info: PeerInfo) -> hello_pb2.Hello:
    return hello_pb2.Hello(
        wire_version=peer_info.wire_version,
        instance_id=peer_info.instance_id,
        build=peer_info.package_version,
        offered_features=sorted(peer_info.offered_features),
        required_features=sorted(peer_info.required_features),
        model_config=peer_info.model_config,
        tokenizer_fingerprint=peer_info.tokenizer_fingerprint,
        weights=encode_weights_version(peer_info.weights) if peer_info.weights else None,
        kv_layout=_encode_layout(peer_info.layout) if peer_info.layout else None,
    )


def decode_peer_info(message: hello_pb2.Hello) -> PeerInfo:
    require_fields(message, "wire_version", "instance_id", "model_config", "tokenizer_fingerprint")
    return PeerInfo(
        wire_version=message.wire_version,
        instance_id=message.instance_id,
        package_version=message.build,
        offered_features=frozenset(message.offered_features),
        required_features=frozenset(message.required_features),
        model_config=dict(message.model_config),
        tokenizer_fingerprint=message.tokenizer_fingerprint,
        weights=decode_weights_version(message.weights) if message.HasField("weights") else None,
        layout=_decode_layout(message.kv_layout) if message.HasField("kv_layout") else None,
    )


def encode_weights_version(weights: WeightsVersion) -> hello_pb2.Weights:
    return hello_pb2.Weights(
        fingerprint=weights.fingerprint, dtype=weights.dtype, version=weights.version
    )


def decode_weights_version(message: hello_pb2.Weights) -> WeightsVersion:
    require_fields(message, "fingerprint", "dtype", "version")
    return WeightsVersion(message.fingerprint, message.dtype, message.version)


def _encode_layout(layout: KVLayout) -> hello_pb2.KVLayout:
    return hello_pb2.KVLayout(
        groups=[
            hello_pb2.LayerGroup(layers=group.layers, window_tokens=group.window_tokens or 0)
            for group in layout.groups
        ],
        num_kv_heads=layout.num_kv_heads,
        head_dim=layout.head_dim,
        dtype=layout.dtype,
        block_size_tokens=layout.block_size_tokens,
    )


def _decode_layout(message: hello_pb2.KVLayout) -> KVLayout:
    require_fields(message, "groups", "num_kv_heads", "head_dim", "dtype", "block_size_tokens")
    for group in message.groups:
        require_fields(group, "layers", "window_tokens")
    if not message.block_size_tokens:
        raise WireError("KVLayout.block_size_tokens is 0; expected at least 1")
    return KVLayout(
        groups=tuple(
            LayerGroup(tuple(group.layers), group.window_tokens or None) for group in message.groups
        ),
        num_kv_heads=message.num_kv_heads,
        head_dim=message.head_dim,
        dtype=message.dtype,
        block_size_tokens=message.block_size_tokens,
    )


def encode_token_range(tokens: TokenRange) -> hello_pb2.TokenRange:
    return hello_pb2.TokenRange(group=tokens.group, start=tokens.start, end=tokens.end)


def decode_token_range(message: hello_pb2.TokenRange) -> TokenRange:
    if message.start >= message.end:
        raise WireError(f"token range {message.start} to {message.end} is empty")
    return TokenRange(message.group, message.start, message.end)


def encode_sampling(sampling: SamplingConfig) -> sampling_pb2.SamplingConfig:
    return sampling_pb2.SamplingConfig(**sampling.model_dump(exclude_unset=True))


def decode_sampling(message: sampling_pb2.SamplingConfig) -> SamplingConfig:
    """Raises InvalidRequestError, not WireError, because the values come from a user."""
    fields: dict[str, Any] = {}
    for field, value in message.ListFields():
        if field.message_type:
            fields[field.name] = dict(value)
        else:
            fields[field.name] = tuple(value) if field.is_repeated else value
    return SamplingConfig.parse(fields)


def encode_tokenized_request(request: TokenizedRequest) -> work_pb2.Start:
    return work_pb2.Start(
        prompt=request.prompt,
        sampling=encode_sampling(request.sampling),
        banned_sequences=[sampling_pb2.TokenIds(ids=ids) for ids in request.banned_sequences],
        grammar=request.grammar,
    )


def decode_tokenized_request(message: work_pb2.Start) -> TokenizedRequest:
    require_fields(message, "prompt", "sampling")
    require_fields(message.sampling, "max_tokens", "seed")
    for banned in message.banned_sequences:
        require_fields(banned, "ids")
    return TokenizedRequest(
        prompt=list(message.prompt),
        sampling=decode_sampling(message.sampling),
        banned_sequences=tuple(tuple(banned.ids) for banned in message.banned_sequences),
        grammar=message.grammar,
    )


def encode_logprobs(entries: Iterable[TokenLogprob]) -> sampling_pb2.Logprobs:
    entries = list(entries)
    return sampling_pb2.Logprobs(
        logprobs=[entry.logprob for entry in entries],
        top_counts=[len(entry.top) for entry in entries],
        top_token_ids=[token for entry in entries for token, _ in entry.top],
        top_logprobs=[logprob for entry in entries for _, logprob in entry.top],
    )


def decode_logprobs(message: sampling_pb2.Logprobs) -> list[TokenLogprob]:
    if len(message.logprobs) != len(message.top_counts) or not (
        sum(message.top_counts) == len(message.top_token_ids) == len(message.top_logprobs)
    ):
        raise WireError("the arrays of Logprobs have inconsistent lengths")
    top = zip(message.top_token_ids, message.top_logprobs, strict=True)
    return [
        TokenLogprob(logprob, tuple(islice(top, count)))
        for logprob, count in zip(message.logprobs, message.top_counts, strict=True)
    ]

"""Validates a peer's handshake message against this process's."""

from collections.abc import Iterator
from typing import NamedTuple

from ..core.errors import IncompatiblePeerError, WireError
from ..core.handshake import PeerInfo
from .codec import decode_peer_info
from .v1 import hello_pb2

_WIRE_VERSION_HINT = "run kvbaton versions with the same wire version"
_CHECKPOINT_HINT = "start both from the same checkpoint"


class _FieldComparison(NamedTuple):
    field: str
    local: object
    remote: object
    hint: str = _CHECKPOINT_HINT


def validate_peer(
    local: PeerInfo, message: hello_pb2.Hello, *, local_name: str, remote_name: str
) -> PeerInfo:
    """Decode `message`, or raise IncompatiblePeerError for its first mismatch with `local`.

    `local_name` and `remote_name` identify the two sides in error messages. Block size and KV dtype
    may differ, because frames are independent of the memory layout and the receiver converts them.
    """
    # Checked first, because the other fields may have different meanings in another version.
    if message.HasField("wire_version"):
        versions = _FieldComparison(
            "wire version", local.wire_version, message.wire_version, _WIRE_VERSION_HINT
        )
        _require_equal(versions, local_name, remote_name)
    try:
        remote = decode_peer_info(message)
    except WireError as error:
        raise make_handshake_error(local, remote_name, str(error)) from None
    _validate_features(remote, remote_name, local, local_name)
    _validate_features(local, local_name, remote, remote_name)
    for comparison in _iter_comparisons(local, remote):
        _require_equal(comparison, local_name, remote_name)
    return remote


def validate_worker_peer(
    local: PeerInfo, message: hello_pb2.Hello, *, local_name: str, remote_name: str
) -> PeerInfo:
    """Like `validate_peer`, for a peer that must have weights and a KV layout."""
    remote = validate_peer(local, message, local_name=local_name, remote_name=remote_name)
    for name, value in (("weights", remote.weights), ("kv_layout", remote.layout)):
        if value is None:
            raise make_handshake_error(local, remote_name, f"Hello.{name} is missing")
    return remote


def make_handshake_error(local: PeerInfo, remote_name: str, detail: str) -> IncompatiblePeerError:
    """Return the error for a peer that sent no valid handshake message."""
    return IncompatiblePeerError(
        f"{remote_name} does not implement kvbaton wire version {local.wire_version} ({detail}); "
        f"check the address, and {_WIRE_VERSION_HINT}"
    )


def _validate_features(
    consumer: PeerInfo, consumer_name: str, provider: PeerInfo, provider_name: str
) -> None:
    if missing := sorted(consumer.required_features - provider.offered_features):
        raise IncompatiblePeerError(
            f"required_features: {consumer_name} (version {consumer.package_version}) requires "
            f"{missing}, but {provider_name} (version {provider.package_version}) offers "
            f"{sorted(provider.offered_features)}; upgrade {provider_name}"
        )


def _require_equal(comparison: _FieldComparison, local_name: str, remote_name: str) -> None:
    if comparison.local != comparison.remote:
        raise IncompatiblePeerError(
            f"{comparison.field} differs: {remote_name} has {comparison.remote} but {local_name} "
            f"has {comparison.local}; {comparison.hint}"
        )


def _iter_comparisons(local: PeerInfo, remote: PeerInfo) -> Iterator[_FieldComparison]:
    if local.layout and remote.layout:
        for name in ("num_kv_heads", "head_dim", "groups"):
            yield _FieldComparison(
                f"KV layout {name}", getattr(local.layout, name), getattr(remote.layout, name)
            )
    for name in sorted({*local.model_config, *remote.model_config}):
        yield _FieldComparison(
            f"model config {name}", local.model_config.get(name), remote.model_config.get(name)
        )
    yield _FieldComparison(
        "tokenizer fingerprint", local.tokenizer_fingerprint, remote.tokenizer_fingerprint
    )
    if local.weights and remote.weights:
        yield _FieldComparison(
            "dtype", local.weights.dtype, remote.weights.dtype, "give both the same --dtype"
        )
        # Versions differ during a weight update. Such a worker may connect, but it receives no
        # requests and no KV.
        if local.weights.version == remote.weights.version:
            yield _FieldComparison(
                "weights fingerprint", local.weights.fingerprint, remote.weights.fingerprint
            )

"""The values that processes exchange when they connect, and when they transfer KV."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .layout import KVLayout

PACKAGE_VERSION = "0.1.0"
WIRE_VERSION = 1

Role = Literal["ctx", "gen"]


@dataclass(frozen=True)
class WeightsVersion:
    """`version` is 0 for the checkpoint that a worker loaded, and each update increments it."""

    fingerprint: str
    dtype: str
    version: int = 0


@dataclass(frozen=True)
class PeerInfo:
    """One side of a handshake. A router has no `weights` or `layout` until a worker joins."""

    model_config: Mapping[str, str]
    tokenizer_fingerprint: str
    weights: WeightsVersion | None = None
    layout: KVLayout | None = None
    offered_features: frozenset[str] = frozenset()
    required_features: frozenset[str] = frozenset()
    instance_id: str = field(default_factory=lambda: secrets.token_hex(8))
    wire_version: int = WIRE_VERSION
    package_version: str = PACKAGE_VERSION


@dataclass(frozen=True)
class KVEndpoint:
    """The addresses at which a worker receives KV, one per rank, in rank order."""

    instance_id: str
    rank_addresses: tuple[str, ...]


@dataclass(frozen=True)
class TransferKey:
    """Identifies one KV transfer.

    The receiver generates `transfer_id`. Each side computes `content_digest` from its own tokens,
    cache salt and weights, so KV that was computed from other inputs is rejected.
    """

    transfer_id: bytes
    content_digest: bytes

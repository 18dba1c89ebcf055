"""The messages on the socket between the driver rank and another rank.

They bypass the broadcast of device commands, because KV transfers and liveness checks must proceed
while a rank is blocked in a step.
"""

from dataclasses import dataclass, field
from typing import get_args

from ...core.handshake import KVEndpoint, TransferKey, WeightsVersion
from ...core.layout import BlockSpan
from ...engine.distributed.codec import MessageCodec


@dataclass
class InitializeCommand:
    """The first command. It has no reply."""

    rank: int
    settings_json: str
    model_directory: str
    token: str = field(repr=False)
    rendezvous_path: str


@dataclass
class PingCommand:
    pass


@dataclass
class StartTransceiverCommand:
    """All ranks present the driver's peer info, so that peers see them as one instance."""

    serialized_peer_info: bytes


@dataclass
class PostReceiveCommand:
    # Sent with every transfer, so that a rank's peer info never lags behind a weight update.
    weights_version: WeightsVersion
    key: TransferKey
    spans: list[BlockSpan]


@dataclass
class StartSendCommand:
    weights_version: WeightsVersion
    key: TransferKey
    endpoint: KVEndpoint


@dataclass
class AppendSpansCommand:
    """Continues the StartSendCommand with the same call id; None ends it. It has no reply."""

    spans: list[BlockSpan] | None


@dataclass
class CancelCallCommand:
    """Cancels the call with the same call id, which then replies with an error."""


@dataclass
class TransceiverStats:
    bytes_sent: int = 0
    bytes_received: int = 0
    num_failures: int = 0
    transports: dict[str, str] = field(default_factory=dict)


@dataclass
class RankReply:
    """`address` is the result of StartTransceiverCommand."""

    stats: TransceiverStats
    error: str | None = None
    address: str | None = None


RankCall = PingCommand | StartTransceiverCommand | PostReceiveCommand | StartSendCommand
RankMessage = InitializeCommand | RankCall | AppendSpansCommand | CancelCallCommand | RankReply
RANK_MESSAGE_CODEC = MessageCodec[RankMessage](get_args(RankMessage))

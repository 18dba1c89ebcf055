"""State shared by the connections and transfers of one transceiver."""

from collections.abc import Callable
from dataclasses import dataclass

from ..core.handshake import PeerInfo
from ..core.settings.transfer import TransferSettings
from .copier import KVCopier


@dataclass
class TransceiverContext:
    copier: KVCopier
    # A callable, because a weight update changes the handshake data.
    get_peer_info: Callable[[], PeerInfo]
    settings: TransferSettings
    cluster_token: str
    bytes_sent: int = 0
    bytes_received: int = 0
    num_failures: int = 0

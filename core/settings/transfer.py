"""Settings of KV transfer."""

from typing import Literal

from pydantic import Field

from .base import NodeSettings


class TransferSettings(NodeSettings):
    transport: Literal["auto", "cuda_ipc", "shm", "nixl", "tcp", "grpc"] = Field(
        default="auto",
        description="The KV transport. Default: the fastest that works between two workers.",
    )
    transfer_port: int = Field(
        default=0,
        ge=0,
        le=65535,
        description="Port on which a worker receives KV, plus one for each further rank; "
        "0 picks a free one.",
    )
    transfer_timeout_s: float = Field(
        default=60.0, gt=0, description="A KV transfer that makes no progress for this long fails."
    )

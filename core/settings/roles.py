"""The complete settings of a router and of a worker."""

from pydantic import Field

from .device import DeviceSettings
from .frontend import FrontendSettings
from .transfer import TransferSettings


class RouterSettings(FrontendSettings):
    control_port: int = Field(
        default=50052, ge=0, le=65535, description="The port for workers and administration."
    )
    local_prefill_max_tokens: int = Field(
        default=128,
        ge=0,
        description="Maximum uncached prompt tokens that a generation worker prefills locally; "
        "0 always uses a context worker.",
    )
    max_queued_requests: int = Field(
        default=16384, ge=1, description="Maximum requests queued at the router; more get 429."
    )
    queue_timeout_s: float = Field(
        default=600.0,
        gt=0,
        description="A request that is queued this long at the router gets 429.",
    )
    rejoin_window_s: float = Field(
        default=1.0,
        ge=0,
        description="For this long after a router starts, only workers of the previous router at "
        "its address may join, so that a new worker cannot change the cluster's weights.",
    )
    failover_timeout_s: float = Field(
        default=15.0,
        ge=0,
        description="How long requests wait when no generation worker is available.",
    )


class WorkerSettings(TransferSettings, DeviceSettings):
    enable_prefix_caching: bool = Field(
        default=True, description="Reuse the KV of repeated prefixes."
    )
    buffer_guaranteed_fraction: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Fraction of the KV cache reserved so that running requests can finish, "
        "rounded down to a number of maximum-length sequences, at least one. Default: none; a full "
        "cache causes preemption.",
    )
    token_gap_limit_ms: float | None = Field(
        default=None,
        gt=0,
        description="Inter-token latency target: prefill chunks in a step that also decodes are "
        "sized to meet it. Default: a small multiple of the decode step time.",
    )
    step_timeout_s: float = Field(
        default=300.0,
        gt=0,
        description="A worker whose step takes this long is considered hung, and exits.",
    )

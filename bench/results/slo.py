"""The service level objective (SLO). The CLI imports this module, so it avoids numpy."""

from pydantic import Field

from ...core.settings.base import SettingsModel

# Goodput is the highest request rate at which this fraction of requests is within the SLO.
REQUIRED_SLO_ATTAINMENT = 0.9


class SloSettings(SettingsModel):
    """The field names are flags, and keys of results.json."""

    ttft_limit_ms: float = Field(
        default=2000.0, gt=0, description="SLO: the maximum time to first token (TTFT)."
    )
    gap_limit_ms: float = Field(
        default=50.0,
        gt=0,
        description="SLO: the maximum p99 inter-token latency (ITL) within a request.",
    )
    precision: float = Field(
        default=0.05, ge=0.01, le=1, description="Relative precision of a goodput search."
    )

"""The schema of results.json. Every field name is a stored key."""

import re
from typing import Any, Self

from pydantic import BaseModel, Field, computed_field, model_validator

from ...core.handshake import PACKAGE_VERSION
from ..workload.settings import Workload
from .slo import SloSettings
from .versioned_file import VersionedFile


class LatencyStats(BaseModel):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Timeline(BaseModel):
    """One request's send delay, stage durations and token times, from its scheduled send time."""

    late_ms: float
    stages_ms: dict[str, float]
    arrivals_ms: list[float]


class Run(BaseModel):
    """One execution of a workload. Token counts and latencies cover successful requests only.

    Attributes:
        rate: The offered requests per second, or None if no rate was set.
        errors: The most frequent error messages, with their counts.
        share_on_time: SLO attainment, the fraction of all requests that were within the SLO.
        gap_ms: Inter-token latency (ITL).
        tpot_ms: Time per output token, each request's mean ITL.
        generator_bound: Whether a load generator was the bottleneck.
        timeline: The request with the median TTFT.
        records: The path of the raw records, relative to results.json.
    """

    rate: float | None
    requests: int
    failed: int
    errors: dict[str, int]
    duration_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    tokens_per_s: float
    tokens_per_s_per_gpu: float
    share_on_time: float
    ttft_ms: LatencyStats | None
    gap_ms: LatencyStats | None
    tpot_ms: LatencyStats | None
    latency_ms: LatencyStats | None
    stages_ms: dict[str, LatencyStats]
    generator_bound: bool
    warnings: list[str]
    timeline: Timeline | None
    records: str | None = None


class Goodput(BaseModel):
    """The highest rate that met the SLO (0 if none did), and the lowest rate that missed it."""

    rate: float
    failing_rate: float | None

    def __str__(self) -> str:
        if not self.rate:
            return f"below {self.failing_rate:g}"
        return f"{self.rate:g}" if self.failing_rate else f"at least {self.rate:g}"


class Series(BaseModel):
    """The runs of one workload on one server or deployment."""

    label: str
    simulated: bool = False
    gpus: int = Field(ge=1)
    workload: Workload
    goal: SloSettings
    server: dict[str, Any]
    runs: list[Run] = []
    goodput: Goodput | None = None

    @property
    def title(self) -> str:
        label = "".join(char if char.isprintable() else " " for char in self.label)
        return f"{label} (simulated)" if self.simulated else label

    @property
    def goodput_rate(self) -> float:
        return self.goodput.rate if self.goodput else 0.0

    @property
    def runs_by_rate(self) -> list[Run]:
        return sorted(self.runs, key=lambda run: run.rate or 0)

    def get_goodput_run(self) -> Run:
        """Return the run at the goodput, or else the run at the lowest rate."""
        matching_runs = [run for run in self.runs if run.rate == self.goodput_rate]
        return (matching_runs or self.runs_by_rate)[0]

    @model_validator(mode="after")
    def _migrate_label(self) -> Self:
        """Older files say "N unsplit". Resuming a sweep requires equal labels."""
        if self.server.get("ctx") == 0:
            self.label = re.sub(r"(?<=\d )unsplit$", "aggregated", self.label)
        return self


class Results(VersionedFile):
    format: str = "kvbaton-results"
    version: int = 1
    build: str = PACKAGE_VERSION
    series: list[Series]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def requests(self) -> int:
        return sum(run.requests for series in self.series for run in series.runs)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def failed(self) -> int:
        return sum(run.failed for series in self.series for run in series.runs)

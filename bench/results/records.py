"""Raw measurements from the load generators."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAX_ERROR_CHARS = 300


@dataclass
class RequestRecord:
    """The measurements of one request. The field names are keys of the stored records.

    Attributes:
        due_s: The scheduled send time, from the start of the run. Other times are relative to it.
        wanted_tokens: The requested output tokens, over all choices.
        late_s: The actual send time.
        arrivals_s: The arrival time of each message that has tokens of choice 0.
        stages_s: The server's stage durations, if it reports them.
    """

    due_s: float
    wanted_tokens: int
    late_s: float = 0.0
    arrivals_s: list[float] = field(default_factory=list)
    ended_s: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    stages_s: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class GeneratorUtilization(NamedTuple):
    """A load generator's CPU use as a fraction of one core, and its p99 event loop lag."""

    cpu_fraction: float = 0.0
    event_loop_lag_s: float = 0.0

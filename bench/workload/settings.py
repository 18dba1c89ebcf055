"""The workload's settings. The CLI imports this module, so it avoids numpy."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from ...core.errors import SettingsError
from ...core.sampling import MAX_CHOICES, MAX_TOP_LOGPROBS, MAX_VOCAB_SIZE
from ...core.settings.base import SettingsModel
from ..flags import select_settings
from .lengths import MAX_TOKENS, LengthSpec
from .presets import resolve_preset

MAX_REQUESTS = 1_000_000
MAX_TURNS = 1024
MAX_DURATION_S = 7 * 24 * 3600
# Lower ids are special tokens in many vocabularies.
MIN_TOKEN_ID = 32

_SYNTHETIC_PROMPT_FIELDS = {"prompt_tokens", "prefix_tokens", "prefixes", "turns"}


class Workload(SettingsModel):
    """The field names are flags, and keys of results.json."""

    dataset: Path | None = Field(
        default=None, description="Read prompts from a file: JSONL, ShareGPT or a Mooncake trace."
    )
    requests: int | None = Field(
        default=None,
        ge=1,
        le=MAX_REQUESTS,
        description="Number of requests. Default: rate times duration, the whole dataset, or 64.",
    )
    users: int | None = Field(
        default=None,
        ge=1,
        le=MAX_REQUESTS,
        description="Closed loop: concurrent users, each with one request in flight. Default: 8.",
    )
    rate: float | None = Field(
        default=None,
        ge=1e-4,
        le=1e6,
        description="Open loop: requests per second. The initial rate of a goodput search.",
    )
    duration_s: float = Field(
        default=20.0, gt=0, le=MAX_DURATION_S, description="Duration of an open loop's arrivals."
    )
    burstiness: float = Field(
        default=1.0,
        ge=0,
        le=16,
        description="Coefficient of variation of the inter-arrival time: 0 is constant, 1 is "
        "Poisson, higher is burstier.",
    )
    prompt_tokens: LengthSpec = Field(
        default="64:192",
        description="Prompt length: N, LOW:HIGH, normal:MEAN:SD or lognormal:MEDIAN:SIGMA.",
    )
    output_tokens: LengthSpec | None = Field(
        default=None,
        description="Output length, as for --prompt-tokens. Default: the dataset's, or 32:96.",
    )
    prefix_tokens: int = Field(
        default=0, ge=0, le=MAX_TOKENS, description="Length of a shared prefix before each prompt."
    )
    prefixes: int = Field(
        default=1, ge=1, le=MAX_REQUESTS, description="Number of distinct shared prefixes."
    )
    turns: int = Field(
        default=1,
        ge=1,
        le=MAX_TURNS,
        description="Requests per conversation; each prompt includes the history.",
    )
    think_s: float = Field(default=0.0, ge=0, le=3600, description="Think time between turns.")
    vocab_size: int = Field(
        default=256,
        ge=2 * MIN_TOKEN_ID,
        le=MAX_VOCAB_SIZE,
        description="Synthetic prompts use token ids below this.",
    )
    temperature: float = Field(default=0.0, ge=0, description="Sampling temperature; 0 is greedy.")
    top_p: float | None = Field(default=None, gt=0, le=1, description="Nucleus sampling threshold.")
    choices: int = Field(default=1, ge=1, le=MAX_CHOICES, description="Completions per prompt.")
    logprobs: int | None = Field(
        default=None, ge=0, le=MAX_TOP_LOGPROBS, description="Number of top logprobs to request."
    )
    seed: int = Field(
        default=0, ge=0, lt=2**63, description="Seed of the lengths, prompts and arrival times."
    )

    @classmethod
    def from_flags(
        cls, flags: Mapping[str, Any], preset: str | None, *, search_goodput: bool
    ) -> Self:
        """Apply `flags` over `preset`. With `search_goodput` the workload is an open loop.

        Flags that conflict, or that would have no effect, raise `SettingsError`.
        """
        overrides = {name: value for name, value in flags.items() if name in cls.model_fields}
        _validate_no_conflicts(overrides, preset, search_goodput)
        values = resolve_preset(preset) if preset else {}
        if search_goodput or "rate" in overrides or "rate" in values:
            values.pop("users", None)
            values.pop("requests", None)
        if "users" in overrides:
            values.pop("rate", None)
        workload = select_settings(cls, values | overrides)
        _validate_prerequisites(flags, workload, search_goodput)
        return workload


def _validate_no_conflicts(
    flags: Mapping[str, Any], preset: str | None, search_goodput: bool
) -> None:
    if "users" in flags and (search_goodput or "rate" in flags):
        raise SettingsError("--users is a closed loop; --rate and goodput require an open loop")
    if "requests" in flags and "duration_s" in flags:
        raise SettingsError("pass --requests or --duration-s, not both")
    synthetic_flags = ["preset"] * bool(preset) + [*flags.keys() & _SYNTHETIC_PROMPT_FIELDS]
    if "dataset" in flags and synthetic_flags:
        raise SettingsError(
            f"{_format_flag(min(synthetic_flags))} applies only to synthetic prompts; "
            "remove it or --dataset"
        )


def _validate_prerequisites(
    flags: Collection[str], workload: Workload, search_goodput: bool
) -> None:
    is_open_loop = search_goodput or workload.rate
    for name, has_effect, prerequisite in (
        ("duration_s", is_open_loop, "an open loop; add --rate"),
        ("burstiness", is_open_loop, "an open loop; add --rate"),
        ("precision", search_goodput, "--goodput"),
        ("prefixes", workload.prefix_tokens, "--prefix-tokens"),
        ("think_s", workload.turns > 1 or workload.dataset, "--turns, or a multi-turn --dataset"),
    ):
        if name in flags and not has_effect:
            raise SettingsError(f"{_format_flag(name)} requires {prerequisite}")


def _format_flag(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"

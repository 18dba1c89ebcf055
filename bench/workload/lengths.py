"""Distributions of prompt and output lengths. The CLI imports this module, so it avoids numpy."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

MAX_TOKENS = 1 << 22

_LENGTH_SPEC = re.compile(
    r"(\d{1,9})(?:[:-](\d{1,9}))?|(normal|lognormal):(\d{1,9}):(\d{1,9}\.?\d*)"
)


class LengthDistribution(NamedTuple):
    """`parameters` is (low, high), (mean, standard deviation) or (median, sigma), by `kind`."""

    kind: str
    parameters: tuple[float, float]


def parse_length_spec(spec: str) -> LengthDistribution:
    if match := _LENGTH_SPEC.fullmatch(spec.replace(" ", "")):
        low, high, kind, location, scale = match.groups()
        if kind and 1 <= int(location) <= MAX_TOKENS:
            return LengthDistribution(kind, (float(location), float(scale)))
        if not kind and 1 <= int(low) <= int(high or low) <= MAX_TOKENS:
            return LengthDistribution("uniform", (float(low), float(high or low)))
    raise ValueError(
        "expected N, LOW:HIGH, normal:MEAN:SD or lognormal:MEDIAN:SIGMA, "
        f"with lengths from 1 to {MAX_TOKENS}"
    )


def _validate_length_spec(spec: str) -> str:
    parse_length_spec(spec)
    return spec


LengthSpec = Annotated[str, AfterValidator(_validate_length_spec)]

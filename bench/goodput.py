"""Searches for the goodput: the highest request rate that meets the SLO."""

import math
from collections.abc import Callable

from .results.schema import Goodput, Run
from .results.slo import REQUIRED_SLO_ATTAINMENT

DEFAULT_INITIAL_RATE = 1.0
MAX_STEP_FACTOR = 2.0
# The search range, relative to the initial rate. The lower bound is tight because a lower rate can
# make a run longer, and an SLO that an idle server misses is missed at every rate.
_MAX_RATE_FACTOR = 4000
_MIN_RATE_FACTOR = 1 / 15


def find_goodput(
    run_at_rate: Callable[[float], Run],
    initial_rate: float,
    precision: float,
    step_factor: float = MAX_STEP_FACTOR,
    *,
    allow_lower_rates: bool = True,
) -> Goodput:
    """Scale the rate until one run meets the SLO and one misses it, then bisect.

    Args:
        precision: The search ends when the two rates differ by at most this fraction.
        step_factor: The first change of the rate. It is squared after each run, up to
            `MAX_STEP_FACTOR`.
        allow_lower_rates: If false, the search ends when `initial_rate` misses the SLO.
    """
    passing_rate, failing_rate, rate = 0.0, math.inf, initial_rate
    while True:
        rate = float(f"{rate:.4g}")
        if run_at_rate(rate).share_on_time >= REQUIRED_SLO_ATTAINMENT:
            passing_rate = rate
        else:
            failing_rate = rate
        if failing_rate == math.inf and rate < initial_rate * _MAX_RATE_FACTOR:
            rate *= step_factor
        elif not passing_rate and allow_lower_rates and rate > initial_rate * _MIN_RATE_FACTOR:
            rate /= step_factor
        elif passing_rate and passing_rate * (1 + precision) < failing_rate < math.inf:
            rate = math.sqrt(passing_rate * failing_rate)
        else:
            return Goodput(
                rate=passing_rate, failing_rate=failing_rate if failing_rate < math.inf else None
            )
        step_factor = min(MAX_STEP_FACTOR, step_factor * step_factor)

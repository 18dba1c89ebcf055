"""Computes a run's throughput, latency statistics and warnings from its request records."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .records import GeneratorUtilization, RequestRecord
from .schema import LatencyStats, Run, Series, Timeline
from .slo import SloSettings

_MAX_LISTED_ERRORS = 5
_MAX_TIMELINE_ARRIVALS = 512
_MAX_GENERATOR_CPU_FRACTION = 0.8
# A generator's delay is reported if it exceeds both the scheduling noise of an idle machine and
# this fraction of the p99 latency that it distorts.
_NOISE_FLOOR_MS = 5.0
_MAX_DELAY_FRACTION = 0.2


def summarize_run(
    records: Sequence[RequestRecord],
    utilization: GeneratorUtilization,
    series: Series,
    rate: float | None,
) -> Run:
    """A failed request misses the SLO and counts toward the duration, but adds no tokens."""
    succeeded = [record for record in records if record.error is None]
    with_tokens = [record for record in succeeded if record.arrivals_s]
    ttft_ms = _compute_stats([record.arrivals_s[0] for record in with_tokens])
    itls_s = [np.diff(record.arrivals_s) for record in with_tokens]
    itl_ms = _compute_stats(np.concatenate([[], *itls_s]))
    start_s = min(record.due_s for record in records)
    end_s = max(record.due_s + record.ended_s for record in records)
    duration_s = max(end_s - start_s, 1e-9)  # A simulated rejection takes no time.
    output_tokens = sum(record.output_tokens for record in succeeded)
    num_within_slo = sum(is_within_slo(record, series.goal) for record in records)
    error_counts = Counter(record.error for record in records if record.error)
    bottleneck_warnings = _check_generator_bottleneck(records, utilization, ttft_ms, itl_ms)
    return Run(
        rate=rate,
        requests=len(records),
        failed=len(records) - len(succeeded),
        errors=dict(error_counts.most_common(_MAX_LISTED_ERRORS)),
        duration_s=round(duration_s, 4),
        prompt_tokens=sum(record.prompt_tokens for record in succeeded),
        cached_tokens=sum(record.cached_tokens for record in succeeded),
        output_tokens=output_tokens,
        requests_per_s=round(len(succeeded) / duration_s, 3),
        tokens_per_s=round(output_tokens / duration_s, 2),
        tokens_per_s_per_gpu=round(output_tokens / duration_s / series.gpus, 2),
        share_on_time=num_within_slo / len(records),
        ttft_ms=ttft_ms,
        gap_ms=itl_ms,
        tpot_ms=_compute_stats(_compute_tpots_s(with_tokens, series.workload.choices)),
        latency_ms=_compute_stats([record.ended_s for record in succeeded]),
        stages_ms=_compute_stage_stats(succeeded),
        generator_bound=bool(bottleneck_warnings),
        warnings=[*bottleneck_warnings, *_check_output_lengths(succeeded)],
        timeline=_build_median_timeline(with_tokens),
    )


def is_within_slo(record: RequestRecord, slo: SloSettings) -> bool:
    arrivals_s = record.arrivals_s
    if record.error is not None or not arrivals_s or 1000 * arrivals_s[0] > slo.ttft_limit_ms:
        return False
    itls_ms, limit_ms = 1000 * np.diff(arrivals_s), slo.gap_limit_ms
    # The maximum is much cheaper than a percentile, and decides most requests.
    return bool(itls_ms.max(initial=0) <= limit_ms or np.percentile(itls_ms, 99) <= limit_ms)


def _compute_stats(samples_s: ArrayLike) -> LatencyStats | None:
    """Return statistics in milliseconds, or None if `samples_s` is empty."""
    samples_ms = 1000 * np.asarray(samples_s, np.float64)
    if not samples_ms.size:
        return None
    stats = [samples_ms.mean(), *np.percentile(samples_ms, (50, 90, 99, 100))]
    mean, p50, p90, p99, maximum = np.round(stats, 3).tolist()
    return LatencyStats(mean=mean, p50=p50, p90=p90, p99=p99, max=maximum)


def _compute_tpots_s(records: Sequence[RequestRecord], num_choices: int) -> list[float]:
    return [
        (record.arrivals_s[-1] - record.arrivals_s[0]) / (record.output_tokens / num_choices - 1)
        for record in records
        if record.output_tokens > num_choices
    ]


def _compute_stage_stats(records: Sequence[RequestRecord]) -> dict[str, LatencyStats]:
    stage_names = dict.fromkeys(name for record in records for name in record.stages_s)
    return {
        name.removesuffix("_s"): stats
        for name in stage_names
        if (stats := _compute_stats([record.stages_s.get(name, 0.0) for record in records]))
    }


def _build_median_timeline(records: Sequence[RequestRecord]) -> Timeline | None:
    """Return the timeline of the request with the median TTFT."""
    if not records:
        return None
    record = sorted(records, key=lambda record: record.arrivals_s[0])[len(records) // 2]
    return Timeline(
        late_ms=_convert_to_ms(record.late_s),
        stages_ms={
            name.removesuffix("_s"): _convert_to_ms(duration_s)
            for name, duration_s in record.stages_s.items()
        },
        arrivals_ms=list(map(_convert_to_ms, record.arrivals_s[:_MAX_TIMELINE_ARRIVALS])),
    )


def _convert_to_ms(seconds: float) -> float:
    return round(1000 * seconds, 2)


def _check_generator_bottleneck(
    records: Sequence[RequestRecord],
    utilization: GeneratorUtilization,
    ttft_ms: LatencyStats | None,
    itl_ms: LatencyStats | None,
) -> list[str]:
    def is_significant(delay_ms: float, latency_ms: LatencyStats | None) -> bool:
        if latency_ms is None:
            return False
        return delay_ms > max(_NOISE_FLOOR_MS, _MAX_DELAY_FRACTION * latency_ms.p99)

    send_delay_ms = 1000 * float(np.percentile([record.late_s for record in records], 99))
    lag_ms = 1000 * utilization.event_loop_lag_s
    if utilization.cpu_fraction > _MAX_GENERATOR_CPU_FRACTION:
        symptom = f"it used {utilization.cpu_fraction:.0%} of a core"
    elif is_significant(send_delay_ms, ttft_ms):
        symptom = f"its p99 send delay was {send_delay_ms:.0f} ms"
    elif is_significant(lag_ms, itl_ms):
        symptom = f"its p99 event loop lag was {lag_ms:.0f} ms"
    else:
        return []
    return [
        f"the load generator was a bottleneck: {symptom}; run it on idle cores, or raise "
        "--generators"
    ]


def _check_output_lengths(records: Sequence[RequestRecord]) -> list[str]:
    count = sum(record.output_tokens != record.wanted_tokens for record in records)
    if not count:
        return []
    return [
        f"{count} responses did not have the requested length; check that the server supports "
        "ignore_eos"
    ]

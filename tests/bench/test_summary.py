"""Run statistics computed from request records, and the goodput search."""

import pytest

from kvbaton.bench.goodput import find_goodput
from kvbaton.bench.results.records import GeneratorUtilization, RequestRecord
from kvbaton.bench.results.schema import Run, Series
from kvbaton.bench.results.slo import SloSettings
from kvbaton.bench.results.summary import summarize_run
from kvbaton.bench.workload.settings import Workload


def make_series(gpus=1):
    slo = SloSettings(ttft_limit_ms=1000, gap_limit_ms=50)
    return Series(label="", gpus=gpus, workload=Workload(), goal=slo, server={})


def test_statistics_are_computed_from_the_records():
    within_slo = RequestRecord(1.0, 3, arrivals_s=[0.1, 0.11, 0.12], ended_s=0.12, output_tokens=3)
    high_itl = RequestRecord(2.0, 3, arrivals_s=[0.3, 0.31, 0.41], ended_s=0.41, output_tokens=3)
    high_ttft = RequestRecord(2.0, 3, arrivals_s=[1.1, 1.11, 1.12], ended_s=1.12, output_tokens=3)
    failed = RequestRecord(3.0, 3, arrivals_s=[0.1], ended_s=1.0, output_tokens=1, error="reset")
    records = [within_slo, high_itl, high_ttft, failed]
    run = summarize_run(records, GeneratorUtilization(), make_series(gpus=2), None)
    assert (run.requests, run.failed, run.errors, run.share_on_time) == (4, 1, {"reset": 1}, 0.25)
    assert (run.duration_s, run.tokens_per_s, run.tokens_per_s_per_gpu) == (3, 3, 1.5)
    assert (run.ttft_ms.mean, run.ttft_ms.p50, run.ttft_ms.max) == (500, 300, 1100)
    assert (run.gap_ms.p50, run.gap_ms.max, run.tpot_ms.max) == (10, 100, 55)
    assert not run.warnings


@pytest.mark.parametrize(
    ("send_delay_s", "utilization", "symptom"),
    [
        (0.08, GeneratorUtilization(), "send delay was 80 ms"),
        (0, GeneratorUtilization(cpu_fraction=0.95), "95%"),
        (0, GeneratorUtilization(event_loop_lag_s=0.02), "event loop lag was 20 ms"),
    ],
)
def test_overloaded_generator_is_reported_as_the_bottleneck(send_delay_s, utilization, symptom):
    record = RequestRecord(0, 2, send_delay_s, [0.1, 0.12], ended_s=0.12, output_tokens=2)
    run = summarize_run([record], utilization, make_series(), None)
    assert run.generator_bound
    assert symptom in run.warnings[0]


@pytest.mark.parametrize("capacity", [0.01, 0.3, 1, 7, 900, 1e9])
def test_search_brackets_the_goodput_or_reports_a_bound(capacity):
    def run_at_rate(rate):
        return Run.model_construct(share_on_time=0.9 if rate <= capacity else 0.89)

    goodput = find_goodput(run_at_rate, initial_rate=1, precision=0.05)
    if 0.1 < capacity < 1000:
        assert goodput.rate <= capacity < goodput.failing_rate <= 1.05 * goodput.rate
    else:
        assert str(goodput) == ("below 0.0625" if capacity < 1 else "at least 4096")

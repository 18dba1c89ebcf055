"""Short runs of the chaos test and of the router benchmark."""

import json
import sys

import pytest

from support.processes import PROCESS_TIMEOUT_S, CommandProcess, build_flags


def run_script(module, *arguments):
    with CommandProcess(*arguments, program=[sys.executable, "-m", module]) as script:
        assert script.process.wait(2 * PROCESS_TIMEOUT_S) == 0
        script.assert_no_process_remains()
        return script.output


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's loopback address range")
def test_short_chaos_run_reports_no_problems(model):
    output = run_script("scripts.validation.chaos", model, "--requests", 80, "--users", 4)
    summary, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
    assert summary["problems"] == []
    assert summary["completed"] > summary["cancelled"] > 0
    assert summary["failovers"] > 0
    # The fault-free period, and four fault types for each of two roles.
    assert len(summary["faults"]) == 1 + 4 * 2


def test_router_benchmark_completes_every_request(model):
    flags = build_flags(workers=8, streams=50, tokens_per_s=500, seconds=1, requests=300)
    lines = run_script("scripts.benchmarks.router", model, *flags).splitlines()
    routing, streams, requests = [json.loads(line) for line in lines if line.startswith("{")]
    assert routing["workers"] == 8
    assert streams["streams"] == 50
    assert requests["requests"] == requests["tokens"] == 300

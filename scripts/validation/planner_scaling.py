"""Checks the planner's extrapolation: plans for 1,000 GPUs, then simulates all 1,000."""

import argparse
import time
from pathlib import Path

from kvbaton.bench.planner.profile import Profile
from kvbaton.bench.planner.search import Planner
from kvbaton.bench.planner.simulation import SimulationConfig
from kvbaton.bench.results.slo import SloSettings
from kvbaton.bench.workload.settings import Workload
from kvbaton.cluster.gc_tuning import freeze_gc_heap

from ..support.logged_processes import ROOT

NUM_WORKERS = 1000
SYNTHETIC_PROFILE_PATH = ROOT / "tests/bench/golden/profile.json"
WORKLOAD = Workload(prompt_tokens="1024:1900", output_tokens="32:96")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=Path, nargs="?", default=SYNTHETIC_PROFILE_PATH)
    parser.add_argument("--gap-limit-ms", type=float, default=20, help="the ITL SLO")
    args = parser.parse_args()
    freeze_gc_heap()
    config = SimulationConfig(
        Profile.read(args.profile),
        WORKLOAD,
        link_gbps=100,
        local_prefill_max_tokens=0,
        token_gap_limit_ms=None,
    )
    planner = Planner(config, SloSettings(gap_limit_ms=args.gap_limit_ms), on_run=lambda _: None)

    start_time = time.monotonic()
    plan = planner.plan_deployment(NUM_WORKERS)
    print(
        f"Scaled up from {plan.series[0].gpus} simulated workers: {plan.role_counts} has a goodput "
        f"of {plan.goodput:.0f}/s. Planning took {time.monotonic() - start_time:.0f} s."
    )

    start_time = time.monotonic()
    series = planner.simulate_goodput(plan.config, plan.role_counts, plan.goodput, step_factor=1.05)
    run_time_s = (time.monotonic() - start_time) / len(series.runs)
    print(f"All {NUM_WORKERS} simulated: {series.goodput}/s. Each run took {run_time_s:.0f} s.")
    for run in series.runs_by_rate:
        print(
            f"{run.rate:g}/s: {run.share_on_time:.0%} of {run.requests:,} requests within the SLO"
        )


if __name__ == "__main__":
    main()

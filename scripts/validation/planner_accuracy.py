"""Compares the planner's goodput with that of real servers. It requires at least two CPU cores.

A profile times an engine without a server, so it is fitted to none of the deployments. The check
fails if a prediction is off by more than 20%, or the recommended deployment is not the best one.

cpu: one or two workers run a small model, each pinned to its own core.
loose-itl: four workers have fake GPUs, and the ITL limit allows large prefill chunks.
tight-itl: the same, but every step with prefill is launch-bound and exceeds the ITL limit.
"""

import argparse
import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil

from kvbaton.bench.benchmark_runner import BenchmarkRunner
from kvbaton.bench.flags import select_settings
from kvbaton.bench.load.endpoint import ServerEndpoint, normalize_base_url
from kvbaton.bench.load.load_generator_pool import start_local_generators
from kvbaton.bench.load.settings import ClientSettings
from kvbaton.bench.planner.profile import Profile
from kvbaton.bench.planner.search import Planner
from kvbaton.bench.planner.simulation import SimulationConfig
from kvbaton.bench.results.output_directory import open_output_directory
from kvbaton.bench.results.schema import Series
from kvbaton.bench.results.slo import SloSettings
from kvbaton.bench.role_counts import RoleCounts, enumerate_role_counts
from kvbaton.bench.workload.schedule import RequestSchedule
from kvbaton.bench.workload.settings import Workload
from kvbaton.client.admin import Admin
from kvbaton.cluster import launch
from kvbaton.core.settings.roles import RouterSettings, WorkerSettings
from kvbaton.scheduler.output import SchedulerOutput

from ..support.commands import run_kvbaton
from ..support.fake_gpu_cluster import StepTimeFunction, WorkerRoles, start_fake_gpu_cluster

MAX_RELATIVE_ERROR = 0.2
LOOPBACK_GBPS = 20.0
PROFILE_DURATION_S = 20


class PlannerScenario(NamedTuple):
    """A hardware setup, and the deployments to compare on it.

    Attributes:
        measure_profile: Profiles the model in the given directory.
        start_cluster: Yields the URL of a running deployment.
        has_speed_drift: If set, each prediction is the mean over the profiles measured before and
            after the deployment's benchmark.
        deployments: The planner is given as many workers as the last one has.
    """

    model_preset: str
    measure_profile: Callable[[Path], Profile]
    start_cluster: Callable[[SimulationConfig, RoleCounts], AbstractContextManager[str]]
    has_speed_drift: bool
    deployments: list[RoleCounts]
    workload: Workload
    slo: SloSettings


def measure_cpu_profile(model_directory: Path) -> Profile:
    """Run two profilers at once, because busy cores contend for cache and memory bandwidth."""
    flags = [
        "--device=cpu",
        "--max-model-len=1024",
        "--max-running-sequences=64",
        "--buffer-size-gb=0.15",
        f"--duration-s={PROFILE_DURATION_S}",
    ]
    run_profiler = partial(run_kvbaton, "profile", model_directory, *flags, "--output")
    with TemporaryDirectory() as directory, ThreadPoolExecutor(2) as executor:
        paths = [Path(directory, f"profile-{index}.json") for index in range(2)]
        list(executor.map(run_profiler, paths))
        return Profile.read(paths[0])


@contextmanager
def start_cpu_deployment(config: SimulationConfig, role_counts: RoleCounts) -> Iterator[str]:
    async def pin_workers(control_address: str) -> None:
        async with Admin(control_address) as admin:
            workers = (await admin.status())["workers"]
        for worker, core in zip(workers, sorted(os.sched_getaffinity(0)), strict=False):
            for thread in psutil.Process(worker["pid"]).threads():
                os.sched_setaffinity(thread.id, {core})

    settings: dict[str, Any] = config.server_settings | role_counts._asdict()
    with launch(**settings, port=0, grpc_port=0, control_port=0) as cluster:
        asyncio.run(pin_workers(cluster.control_address))
        yield cluster.url


def compute_gpu_step_time_s(prefill_launch_s: float, output: SchedulerOutput) -> float:
    """Synthetic step times, at about a third of the speed of an 8B model on an H100."""
    chunks = output.chunks
    num_tokens = len(output.decode_sequence_slots) + sum(len(chunk.tokens) for chunk in chunks)
    attention_pairs = sum(
        len(chunk.tokens) * (chunk.start + len(chunk.tokens) / 2) for chunk in chunks
    )
    # A smooth maximum of the memory-bound and the compute-bound time.
    matmul_s = (0.016**4 + (6e-5 * num_tokens) ** 4) ** 0.25
    attention_s = 1.4e-7 * sum(output.decode_positions) + 2.7e-9 * attention_pairs
    return float(max(matmul_s + attention_s, prefill_launch_s if chunks else 0))


def measure_fake_gpu_profile(
    compute_step_time_s: StepTimeFunction, model_directory: Path
) -> Profile:
    # These import torch, which must happen after `main` has set OMP_NUM_THREADS.
    from kvbaton.bench.planner.profiler import measure_profile

    from ..support.fake_gpu_runner import FakeGpuRunner

    settings = WorkerSettings(
        model=str(model_directory),
        device="cpu",
        buffer_size_gb=0.25,
        max_running_sequences=256,
        max_step_tokens=4096,
    )
    runner_factory = partial(FakeGpuRunner, compute_step_time_s)
    return measure_profile(settings, PROFILE_DURATION_S, runner_factory)


@contextmanager
def start_fake_gpu_deployment(
    compute_step_time_s: StepTimeFunction, config: SimulationConfig, role_counts: RoleCounts
) -> Iterator[str]:
    router_settings = select_settings(RouterSettings, config.server_settings)
    worker_settings = select_settings(WorkerSettings, config.server_settings)
    workers: list[WorkerRoles] = [{"ctx": worker_settings} for _ in range(role_counts.ctx)]
    workers += [{"gen": worker_settings} for _ in range(role_counts.gen)]
    with start_fake_gpu_cluster(router_settings, workers, compute_step_time_s) as cluster:
        yield cluster.url


def build_fake_gpu_scenario(itl_limit_ms: float, prefill_launch_s: float) -> PlannerScenario:
    compute_step_time_s = partial(compute_gpu_step_time_s, prefill_launch_s)
    return PlannerScenario(
        model_preset="tiny",
        measure_profile=partial(measure_fake_gpu_profile, compute_step_time_s),
        start_cluster=partial(start_fake_gpu_deployment, compute_step_time_s),
        has_speed_drift=False,
        deployments=enumerate_role_counts(4),
        workload=Workload(prompt_tokens="1024:8192", output_tokens="64:192", vocab_size=30000),
        slo=SloSettings(ttft_limit_ms=2000, gap_limit_ms=itl_limit_ms, precision=0.06),
    )


SCENARIOS = {
    "cpu": PlannerScenario(
        model_preset="small",
        measure_profile=measure_cpu_profile,
        start_cluster=start_cpu_deployment,
        has_speed_drift=True,
        deployments=[RoleCounts(0, 1), RoleCounts(0, 2), RoleCounts(1, 1)],
        # Outputs are short, because the router and the load generator share the workers' cores.
        workload=Workload(prompt_tokens="384:640", output_tokens="8:24", duration_s=15),
        slo=SloSettings(ttft_limit_ms=1000, gap_limit_ms=80, precision=0.06),
    ),
    "loose-itl": build_fake_gpu_scenario(itl_limit_ms=75, prefill_launch_s=0),
    "tight-itl": build_fake_gpu_scenario(itl_limit_ms=30, prefill_launch_s=0.04),
}


def simulate_goodput(config: SimulationConfig, slo: SloSettings, role_counts: RoleCounts) -> Series:
    planner = Planner(config, slo, on_run=lambda _: None)
    return planner.simulate_goodput(config, role_counts, initial_rate=1, step_factor=2)


def measure_goodput(runner: BenchmarkRunner, url: str, simulated: Series) -> float:
    """The search starts at the simulated goodput to save time, and can move in either direction."""
    workload = simulated.workload.model_copy(update={"rate": simulated.goodput_rate or None})
    series = simulated.model_copy(
        update={"simulated": False, "workload": workload, "runs": [], "goodput": None}
    )
    runner.output_directory.results.series += [simulated, series]
    schedule, endpoint = RequestSchedule(workload), ServerEndpoint(normalize_base_url(url))
    runner.warm_up_server(schedule, endpoint, series.gpus)
    runner.measure_series(series, schedule, lambda: endpoint)
    return series.goodput_rate


def check_scenario(
    scenario: PlannerScenario, runner: BenchmarkRunner, model_directory: Path
) -> bool:
    run_kvbaton("random-model", scenario.model_preset, model_directory)
    config = SimulationConfig(
        scenario.measure_profile(model_directory),
        scenario.workload,
        LOOPBACK_GBPS,
        local_prefill_max_tokens=0,
        token_gap_limit_ms=None,
    )
    planner = Planner(config, scenario.slo, on_run=lambda _: None)
    plan = planner.plan_deployment(scenario.deployments[-1].num_workers)
    config, measured_rates, errors = plan.config, {}, []
    print(f"{'Requests/s':14} simulated  measured  error")
    for role_counts in scenario.deployments:
        simulated = simulate_goodput(config, scenario.slo, role_counts)
        with scenario.start_cluster(config, role_counts) as url:
            measured_rates[role_counts] = measured_rate = measure_goodput(runner, url, simulated)
        predicted_rate = simulated.goodput_rate
        if scenario.has_speed_drift:
            config = replace(config, profile=scenario.measure_profile(model_directory))
            simulated = simulate_goodput(config, scenario.slo, role_counts)
            predicted_rate = (predicted_rate + simulated.goodput_rate) / 2
        errors.append(predicted_rate / max(measured_rate, 1e-9) - 1)
        print(
            f"{role_counts!s:14} {predicted_rate:9.3g} {measured_rate:9.3g} {errors[-1]:+6.0%}",
            flush=True,
        )
    best = max(measured_rates, key=measured_rates.__getitem__)
    print(f"The planner recommends {plan.role_counts}; the best measured deployment is {best}.")
    return max(map(abs, errors)) <= MAX_RELATIVE_ERROR and best == plan.role_counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--output", type=Path, help="the output directory")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with (
        open_output_directory(args.output, []) as output_directory,
        start_local_generators(1) as generators,
        TemporaryDirectory() as scratch_directory,
    ):
        runner = BenchmarkRunner(
            output_directory, generators, ClientSettings(), search_goodput=True, step_factor=1.12
        )
        passed = check_scenario(SCENARIOS[args.scenario], runner, Path(scratch_directory, "model"))
        print(f"Wrote {output_directory.write_report()}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

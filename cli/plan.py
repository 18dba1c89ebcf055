"""The commands `profile` and `plan`."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..bench.flags import select_settings
from ..bench.results.slo import SloSettings
from ..bench.workload.settings import Workload
from ..core.errors import KvbatonError, SettingsError
from ..core.settings.launch import MAX_WORKERS, load_settings
from ..core.settings.roles import RouterSettings, WorkerSettings
from ..core.settings.transfer import TransferSettings
from .bench import PresetOption, select_serve_flags
from .flags import add_settings_flags
from .servers import ConfigOption, ModelArgument

if TYPE_CHECKING:
    from ..bench.planner.search import DeploymentPlan

_PROFILE_FLAGS = WorkerSettings.model_fields.keys() - TransferSettings.model_fields.keys()
# The settings that affect a simulation.
_PLAN_FLAGS = (
    Workload.model_fields.keys() - {"users", "temperature", "top_p", "logprobs", "vocab_size"}
) | {*SloSettings.model_fields, "token_gap_limit_ms", "local_prefill_max_tokens"}


@add_settings_flags(WorkerSettings, only=_PROFILE_FLAGS)
def profile_worker(
    flags: dict[str, Any],
    model: ModelArgument = None,
    config: ConfigOption = None,
    duration_s: Annotated[
        float, typer.Option(metavar="X", min=0, max=3600, help="The minimum profiling time.")
    ] = 30.0,
    output: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")] = Path(
        "profile.json"
    ),
) -> None:
    """Time one worker's steps on this machine, for `kvbaton plan`."""
    if output.exists():
        raise SettingsError(f"{output} exists; choose another --output")
    settings = load_settings(select_serve_flags(flags, model), config).gen_worker
    typer.echo(f"Loading {settings.model}, then timing steps for {duration_s:g} s.", err=True)
    from ..bench.planner.profiler import measure_profile

    profile = measure_profile(settings, duration_s)
    profile.write(output)
    print(f"Wrote {output}: {profile.hardware}; median fit error {profile.median_fit_error:.0%}.")


@add_settings_flags(Workload, SloSettings, RouterSettings, WorkerSettings, only=_PLAN_FLAGS)
def plan_deployment(
    flags: dict[str, Any],
    profile: Annotated[Path, typer.Argument(metavar="PROFILE", help="From `kvbaton profile`.")],
    gpus: Annotated[int, typer.Option(metavar="N", min=1, max=MAX_WORKERS, help="The GPU budget.")],
    link_gbps: Annotated[
        float, typer.Option(metavar="X", min=0.001, help="Each worker's bandwidth, in Gbit/s.")
    ] = 100.0,
    preset: PresetOption = None,
    simulated_workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=2,
            help="Simulate N workers, and scale the result. Default: as many as a fixed CPU "
            "time budget allows.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write results.json and report.html.")
    ] = None,
) -> None:
    """Simulate aggregated and disaggregated deployments, and recommend one."""
    from rich.console import Console
    from rich.text import Text

    from ..bench.planner.profile import Profile
    from ..bench.planner.search import Planner
    from ..bench.planner.simulation import SimulationConfig
    from ..bench.results.output_directory import open_output_directory
    from ..cluster.gc_tuning import freeze_gc_heap

    worker_profile = Profile.read(profile)
    freeze_gc_heap()
    if not math.isfinite(link_gbps):
        raise SettingsError("--link-gbps must be a finite number")
    config = SimulationConfig(
        worker_profile,
        Workload.from_flags(flags, preset, search_goodput=True),
        link_gbps,
        select_settings(RouterSettings, flags).local_prefill_max_tokens,
        select_settings(WorkerSettings, worker_profile.settings | flags).token_gap_limit_ms,
    )
    with open_output_directory(output, []) if output else nullcontext() as output_directory:
        with Console(stderr=True).status("") as status:
            planner = Planner(
                config,
                select_settings(SloSettings, flags),
                on_run=lambda description: status.update(Text(description)),
                keep_local_prefill="local_prefill_max_tokens" in flags,
            )
            plan = planner.plan_deployment(gpus, simulated_workers)
        _print_goodput_runs(plan)
        if output_directory:
            output_directory.results.series = plan.series
            output_directory.save_results()
            print(f"Wrote {output_directory.write_report()} and results.json.")
    _print_recommendation(plan, gpus)


def _print_goodput_runs(plan: "DeploymentPlan") -> None:
    from ..bench.results.schema import Results
    from ..bench.results.tables import print_results

    series = [each.model_copy(update={"runs": [each.get_goodput_run()]}) for each in plan.series]
    print_results(Results(series=series))


def _print_recommendation(plan: "DeploymentPlan", num_gpus: int) -> None:
    if not plan.goodput:
        if errors := plan.series[0].runs_by_rate[0].errors:
            raise KvbatonError(f"simulated requests failed at every rate: {next(iter(errors))}")
        raise KvbatonError(
            "no simulated deployment met the SLO; raise --ttft-limit-ms or --gap-limit-ms, or "
            "start from a lower --rate"
        )
    if (num_simulated := plan.series[0].gpus) < num_gpus:
        print(f"{num_simulated} of the {num_gpus} GPUs were simulated; the result is scaled up.")
    mode = "disaggregated" if plan.role_counts.ctx else "aggregated"
    goodput = float(f"{plan.goodput:.3g}")
    print(
        f"Use {mode} serving: {plan.role_counts} has a goodput of {goodput:,.12g} requests/s "
        "(simulated)."
    )
    print(f"\n  {plan.serve_command}")

"""The commands `bench`, `sweep`, `report` and `random-model`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..bench.flags import select_settings
from ..bench.load.settings import ClientSettings
from ..bench.model_presets import MODEL_PRESETS
from ..bench.results.slo import SloSettings
from ..bench.workload.presets import WORKLOAD_PRESETS
from ..bench.workload.settings import Workload
from ..core.errors import KvbatonError, SettingsError
from ..core.settings.launch import MAX_WORKERS, SETTINGS_MODELS
from ..core.settings.roles import RouterSettings
from .flags import add_settings_flags
from .servers import ConfigOption, ModelArgument

if TYPE_CHECKING:
    from ..bench.results.output_directory import OutputDirectory

_DEFAULT_URL = f"http://127.0.0.1:{RouterSettings.model_fields['port'].default}"
_PRESET_HELP = f"One of {', '.join(WORKLOAD_PRESETS)}; NAME:RATE sets a rate. Flags override it."
_BENCH_MODELS = (Workload, SloSettings, ClientSettings)
_BENCH_FLAGS = {name for model in _BENCH_MODELS for name in model.model_fields}
_SERVE_FLAGS = {name for model in SETTINGS_MODELS for name in model.model_fields} - {"ctx", "gen"}

PresetOption = Annotated[str | None, typer.Option(metavar="NAME", help=_PRESET_HELP)]
_LabelOption = Annotated[str, typer.Option(metavar="TEXT", help="The results' label in reports.")]
_OutputOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The output directory. Default: bench-DATE-TIME."),
]


@add_settings_flags(*_BENCH_MODELS)
def run_benchmark(
    flags: dict[str, Any],
    url: Annotated[
        str | None,
        typer.Option("--url", help=f"Any OpenAI-compatible server. Default: {_DEFAULT_URL}."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="A router's public gRPC port, instead of --url."),
    ] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Connect to --target with TLS.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the server's first model.")
    ] = None,
    preset: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"{_PRESET_HELP} May be repeated.")
    ] = None,
    goodput: Annotated[
        bool,
        typer.Option(
            "--goodput", help="Find the highest rate at which 90% of requests are within the SLO."
        ),
    ] = False,
    gpus: Annotated[int, typer.Option(metavar="N", min=1, help="The server's GPU count.")] = 1,
    label: _LabelOption = "",
    output: _OutputOption = None,
) -> None:
    """Benchmark a server, and report its latency, throughput and goodput."""
    from ..bench.benchmark_runner import BenchmarkRunner
    from ..bench.load.endpoint import ServerEndpoint, normalize_base_url
    from ..bench.load.load_generator_pool import start_local_generators
    from ..bench.load.probe import probe_endpoint
    from ..bench.results.output_directory import open_output_directory
    from ..bench.results.schema import Series
    from ..bench.workload.schedule import RequestSchedule

    if (url or model) if target else tls:
        raise SettingsError("--url and --model are for HTTP; --target and --tls are for gRPC")
    preset_names: list[str | None] = [*preset] if preset else [None]
    schedules = [
        RequestSchedule(Workload.from_flags(flags, name, search_goodput=goodput))
        for name in preset_names
    ]
    slo = select_settings(SloSettings, flags)
    client_settings = select_settings(ClientSettings, flags)
    address = target or normalize_base_url(url or _DEFAULT_URL)
    endpoint = probe_endpoint(ServerEndpoint(address, model, tls=tls), client_settings)
    server = {
        "address": endpoint.address,
        "model": endpoint.model,
        "form": endpoint.prompt_format,
        "extensions": endpoint.use_extensions,
    }
    planned_series = [
        Series(
            label=" ".join(filter(None, (label, name))) or Path(endpoint.model or "server").name,
            gpus=gpus,
            workload=schedule.workload,
            goal=slo,
            server=server,
        )
        for name, schedule in zip(preset_names, schedules, strict=True)
    ]
    with (
        open_output_directory(output, planned_series) as output_directory,
        start_local_generators(client_settings.generators) as generators,
    ):
        runner = BenchmarkRunner(output_directory, generators, client_settings, goodput)
        for series, schedule in zip(output_directory.results.series, schedules, strict=True):
            runner.measure_series(series, schedule, lambda: endpoint)
        _report_results(output_directory)


@add_settings_flags(*_BENCH_MODELS, *SETTINGS_MODELS, only=_BENCH_FLAGS | _SERVE_FLAGS)
def run_sweep(
    flags: dict[str, Any],
    model: ModelArgument = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_WORKERS, help="Try every CTX:GEN ratio of N workers."
        ),
    ] = None,
    layout: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CTX:GEN", help="Try these role counts; 0:N is aggregated. May be repeated."
        ),
    ] = None,
    preset: PresetOption = None,
    goodput: Annotated[
        bool, typer.Option(help="Search for each deployment's goodput, or run the workload once.")
    ] = True,
    grpc: Annotated[bool, typer.Option("--grpc", help="Send over gRPC instead of HTTP.")] = False,
    config: ConfigOption = None,
    label: _LabelOption = "",
    output: _OutputOption = None,
) -> None:
    """Benchmark aggregated and disaggregated deployments. Reuse --output to resume."""
    from ..bench.benchmark_runner import BenchmarkRunner
    from ..bench.deployment_sweep import DeploymentSweep
    from ..bench.results.output_directory import open_output_directory
    from ..bench.role_counts import RoleCounts, enumerate_role_counts
    from ..bench.workload.schedule import RequestSchedule

    if bool(workers) == bool(layout):
        raise SettingsError("pass either --workers N or --layout CTX:GEN")
    if workers:
        deployments = enumerate_role_counts(workers)
    else:
        deployments = list(dict.fromkeys(map(RoleCounts.parse, layout or ())))
    schedule = RequestSchedule(Workload.from_flags(flags, preset, search_goodput=goodput))
    slo = select_settings(SloSettings, flags)
    client_settings = select_settings(ClientSettings, flags)
    serve_flags = select_serve_flags(flags, model)
    sweep = DeploymentSweep(serve_flags, config, client_settings, use_grpc=grpc)
    planned_series = [
        sweep.create_series(role_counts, label, schedule.workload, slo)
        for role_counts in deployments
    ]
    with (
        open_output_directory(output, planned_series, resume=True) as output_directory,
        sweep.start_generators() as generators,
    ):
        typer.echo(
            f"To resume after an interruption, repeat with --output {output_directory.path}",
            err=True,
        )
        runner = BenchmarkRunner(output_directory, generators, client_settings, goodput)
        for series in output_directory.results.series:
            sweep.measure_series(runner, series, schedule)
        _report_results(output_directory)


# The parameter names `folders` and `folder` are in the public listing, tests/cli/surface.txt.
def merge_reports(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Output directories of bench, sweep or plan."),
    ],
    output: _OutputOption = None,
) -> None:
    """Merge several results into one report."""
    from ..bench.results.output_directory import open_output_directory, read_all_series

    with open_output_directory(output, read_all_series(folders)) as output_directory:
        output_directory.save_results()
        _report_results(output_directory)


def create_random_model(
    shape: Annotated[
        str,
        typer.Argument(
            metavar="SHAPE",
            help=f"{', '.join(MODEL_PRESETS)}, or a model whose config.json is used.",
        ),
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
) -> None:
    """Write a checkpoint with random weights, to benchmark a server without a download."""
    from ..bench.random_model import write_random_model

    write_random_model(shape, folder.expanduser())
    print(f"Wrote {folder}; pass it to `kvbaton serve` as MODEL.")


def select_serve_flags(flags: dict[str, Any], model: str | None) -> dict[str, Any]:
    serve_flags = {name: value for name, value in flags.items() if name in _SERVE_FLAGS}
    return serve_flags if model is None else {"model": model, **serve_flags}


def _report_results(output_directory: "OutputDirectory") -> None:
    from ..bench.results.tables import print_results

    results = output_directory.results
    report_path = output_directory.write_report()
    print_results(results)
    print(f"Wrote {report_path} and results.json.")
    if results.failed == results.requests:
        raise KvbatonError("no request succeeded")

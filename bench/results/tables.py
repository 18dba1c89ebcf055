"""The tables and warnings that the terminal output and the HTML report share."""

from collections.abc import Iterator
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .schema import LatencyStats, Results, Run, Series
from .slo import REQUIRED_SLO_ATTAINMENT

_NON_TERMINAL_WIDTH = 200


class ResultTable(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def build_tables(results: Results) -> list[ResultTable]:
    """Return those of the goodput, run and stage tables that have rows."""
    runs = [(series, run) for series in results.series for run in series.runs_by_rate]
    stage_names = list(dict.fromkeys(name for _, run in runs for name in run.stages_ms))
    latency_columns = ["TTFT\np50/p99 ms", "ITL\np50/p99 ms"]
    slo_descriptions = dict.fromkeys(
        f"TTFT {slo.ttft_limit_ms:g} ms, p99 inter-token latency (ITL) {slo.gap_limit_ms:g} ms"
        for slo in (series.goal for series in results.series)
    )
    tables = [
        ResultTable(
            f"Goodput: the highest rate at which {REQUIRED_SLO_ATTAINMENT:.0%} of requests are "
            "within the SLO",
            ["", "Requests/s", "Per GPU", "TTFT\nlimit, ms", "ITL\nlimit, ms"],
            [_build_goodput_row(series) for series in results.series if series.goodput],
        ),
        ResultTable(
            f"Runs; SLO: {' or '.join(slo_descriptions)}",
            ["", "Sent", "Failed", "Tokens/s", "Per GPU", *latency_columns, "Within\nSLO"],
            [_build_run_row(series, run) for series, run in runs],
        ),
        ResultTable(
            "Stages: mean time in the server, ms",
            ["", *map(str.capitalize, stage_names), "Cached"],
            [_build_stage_row(series, run, stage_names) for series, run in runs if run.stages_ms],
        ),
    ]
    return [table for table in tables if table.rows]


def iter_warnings(results: Results) -> Iterator[str]:
    """Yield each run's errors and warnings, without the control characters a server may send."""
    for series in results.series:
        for run in series.runs_by_rate:
            errors = [f"{count} failed with: {error}" for error, count in run.errors.items()]
            for message in (*errors, *run.warnings):
                printable_message = "".join(filter(str.isprintable, message))
                yield f"{format_run_name(series, run.rate)}: {printable_message}"


def print_results(results: Results) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _NON_TERMINAL_WIDTH
    for table in reversed(build_tables(results)):
        rich_table = Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for index, column in enumerate(table.columns):
            rich_table.add_column(column, justify="right" if index else "left", overflow="fold")
        for row in table.rows:
            rich_table.add_row(*map(Text, row))
        console.print(Text(f"\n{table.title}", "bold"), rich_table)
    console.print()
    for warning in iter_warnings(results):
        console.print(warning, style="yellow", soft_wrap=True)


def format_run_name(series: Series, rate: float | None) -> str:
    return f"{series.title} at {rate:g}/s" if rate else series.title


def _build_goodput_row(series: Series) -> list[str]:
    assert series.goodput
    return [
        series.title,
        str(series.goodput),
        f"{series.goodput.rate / series.gpus:.3g}" if series.goodput.rate else "-",
        f"{series.goal.ttft_limit_ms:g}",
        f"{series.goal.gap_limit_ms:g}",
    ]


def _build_run_row(series: Series, run: Run) -> list[str]:
    return [
        format_run_name(series, run.rate),
        f"{run.requests:,}",
        f"{run.failed:,}",
        _format_number(run.tokens_per_s),
        _format_number(run.tokens_per_s_per_gpu),
        _format_percentiles(run.ttft_ms),
        _format_percentiles(run.gap_ms),
        f"{run.share_on_time:.0%}",
    ]


def _build_stage_row(series: Series, run: Run, stage_names: list[str]) -> list[str]:
    means = [
        _format_number(run.stages_ms[name].mean) if name in run.stages_ms else "-"
        for name in stage_names
    ]
    cache_hit_rate = run.cached_tokens / max(1, run.prompt_tokens)
    return [format_run_name(series, run.rate), *means, f"{cache_hit_rate:.0%}"]


def _format_percentiles(stats: LatencyStats | None) -> str:
    return f"{_format_number(stats.p50)} / {_format_number(stats.p99)}" if stats else "-"


def _format_number(value: float) -> str:
    num_decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{num_decimals}f}"

"""Renders results as one self-contained HTML page without scripts."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from .schema import Results, Series
from .slo import REQUIRED_SLO_ATTAINMENT
from .tables import build_tables, iter_warnings

_RC_PARAMS: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
_WIDTH_INCHES = 11
_MARKERS = "osD^v<>"
_STAGE_COLORS = {"queue": "#bdbdbd", "prefill": "#e69f00", "transfer": "#cc79a7"}
_DECODE_COLOR = "#a6cee3"
# A latency axis is logarithmic from this ratio of its maximum to its minimum.
_LOG_SCALE_RATIO = 30


def render_report(results: Results) -> str:
    all_series = [series for series in results.series if series.runs]
    plotters: dict[str, Callable[[list[Series]], Figure | None]] = {
        "Goodput by deployment": _plot_goodput,
        "Latency against throughput; dashed lines are the SLO": _plot_latency_curves,
        "Timeline of the request with the median TTFT; ticks are tokens": _plot_timelines,
    }
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        # The browser renders the text, so glyphs missing from matplotlib's fonts do not matter.
        warnings.filterwarnings("ignore", "Glyph")
        images = {
            title: _encode_svg(figure)
            for title, plot in plotters.items()
            if all_series and (figure := plot(all_series))
        }
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        results=results,
        images=images,
        tables=build_tables(results),
        warnings=list(iter_warnings(results)),
    )


def _encode_svg(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(buffer.getvalue()).decode()


def _wrap_title(series: Series) -> str:
    return textwrap.fill(
        series.title, 44, max_lines=2, placeholder="… (simulated)" if series.simulated else "…"
    )


def _plot_goodput(all_series: list[Series]) -> Figure | None:
    bars = [(index, series) for index, series in enumerate(all_series) if series.goodput]
    if not bars:
        return None
    figure = Figure((_WIDTH_INCHES, 0.8 + 0.42 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for row, (index, series) in enumerate(bars):
        bar = axes.barh(row, series.goodput_rate, color=f"C{index}", hatch="//" * series.simulated)
        axes.bar_label(bar, [str(series.goodput)], padding=4)
    axes.set_yticks(range(len(bars)), [_wrap_title(series) for _, series in bars])
    axes.set_xlabel(f"Requests/s at which {REQUIRED_SLO_ATTAINMENT:.0%} are within the SLO")
    axes.margins(x=0.12)
    axes.set_xlim(left=0)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    return figure


def _plot_latency_curves(all_series: list[Series]) -> Figure:
    figure = Figure((_WIDTH_INCHES, 3.7 + 0.12 * len(all_series)), layout="constrained")
    ttft_axes, itl_axes, slo_axes = figure.subplots(1, 3, sharex=True)
    lines = []
    for index, series in enumerate(all_series):
        runs = series.runs_by_rate
        throughputs = [run.tokens_per_s_per_gpu for run in runs]
        ttfts_ms = [run.ttft_ms.p90 if run.ttft_ms else math.nan for run in runs]
        itls_ms = [run.gap_ms.p99 if run.gap_ms else math.nan for run in runs]
        style = f"C{index % 10}{_MARKERS[index % len(_MARKERS)]}{':' if series.simulated else '-'}"
        ttft_axes.plot(throughputs, ttfts_ms, style)
        itl_axes.plot(throughputs, itls_ms, style)
        lines += slo_axes.plot(throughputs, [100 * run.share_on_time for run in runs], style)
    slos = [series.goal for series in all_series]
    _annotate_axes(ttft_axes, "TTFT, p90 (ms)", {slo.ttft_limit_ms for slo in slos})
    _annotate_axes(itl_axes, "Inter-token latency, p99 (ms)", {slo.gap_limit_ms for slo in slos})
    _annotate_axes(slo_axes, "Requests within the SLO (%)", {100 * REQUIRED_SLO_ATTAINMENT})
    slo_axes.set_ylim(-3, 103)
    slo_axes.set_xlim(0, 1.08 * slo_axes.dataLim.x1 or 1)
    _set_latency_scale(ttft_axes)
    _set_latency_scale(itl_axes)
    figure.legend(lines, list(map(_wrap_title, all_series)), loc="outside lower center", ncols=3)
    return figure


def _annotate_axes(axes: Axes, title: str, limits: set[float]) -> None:
    axes.set(title=title, xlabel="Output tokens/s per GPU")
    for limit in limits:
        axes.axhline(limit, color="#777777", linestyle="--", linewidth=1)


def _set_latency_scale(axes: Axes) -> None:
    low, high = axes.get_ylim()
    if high < _LOG_SCALE_RATIO * max(axes.dataLim.y0, 1e-3):
        axes.set_ylim(0, high + 0.05 * low)
    else:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _plot_timelines(all_series: list[Series]) -> Figure | None:
    timelines = [
        (series, timeline)
        for series in all_series
        if (timeline := series.get_goodput_run().timeline)
    ]
    if not timelines:
        return None
    figure = Figure((_WIDTH_INCHES, 1.2 + 0.45 * len(timelines)), layout="constrained")
    axes, stage_bars = figure.subplots(), {}
    for row, (_, timeline) in enumerate(timelines):
        start_ms = timeline.late_ms
        for stage, duration_ms in timeline.stages_ms.items():
            color = _STAGE_COLORS.get(stage, _DECODE_COLOR)
            stage_bars[stage] = axes.barh(row, duration_ms, 0.6, start_ms, color=color)[0]
            start_ms += duration_ms
        axes.vlines(timeline.arrivals_ms, row - 0.15, row + 0.15, color="#222222", linewidth=0.6)
    axes.set_yticks(range(len(timelines)), [_wrap_title(series) for series, _ in timelines])
    axes.set(xlabel="Milliseconds from the scheduled send time", ylim=(len(timelines) - 0.5, -0.5))
    axes.set_xlim(left=0)
    axes.grid(axis="y", visible=False)
    if stage_bars:
        figure.legend(stage_bars.values(), stage_bars.keys(), loc="outside lower center", ncols=4)
    return figure

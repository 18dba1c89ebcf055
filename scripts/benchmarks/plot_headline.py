"""Draws the README's plot from the outputs of the `server` and `ray_sweep` benchmarks."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvbaton.bench.results.output_directory import RESULTS_FILE
from kvbaton.bench.results.schema import Results

from ..support.logged_processes import ROOT

PLOT_PATH = ROOT / "docs" / "headline.svg"
COLORS = ("#1f77b4", "#b0b0b0")
BAR_HEIGHT = 0.38

# Maps a group's label to the labels and values of its two bars.
BarGroups = dict[str, dict[str, float]]


def draw_bar_groups(axes: Axes, groups: BarGroups, title: str, number_format: str) -> None:
    for index, label in enumerate(next(iter(groups.values()))):
        positions = [row + (index - 0.5) * BAR_HEIGHT for row in range(len(groups))]
        values = [group[label] for group in groups.values()]
        bars = axes.barh(positions, values, BAR_HEIGHT, label=label, color=COLORS[index])
        axes.bar_label(bars, fmt=number_format, padding=3)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set(title=title, xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)


def read_throughputs(path: Path) -> BarGroups:
    return {
        "1 user" if num_users == "1" else f"{num_users} users": throughputs
        for num_users, throughputs in json.loads(path.read_text()).items()
    }


def read_goodputs(sweep_directory: Path) -> BarGroups:
    groups: BarGroups = {}
    for link in ("fast", "slow"):
        for series in reversed(Results.read(sweep_directory / link / RESULTS_FILE).series):
            link_label, _, deployment = series.label.partition(": ")
            if series.server["ctx"]:
                deployment = f"disaggregated, {deployment}"
            groups.setdefault(link_label, {})[deployment] = series.goodput_rate
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("throughputs", type=Path, help="the --output file of `server`")
    parser.add_argument("sweeps", type=Path, help="the output directory of `ray_sweep`")
    parser.add_argument("--title", required=True, help="the model and the hardware")
    args = parser.parse_args()
    throughputs, goodputs = read_throughputs(args.throughputs), read_goodputs(args.sweeps)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure = Figure((9, 2.7), layout="constrained")
        left, right = figure.subplots(1, 2)
        draw_bar_groups(left, throughputs, "Output tokens/s", "%.0f")
        draw_bar_groups(right, goodputs, "Requests/s within a tight ITL limit", "%.2f")
        figure.suptitle(args.title, fontweight="bold")
        figure.savefig(PLOT_PATH, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

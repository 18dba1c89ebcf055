"""Renders a cluster's status as a table."""

import asyncio
import json
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

from rich import filesize
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from ..client.admin import Admin
from ..core.errors import UnavailableError

_REFRESH_INTERVAL_S = 1.0
_STATE_FLAGS = ("draining", "suspended", "behind")

# The live view is truncated to the terminal's width, so the columns that change come first.
_COLUMNS: Mapping[str, Callable[[dict[str, Any]], object]] = {
    "id": lambda worker: worker["id"],
    "state": lambda worker: next((flag for flag in _STATE_FLAGS if worker[flag]), "serving"),
    "running": lambda worker: worker["running"],
    "waiting": lambda worker: worker["waiting"],
    "blocks": lambda worker: f"{worker['blocks_used']}/{worker['num_blocks']}",
    "KV out": lambda worker: filesize.decimal(worker["kv_bytes_sent"]),
    "KV in": lambda worker: filesize.decimal(worker["kv_bytes_received"]),
    "host": lambda worker: worker["host"],
    "pid": lambda worker: worker["pid"],
    "weights": lambda worker: f"v{worker['weight_version']}",
    "build": lambda worker: worker["build"],
    "transports": lambda worker: ",".join(sorted(set(worker["transports"].values()))),
}


def print_status(status: dict[str, Any]) -> None:
    # A fixed width, so that rows are not truncated to the terminal's.
    Console(width=10_000).print(render_status(status))


async def watch_status(admin: Admin) -> None:
    with Live(render_status(await admin.status()), auto_refresh=False) as live:
        while True:
            live.refresh()
            await asyncio.sleep(_REFRESH_INTERVAL_S)
            try:
                live.update(render_status(await admin.status()))
            except UnavailableError as error:
                live.update(_escape_text(error))


async def watch_status_json(admin: Admin) -> None:
    while True:
        print(json.dumps(await admin.status()), flush=True)
        await asyncio.sleep(_REFRESH_INTERVAL_S)


def render_status(status: dict[str, Any]) -> RenderableType:
    summary = [status["model"], f"{status['queued_requests']} queued"]
    if status["max_model_len"]:
        summary.append(f"up to {status['max_model_len']} tokens")
    if target := status["target"]:
        summary.append(f"target {target['ctx']} ctx and {target['gen']} gen")
    rejections = [
        _escape_text("Rejected pid {pid} on {host} (build {build}): {reason}".format_map(rejection))
        for rejection in status["refusals"]
    ]
    workers = (
        _render_workers(status["workers"]) if status["workers"] else Text("No worker has joined.")
    )
    return Group(_escape_text(", ".join(summary)), workers, *rejections)


def _render_workers(workers: list[dict[str, Any]]) -> RenderableType:
    latest_version = max(worker["weight_version"] for worker in workers)
    rows = [list(_COLUMNS)]
    for worker in sorted(workers, key=itemgetter("role", "host", "pid")):
        values = worker | {"behind": worker["weight_version"] < latest_version}
        rows.append([str(get_cell(values)) for get_cell in _COLUMNS.values()])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [_escape_text("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows]
    lines[0].stylize("bold")
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def _escape_text(value: object) -> Text:
    """Peers supply these strings, so markup and terminal escape codes must not be interpreted."""
    return Text("".join(char if char.isprintable() else " " for char in str(value)))

"""The command table. Commands import their dependencies lazily, so that --help is fast."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ..core.errors import KvbatonError
from ..core.handshake import PACKAGE_VERSION
from . import admin, bench, generate, plan, servers, weights

COMMANDS: dict[str, Callable[..., None]] = {
    "serve": servers.start_cluster,
    "down": servers.stop_cluster,
    "router": servers.start_router,
    "ctx-worker": servers.start_ctx_worker,
    "gen-worker": servers.start_gen_worker,
    "generate": generate.generate_text,
    "status": admin.show_status,
    "drain": admin.drain_worker,
    "scale": admin.scale_cluster,
    "update-weights": weights.update_weights,
    "sleep": weights.sleep_workers,
    "wake": weights.wake_workers,
    "bench": bench.run_benchmark,
    "sweep": bench.run_sweep,
    "report": bench.merge_reports,
    "random-model": bench.create_random_model,
    "profile": plan.profile_worker,
    "plan": plan.plan_deployment,
}


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        # Pretty tracebacks can print local variables, among them prompts and the cluster token.
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_handle_global_options)
    for name, command in COMMANDS.items():
        app.command(name)(command)
    return app


def main() -> None:
    try:
        build_app()(prog_name="kvbaton")
    except KvbatonError as error:
        sys.exit(f"error: {error}")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"kvbaton {PACKAGE_VERSION}")
        raise typer.Exit


def _handle_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM server with disaggregated prefill and decode."""

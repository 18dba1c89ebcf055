"""The commands that start and stop servers."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.cluster_token import get_cluster_token
from ..core.handshake import Role
from ..core.settings.base import NodeSettings
from ..core.settings.launch import SETTINGS_MODELS, ServeSettings, load_settings
from ..core.settings.roles import RouterSettings, WorkerSettings
from .admin import DEFAULT_CONTROL_PORT, DEFAULT_ROUTER, RouterAddress, validate_address
from .flags import add_settings_flags

ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help=f"A Hugging Face model name or a directory. Default: {NodeSettings().model}.",
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE.yaml", help="Settings, or a NeMo-RL file. Flags override it."
    ),
]


@add_settings_flags(*SETTINGS_MODELS)
def start_cluster(
    flags: dict[str, Any],
    model: ModelArgument = None,
    config: ConfigOption = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once ready, and serve until `kvbaton down`.")
    ] = False,
) -> None:
    """Start a router and its workers."""
    from ..cluster import background
    from ..cluster.process import run_as_process_main
    from .banner import print_detached, print_ready

    with run_as_process_main("router"):
        settings = _load_settings(flags, model, config)
        if detach:
            cluster = background.start_detached(settings)
            print_ready(cluster, settings.router)
            print_detached(cluster)
        else:
            from ..cluster.launcher import serve_cluster

            serve_cluster(settings, lambda cluster: print_ready(cluster, settings.router))


def stop_cluster(
    control_port: Annotated[
        int, typer.Option(metavar="N", help="The control port of the server to stop.")
    ] = DEFAULT_CONTROL_PORT,
) -> None:
    """Stop a server that `serve --detach` started on this machine."""
    from ..cluster import background

    background.stop_detached(control_port)
    print("The server has stopped.")


@add_settings_flags(RouterSettings)
def start_router(
    flags: dict[str, Any],
    model: ModelArgument = None,
    config: ConfigOption = None,
    follow: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            callback=validate_address,
            help="Run as a secondary router of the primary router at this control port.",
        ),
    ] = None,
) -> None:
    """Start only a router, which workers then join."""
    from ..cluster.entrypoints import serve_router
    from ..cluster.process import run_as_process_main
    from .banner import print_listening

    with run_as_process_main("router"):
        serve_router(_load_settings(flags, model, config).router, follow, print_listening)


def _build_worker_command(role: Role, summary: str) -> Any:
    def start_worker(
        flags: dict[str, Any],
        model: ModelArgument = None,
        router: RouterAddress = DEFAULT_ROUTER,
        config: ConfigOption = None,
    ) -> None:
        from ..cluster.entrypoints import serve_worker
        from ..cluster.process import run_as_process_main

        with run_as_process_main(role):
            settings = _load_settings(flags, model, config).get_worker_settings(role)
            serve_worker({role: settings}, router, get_cluster_token())

    start_worker.__doc__ = summary
    return add_settings_flags(WorkerSettings)(start_worker)


start_ctx_worker = _build_worker_command("ctx", "Start a context worker, which prefills prompts.")
start_gen_worker = _build_worker_command("gen", "Start a generation worker, which decodes.")


def _load_settings(flags: dict[str, Any], model: str | None, config: Path | None) -> ServeSettings:
    return load_settings(flags if model is None else {**flags, "model": model}, config)

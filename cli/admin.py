"""The commands that use a router's control port."""

import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import SettingsError
from ..core.settings.base import NodeSettings
from ..core.settings.launch import MAX_WORKERS, parse_settings
from ..core.settings.roles import RouterSettings
from .flags import add_settings_flags

if TYPE_CHECKING:
    from ..client.weights import WeightsAdmin

DEFAULT_CONTROL_PORT = RouterSettings().control_port
DEFAULT_ROUTER = f"127.0.0.1:{DEFAULT_CONTROL_PORT}"


def validate_address(address: str | None) -> str | None:
    if address is None:
        return None
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and len(port) <= 5):
        raise SettingsError(
            f"a router's address must be HOST:PORT, such as {DEFAULT_ROUTER}, not {address!r}"
        )
    return address


RouterAddress = Annotated[
    str,
    typer.Option(metavar="HOST:PORT", callback=validate_address, help="The router's control port."),
]
add_connection_flags = add_settings_flags(NodeSettings, only=("cluster_tls_ca", "peer_timeout_s"))


def run_admin_command[ResultT](
    router: str, flags: dict[str, Any], action: Callable[["WeightsAdmin"], Awaitable[ResultT]]
) -> ResultT:
    """Connect to `router` with the connection `flags`, and return the result of `action`."""
    import asyncio

    from ..client.weights import WeightsAdmin

    async def run() -> ResultT:
        async with WeightsAdmin(router, settings=parse_settings(NodeSettings, flags)) as admin:
            return await action(admin)

    return asyncio.run(run())


@add_connection_flags
def show_status(
    flags: dict[str, Any],
    router: RouterAddress = DEFAULT_ROUTER,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
) -> None:
    """Show the workers, their load, and any that were rejected."""
    from . import status_view

    if watch:
        run_admin_command(
            router, flags, status_view.watch_status_json if as_json else status_view.watch_status
        )
    elif as_json:
        print(json.dumps(run_admin_command(router, flags, lambda admin: admin.status())))
    else:
        status_view.print_status(run_admin_command(router, flags, lambda admin: admin.status()))


@add_connection_flags
def drain_worker(
    flags: dict[str, Any],
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="Its id or pid, from `status`.")],
    router: RouterAddress = DEFAULT_ROUTER,
) -> None:
    """Migrate a worker's requests to other workers, and stop it."""
    run_admin_command(router, flags, lambda admin: admin.drain(worker))
    print(f"Worker {worker} has been drained.")


@add_connection_flags
def scale_cluster(
    flags: dict[str, Any],
    ctx: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=MAX_WORKERS, help="Context workers.")
    ] = None,
    gen: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_WORKERS, help="Generation workers.")
    ] = None,
    router: RouterAddress = DEFAULT_ROUTER,
) -> None:
    """Change the number of workers in each role."""
    if ctx is None and gen is None:
        raise SettingsError("pass --ctx, --gen or both")
    target = run_admin_command(router, flags, lambda admin: admin.scale(ctx, gen))
    print(f"The target is now {target['ctx']} ctx and {target['gen']} gen.")
    print(
        "`kvbaton serve` starts any that are missing; with `kvbaton router`, start them yourself."
    )

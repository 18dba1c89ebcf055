"""The commands for weight updates, sleep and wake."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .admin import DEFAULT_ROUTER, RouterAddress, add_connection_flags, run_admin_command

RunningOption = Annotated[
    Literal["finish", "abort", "recompute"],
    typer.Option(help="Running requests finish first, fail, or resume with recomputed KV."),
]


@add_connection_flags
def update_weights(
    flags: dict[str, Any],
    path: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A checkpoint directory that every worker can read."),
    ],
    running: RunningOption = "finish",
    router: RouterAddress = DEFAULT_ROUTER,
) -> None:
    """Load new weights for the same model on all workers."""
    version = run_admin_command(
        router, flags, lambda admin: admin.update_weights(path, running=running)
    )
    print(f"The weights are now version {version}.")


@add_connection_flags
def sleep_workers(
    flags: dict[str, Any],
    weights: Annotated[
        bool, typer.Option("--weights", help="Also offload the weights to host memory.")
    ] = False,
    running: RunningOption = "finish",
    router: RouterAddress = DEFAULT_ROUTER,
) -> None:
    """Free the KV cache's memory; requests wait for `wake`."""
    run_admin_command(router, flags, lambda admin: admin.sleep(weights=weights, running=running))
    print("The workers are asleep.")


@add_connection_flags
def wake_workers(flags: dict[str, Any], router: RouterAddress = DEFAULT_ROUTER) -> None:
    """Reallocate the memory that `sleep` freed, and resume serving."""
    run_admin_command(router, flags, lambda admin: admin.wake())
    print("The workers are awake.")

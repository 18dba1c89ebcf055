"""The lifecycle of a worker process: load the model, join the router, serve, and drain."""

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from ..core.errors import SettingsError
from ..core.handshake import Role
from ..core.settings.roles import WorkerSettings
from ..core.tasks import gather_or_cancel, wait_for_first
from ..ctx_worker.prefill_handler import PrefillHandler
from ..engine.model_runner.factory import RunnerFactory
from ..engine.model_runner.model_runner import ModelRunner
from ..gen_worker.decode_handler import DecodeHandler
from ..models.hub import resolve_model
from ..worker.command_handler import CommandHandler
from ..worker.router_connection_manager import RouterConnectionManager
from ..worker.runtime import WorkerRuntime
from .gc_tuning import freeze_gc_heap

_HANDLER_TYPES: Mapping[Role, type[CommandHandler]] = {"ctx": PrefillHandler, "gen": DecodeHandler}


async def run_worker(
    roles: Mapping[Role, WorkerSettings],
    router_address: str,
    token: str,
    shutdown_event: asyncio.Event,
    runner_factory: RunnerFactory | None = None,
) -> None:
    """Load the model and serve until drained. Two `roles` share the weights and the KV cache."""
    settings = _get_shared_settings(roles)
    model_directory = await asyncio.to_thread(resolve_model, settings.model, weights=True)
    # Load in a thread that exits afterwards, together with its OpenMP thread team. With more
    # threads than cores, even idle ones, OpenMP sleeps between operations, and a CPU step takes
    # about 50% longer.
    loader = ThreadPoolExecutor(1)
    runtime_future = loader.submit(
        WorkerRuntime,
        settings,
        model_directory,
        token,
        colocated=len(roles) > 1,
        runner_factory=runner_factory or ModelRunner,
    )
    loader.shutdown(wait=False)
    runtime = await asyncio.wrap_future(runtime_future)
    freeze_gc_heap()
    await serve_roles(runtime, roles, router_address, shutdown_event)


async def serve_roles(
    runtime: WorkerRuntime,
    roles: Iterable[Role],
    router_address: str,
    shutdown_event: asyncio.Event,
) -> None:
    """Serve until a drain completes. The router or `shutdown_event` starts the drain."""

    async def drain_on_shutdown() -> None:
        await shutdown_event.wait()
        runtime.drain(next_role=None)
        await asyncio.Future()  # Cancelled when run_connections returns, after the drain.

    async def run_connections() -> None:
        current_roles = list(roles)
        while True:
            await gather_or_cancel(
                *(
                    RouterConnectionManager(runtime, _HANDLER_TYPES[role], router_address).run()
                    for role in current_roles
                )
            )
            if (next_role := runtime.finish_drain()) is None:
                return
            current_roles = [next_role]

    try:
        await runtime.start()
        await wait_for_first(run_connections(), runtime.run(), drain_on_shutdown())
    finally:
        await runtime.close()


def _get_shared_settings(roles: Mapping[Role, WorkerSettings]) -> WorkerSettings:
    first, *others = roles.values()
    for other in others:
        if differing := [name for name, value in first if getattr(other, name) != value]:
            raise SettingsError(
                f"{differing[0]} differs between ctx_worker and gen_worker, but both roles are "
                "colocated in one process; use one value, or start separate workers"
            )
    return first

"""Keeps one role connected to the primary router and to all secondary routers."""

import asyncio
import contextlib
import logging
import time

from ..core.errors import KvbatonError, LaunchError, UnavailableError
from .command_handler import CommandHandler
from .router_connection import RouterConnection
from .runtime import WorkerRuntime

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 0.2


class RouterConnectionManager:
    """Reconnects after failures. The router at `primary_address` lists the secondary routers."""

    def __init__(
        self, runtime: WorkerRuntime, handler_type: type[CommandHandler], primary_address: str
    ) -> None:
        self._runtime = runtime
        self._handler_type = handler_type
        self._primary_address = primary_address
        self._secondary_addresses: list[str] = []
        self._secondary_tasks: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Return once the runtime is draining and every router has closed its connection.

        Raises if the primary router rejects this worker, or is not reached in `start_timeout_s`.
        """
        try:
            await self._serve_primary()
            await asyncio.gather(*self._secondary_tasks.values())
        finally:
            for task in self._secondary_tasks.values():
                task.cancel()
            await asyncio.gather(*self._secondary_tasks.values(), return_exceptions=True)

    async def _serve_primary(self) -> None:
        runtime = self._runtime
        timeout_s = runtime.settings.start_timeout_s
        deadline = time.monotonic() + timeout_s
        connection = RouterConnection(
            runtime, self._handler_type, self._primary_address, self._update_secondaries
        )
        last_logged_error = ""
        while not runtime.is_draining:
            try:
                await connection.run()
            except UnavailableError as error:
                if runtime.is_draining:
                    return
                if not connection.has_registered and time.monotonic() > deadline:
                    raise LaunchError(
                        f"no handshake of wire version {runtime.get_peer_info().wire_version} "
                        f"within start_timeout_s ({timeout_s:g} s): {error}"
                    ) from None
                if str(error) != last_logged_error:
                    last_logged_error = str(error)
                    logger.warning("%s; retrying", error)
            await asyncio.sleep(_RETRY_INTERVAL_S)

    def _update_secondaries(self, addresses: list[str]) -> None:
        # Connections to unlisted routers stay open: a restarted primary does not list them yet.
        self._secondary_addresses = addresses
        self._secondary_tasks = {
            address: task for address, task in self._secondary_tasks.items() if not task.done()
        }
        for address in set(addresses) - set(self._secondary_tasks):
            self._secondary_tasks[address] = asyncio.create_task(self._serve_secondary(address))

    async def _serve_secondary(self, address: str) -> None:
        connection = RouterConnection(self._runtime, self._handler_type, address, lambda _: None)
        try:
            while address in self._secondary_addresses and not self._runtime.is_draining:
                with contextlib.suppress(UnavailableError):
                    await connection.run()
                await asyncio.sleep(_RETRY_INTERVAL_S)
        except KvbatonError as error:
            logger.warning("%s", error)

"""The base class of the roles: per-request tasks, and the commands that both roles accept."""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine
from typing import Any, ClassVar

from ..core.errors import InterruptedWorkError, KvbatonError, WireError, sanitize_error
from ..core.handshake import Role
from ..proto.codec import ROLE_FROM_WIRE
from ..proto.v1 import work_pb2
from .runtime import WorkerRuntime
from .update_buffer import UpdateBuffer


class CommandHandler:
    """Executes the commands of one router connection, and buffers their results in `updates`.

    It lives as long as the connection. `close` cancels every request that it started.
    """

    role: ClassVar[Role]

    def __init__(self, runtime: WorkerRuntime) -> None:
        self.runtime = runtime
        self.updates = UpdateBuffer(lambda: runtime.get_load_stats(self.role))
        self._tasks_by_request: dict[int, set[asyncio.Task[None]]] = defaultdict(set)
        runtime.add_session(self)
        runtime.engines.add_listeners(self.updates.add_cache_event, self.updates.request_flush)

    def handle_command(self, command: work_pb2.Order) -> None:
        """Start to execute `command`, without blocking. A role overrides this to add its own."""
        match command.WhichOneof("kind"):
            case "cancel":
                for task in self._tasks_by_request.get(command.request_id, ()):
                    task.cancel()
            case "leave":
                if not self.runtime.is_draining:
                    self.runtime.drain(ROLE_FROM_WIRE.get(command.leave.new_role))
            case kind:
                error = WireError(f"a {self.role} worker does not support the command {kind!r}")
                self.updates.add_failure(command.request_id, error)

    def start_task(self, request_id: int, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine` until it ends or its request is cancelled.

        An exception fails only that request.
        """

        def on_task_done(task: asyncio.Task[None]) -> None:
            self._tasks_by_request[request_id].discard(task)
            if not self._tasks_by_request[request_id]:
                del self._tasks_by_request[request_id]
            if not task.cancelled() and (error := task.exception()):
                self.updates.add_failure(request_id, sanitize_error(error, "a request"))

        if self.runtime.is_suspended:
            coroutine.close()
            self.updates.add_failure(request_id, InterruptedWorkError("the worker is suspended"))
            return
        task = asyncio.create_task(coroutine)
        self._tasks_by_request[request_id].add(task)
        task.add_done_callback(on_task_done)

    def request_flush(self) -> None:
        self.updates.request_flush()

    def interrupt_requests(self, error: KvbatonError) -> None:
        """Cancel all running requests, and report `error` for each."""
        for request_id, tasks in self._tasks_by_request.items():
            self.updates.add_failure(request_id, error)
            for task in tasks:
                task.cancel()

    async def wait_until_idle(self) -> None:
        while self._tasks_by_request:
            await asyncio.wait(set().union(*self._tasks_by_request.values()))

    async def close(self) -> None:
        updates = self.updates
        self.runtime.engines.remove_listeners(updates.add_cache_event, updates.request_flush)
        self.interrupt_requests(InterruptedWorkError("the router connection has closed"))
        try:
            await self.wait_until_idle()
        finally:
            self.runtime.remove_session(self)

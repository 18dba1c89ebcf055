"""The driver rank's executor, which also starts, monitors and stops the other ranks' processes."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

from ...core.errors import GenerationError, KvbatonError, LaunchError, TransferError
from ...core.handshake import PeerInfo
from ...core.settings.roles import WorkerSettings
from ...core.tasks import gather_or_cancel
from ...engine.device.selection import select_device
from ...engine.distributed.tensor_parallel_group import DRIVER_RANK, TensorParallelGroup
from ...engine.executor import Executor
from ...models.config_loader import load_config
from ...models.parallel import ParallelContext
from ...proto.codec import encode_peer_info
from .messages import InitializeCommand, PingCommand, RankCall, StartTransceiverCommand
from .rank_process import RankProcess

_PINGS_PER_TIMEOUT = 4
# A collective can fail shortly before the exit of the process that broke it is observable.
_EXIT_DETECTION_TIMEOUT_S = 0.5
_EXIT_POLL_INTERVAL_S = 0.01


class MultiprocessExecutor(Executor):
    """Runs rank 0 in this process, and each other rank in one of `rank_processes`.

    `token` is the cluster token for their KV transceivers. The constructor blocks.
    """

    def __init__(self, settings: WorkerSettings, model_directory: Path, token: str) -> None:
        self.rank_processes: list[RankProcess] = []
        self._peer_timeout_s = settings.peer_timeout_s
        with self.guard_startup():
            group = None
            if settings.tensor_parallel_size > 1:
                group = self._start_ranks(settings, model_directory, token)
            super().__init__(settings, model_directory, group)

    @contextlib.contextmanager
    def guard_startup(self) -> Iterator[None]:
        """If the body fails, kill the ranks. If a rank's exit was the cause, raise LaunchError."""
        try:
            yield
        except BaseException as error:
            cause = self._find_rank_failure(error)
            self._kill_ranks()
            if cause:
                raise LaunchError(cause) from None
            raise

    async def start_transceivers(self, peer_info: PeerInfo) -> list[str]:
        """Start the other ranks' KV transceivers, and return their addresses in rank order."""
        for process in self.rank_processes:
            await process.connect()
        command = StartTransceiverCommand(encode_peer_info(peer_info).SerializeToString())
        return [address for address in await self._call_ranks(command) if address is not None]

    async def barrier(self) -> None:
        """Wait until every rank has started all earlier calls."""
        await self._call_ranks(PingCommand())

    async def run_monitored(self, *coroutines: Coroutine[Any, Any, None]) -> None:
        """Run `coroutines`, and raise as soon as a rank exits or misses `peer_timeout_s`."""
        try:
            await gather_or_cancel(*coroutines, *map(self._monitor_rank, self.rank_processes))
        except Exception as error:
            if cause := await asyncio.to_thread(self._find_rank_failure, error):
                raise GenerationError(cause) from None
            raise

    async def close(self) -> None:
        if self.rank_processes:
            await asyncio.to_thread(self._kill_ranks)
            reader_tasks = (process.reader_task for process in self.rank_processes)
            await asyncio.gather(*filter(None, reader_tasks))

    def _start_ranks(
        self, settings: WorkerSettings, model_directory: Path, token: str
    ) -> TensorParallelGroup:
        # Reject an invalid tensor_parallel_size before any process starts.
        parallel = ParallelContext()
        parallel.size = settings.tensor_parallel_size
        parallel.validate_model_config(load_config(model_directory))
        select_device(settings.device, parallel.size - 1)
        # The file is unlinked, so a kill leaves nothing behind. The descriptor is never closed:
        # torch may write to its path at any time, when the number could belong to another file.
        with tempfile.TemporaryFile() as file:
            rendezvous_fd = os.dup(file.fileno())
        rendezvous_path = f"/dev/fd/{rendezvous_fd}"
        for rank in range(1, parallel.size):
            self.rank_processes.append(RankProcess(rank, rendezvous_fd))
        settings_json = settings.model_dump_json(exclude_unset=True)
        for process in self.rank_processes:
            command = InitializeCommand(
                process.rank, settings_json, str(model_directory), token, rendezvous_path
            )
            process.initialize(command, settings.start_timeout_s)
        return TensorParallelGroup(
            settings, DRIVER_RANK, Path(rendezvous_path), settings.start_timeout_s
        )

    def _kill_ranks(self) -> None:
        for process in reversed(self.rank_processes):
            process.kill()

    async def _call_ranks(self, command: RankCall) -> list[str | None]:
        calls = [process.start_call(command) for process in self.rank_processes]
        return [await call.future for call in calls]

    async def _monitor_rank(self, process: RankProcess) -> None:
        assert process.reader_task is not None
        timeout_s = self._peer_timeout_s
        while True:
            reply = process.start_call(PingCommand()).future
            await asyncio.wait([reply], timeout=timeout_s)
            if not reply.done():
                raise GenerationError(
                    f"{process} did not reply within peer_timeout_s ({timeout_s:g} s)"
                )
            reply.result()
            await asyncio.wait([process.reader_task], timeout=timeout_s / _PINGS_PER_TIMEOUT)

    def _find_rank_failure(self, error: BaseException) -> str | None:
        """Describe the rank exit that caused `error`, if there is one. Blocks briefly."""
        if isinstance(error, KvbatonError) and not isinstance(error, TransferError):
            return None
        deadline = time.monotonic() + _EXIT_DETECTION_TIMEOUT_S
        while self.rank_processes and time.monotonic() < deadline:
            for process in self.rank_processes:
                if exit_reason := process.get_exit_reason():
                    return f"{exit_reason}; a worker needs all its ranks"
            time.sleep(_EXIT_POLL_INTERVAL_S)
        return None

"""The driver's handle to the process of another rank."""

import asyncio
import itertools
from typing import NamedTuple

from ...core.child_process import ChildProcess, describe_signal
from ...core.errors import LaunchError, TransferError
from .messages import InitializeCommand, RankCall, RankMessage, RankReply, TransceiverStats
from .rank_channel import RankChannel, encode_message


class PendingCall(NamedTuple):
    """`future` resolves to the call's result, or raises TransferError."""

    call_id: int
    future: asyncio.Future[str | None]


class RankProcess:
    """Starts the process of `rank`. It exits when its socket closes, even if the driver is killed.

    The process inherits `rendezvous_fd`. Call `initialize`, and later `connect` on the event loop.
    """

    def __init__(self, rank: int, rendezvous_fd: int) -> None:
        self.rank = rank
        self.stats = TransceiverStats()  # as of the last reply
        # Completes when the process exits.
        self.reader_task: asyncio.Task[None] | None = None
        self._call_ids = itertools.count()
        self._pending_calls: dict[int, asyncio.Future[str | None]] = {}
        self._process = ChildProcess(f"{__package__}.rank_main", pass_fds=[rendezvous_fd])
        self.pid = self._process.pid

    def __str__(self) -> str:
        return f"rank {self.rank} (process {self.pid})"

    def initialize(self, command: InitializeCommand, timeout_s: float) -> None:
        """Wait for the process's ready byte first, because the rendezvous cannot detect a crash."""
        child_socket = self._process.socket
        child_socket.settimeout(timeout_s)
        try:
            if not child_socket.recv(1):
                raise ConnectionError
        except TimeoutError:
            raise LaunchError(f"{self} did not start within {timeout_s:g} s") from None
        child_socket.sendall(encode_message(0, command))

    async def connect(self) -> None:
        self._channel = await RankChannel.open(self._process.socket)
        self.reader_task = asyncio.create_task(self._read_replies())

    def start_call(self, command: RankCall) -> PendingCall:
        """The rank starts calls in the order in which they are made, and runs them concurrently."""
        call_id = next(self._call_ids)
        future = self._pending_calls[call_id] = asyncio.get_running_loop().create_future()
        if self.reader_task is None or self.reader_task.done():
            self._resolve_call(call_id, "the process has exited")
        self.send_message(call_id, command)
        return PendingCall(call_id, future)

    def send_message(self, call_id: int, message: RankMessage) -> None:
        self._channel.send_message(call_id, message)

    def get_exit_reason(self) -> str | None:
        """Return None while the process is running."""
        if (exit_status := self._process.poll()) is None:
            return None
        if exit_status < 0:
            return f"{self} {describe_signal(exit_status)}"
        return f"{self} failed with exit status {exit_status} (see its log)"

    def kill(self) -> None:
        """Blocks until the process has exited."""
        self._process.kill()

    async def _read_replies(self) -> None:
        async for call_id, reply in self._channel.receive_messages():
            assert isinstance(reply, RankReply)
            self.stats = reply.stats
            self._resolve_call(call_id, reply.error, reply.address)
        self._channel.close()
        for call_id in list(self._pending_calls):
            self._resolve_call(call_id, "the process has exited")

    def _resolve_call(self, call_id: int, error: str | None, result: str | None = None) -> None:
        future = self._pending_calls.pop(call_id)
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(TransferError(f"{self}: {error}"))
            future.exception()  # Marks it as retrieved, in case the caller no longer awaits it.

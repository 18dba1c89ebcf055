"""Cluster processes that exit with their parent.

Parent and child exchange JSON lines. The parent sends the child's arguments, and the child sends
one reply: its result or its error. EOF tells the child to shut down, unless the parent has sent a
second line, which detaches it.
"""

import asyncio
import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Mapping
from typing import IO, Any, Literal, Self

from pydantic import BaseModel

from ..core.child_process import ChildProcess, describe_signal, open_parent_socket

ProcessKind = Literal["worker", "ray", "launcher"]

# Time between EOF and SIGKILL. A launcher gets the longest, because it waits for its own children.
SHUTDOWN_GRACE_S: Mapping[ProcessKind, float] = {"worker": 2.0, "ray": 10.0, "launcher": 20.0}
_POLL_INTERVAL_S = 0.05
_MAX_REPLY_BYTES = 1 << 16
_MAX_ERROR_CHARS = 2000


class ManagedProcess:
    """The parent's handle on a process that runs this package's `__main__`.

    `arguments` must be JSON values or settings. With a `log_file`, the process is also detached
    from the terminal.
    """

    def __init__(
        self,
        kind: ProcessKind,
        arguments: Mapping[str, Any],
        environment: Mapping[str, str] | None = None,
        log_file: IO[bytes] | None = None,
    ) -> None:
        self._kind = kind
        self._process = ChildProcess(
            __package__,
            kind,
            environment=environment,
            output=log_file,
            # Killing a worker's process group also kills its tensor-parallel ranks.
            isolation="session" if log_file else "process_group",
        )
        self.pid = self._process.pid
        self._socket = self._process.socket
        self._socket.sendall(_encode_line(arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def read_reply(self, timeout_s: float | None) -> dict[str, Any]:
        """Return the reply, or {} if the process exits without one or `timeout_s` expires."""
        self._socket.settimeout(timeout_s)
        with contextlib.suppress(OSError), self._socket.makefile("rb") as stream:
            if line := stream.readline(_MAX_REPLY_BYTES):
                return dict(json.loads(line))
        return {}

    async def wait(self) -> str:
        """Wait for the process to exit, and return the reason."""
        while (status := self._process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_S)
        if status < 0:
            hint = ", possibly out of memory" if -status == signal.SIGKILL else ""
            return describe_signal(status) + hint
        return str(self.read_reply(timeout_s=0).get("error", f"exited with status {status}"))

    def stop(self) -> None:
        """Request a shutdown, and kill the process group after the grace period at the latest."""
        self._socket.close()
        try:
            self._process.wait(SHUTDOWN_GRACE_S[self._kind])
        finally:
            self._process.kill()

    def detach(self) -> None:
        """Let the process outlive this one."""
        self._socket.sendall(_encode_line({}))
        self._socket.close()


class ParentChannel:
    """The child's side of a ManagedProcess. It raises SIGINT in this process on EOF."""

    def __init__(self, kind: ProcessKind) -> None:
        self._kind = kind
        self._socket = open_parent_socket()
        self._is_orphaned = False
        self._reader = self._socket.makefile("rb")
        self.arguments: dict[str, Any] = json.loads(self._reader.readline())
        threading.Thread(target=self._watch_parent, daemon=True).start()

    def send_reply(self, message: Mapping[str, Any]) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(_encode_line(message))

    def send_error(self, message: str) -> None:
        self.send_reply({"error": message[:_MAX_ERROR_CHARS]})

    def kill_process_group(self) -> None:
        """Kill this process and its descendants after EOF, when the parent may be unable to."""
        if self._is_orphaned:
            os.killpg(0, signal.SIGKILL)

    def _watch_parent(self) -> None:
        with contextlib.suppress(OSError):
            if self._reader.readline():
                return  # The parent has detached this process.
        self._is_orphaned = True
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(SHUTDOWN_GRACE_S[self._kind])
        self.kill_process_group()


def _encode_line(message: Mapping[str, Any]) -> bytes:
    return json.dumps(message, default=_convert_to_json).encode() + b"\n"


def _convert_to_json(value: object) -> object:
    return value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else str(value)

"""Starts a Python module as a child process that is connected to its parent by a socket.

The socket is the child's standard input, so arguments and secrets stay off the command line. The
child reads EOF when the parent exits, even if the parent was killed.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Literal, Self

_REAP_TIMEOUT_S = 20.0


class ChildProcess:
    """Runs `python -m module *arguments`. Leaving the `with` block kills the process.

    Args:
        environment: Variables added to this process's environment.
        pass_fds: File descriptors that the child inherits.
        output: Destination of the child's stdout and stderr. Default: this process's.
        isolation: With "process_group", the child does not receive the terminal's SIGINT, and
            `kill` includes its descendants. "session" also detaches it from the terminal.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        environment: Mapping[str, str] | None = None,
        pass_fds: Collection[int] = (),
        output: IO[bytes] | int | None = None,
        isolation: Literal["process_group", "session"] | None = None,
    ) -> None:
        self._is_group_leader = isolation is not None
        self.socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = subprocess.Popen(
                # With -P and PYTHONPATH, the child resolves imports exactly as this process does.
                [sys.executable, "-P", "-m", module, *arguments],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(environment or {})},
                stdin=child_socket.fileno(),
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
                process_group=0 if isolation == "process_group" else None,
                start_new_session=isolation == "session",
            )
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def poll(self) -> int | None:
        """Return the exit status (-N after signal N), or None if the process is running."""
        return self._process.poll()

    def wait(self, timeout_s: float) -> int | None:
        """Return the exit status, or None if the process is still running after `timeout_s`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout_s)
        return None

    def kill(self) -> None:
        """Send SIGKILL, and block until the process has released its GPU memory and ports."""
        if self._is_group_leader:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        else:
            self._process.kill()
        self.wait(_REAP_TIMEOUT_S)

    def close(self) -> None:
        self.socket.close()
        self.kill()


def open_parent_socket() -> socket.socket:
    """In the child: take the socket from standard input, which then reads from /dev/null."""
    parent_socket = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    return parent_socket


def describe_signal(exit_status: int) -> str:
    """Describe a negative `exit_status` for an error message."""
    return f"ended by signal {-exit_status} ({signal.strsignal(-exit_status)})"

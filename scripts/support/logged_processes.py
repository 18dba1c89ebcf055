"""Runs commands and servers with a log file each, and collects their failures."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
KVBATON = (sys.executable, "-m", "kvbaton.cli")
_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 10
_READY_LINE = re.compile(r"Ready at (\S+) .*control (\S+)\)")


class CheckError(Exception):
    """A step failed, and the steps that depend on it cannot run."""


class Server(NamedTuple):
    url: str
    control_address: str
    ready_s: float


class ProcessRunner:
    """Its methods may be called from several threads at once."""

    def __init__(self, output_directory: Path) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self.output_directory = output_directory.resolve()
        self.failures: list[str] = []
        self._start_time = time.monotonic()

    def print_progress(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start_time:4.0f} s] {message}", flush=True)

    def record_result(self, result: Mapping[str, Any]) -> None:
        line = json.dumps(result)
        with (self.output_directory / "results.jsonl").open("a") as results:
            results.write(f"{line}\n")
        self.print_progress(line)

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Record a `CheckError` that the block raises, and continue after the block."""
        try:
            yield
        except CheckError as error:
            self.failures.append(str(error))
            self.print_progress(f"FAILED {error}")

    def run_command(self, name: str, command: Sequence[object], timeout_s: float) -> str:
        """Return the output of `command`, which is also kept in `name`.log."""
        with self._start_process(name, command, {}) as (process, log_path):
            try:
                status = process.wait(timeout_s)
            except subprocess.TimeoutExpired:
                raise CheckError(f"{name}: timed out after {timeout_s} s") from None
        output = log_path.read_text(errors="replace")
        if status:
            last_line = output.strip().rpartition("\n")[2]
            raise CheckError(f"{name}: exit status {status}: {last_line[:200]}")
        return output

    @contextmanager
    def start_server(
        self, name: str, arguments: Sequence[object], environment: Mapping[str, str]
    ) -> Iterator[Server]:
        """Run `kvbaton serve` with `arguments` on free ports until the block ends."""
        ports = ("--port=0", "--grpc-port=0", "--control-port=0")
        command, start_time = [*KVBATON, "serve", *arguments, *ports], time.monotonic()
        with self._start_process(name, command, environment) as (process, log_path):
            while not (ready := _READY_LINE.search(log_path.read_text(errors="replace"))):
                if process.poll() is not None:
                    raise CheckError(f"{name}: the server exited with status {process.returncode}")
                if time.monotonic() - start_time > _START_TIMEOUT_S:
                    raise CheckError(f"{name}: the server was not ready in {_START_TIMEOUT_S} s")
                time.sleep(0.05)
            urllib.request.urlopen(f"{ready[1]}/health", timeout=_STOP_TIMEOUT_S).close()
            yield Server(ready[1], ready[2], round(time.monotonic() - start_time, 1))

    @contextmanager
    def _start_process(
        self, name: str, command: Sequence[object], environment: Mapping[str, str]
    ) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
        log_path = self.output_directory / f"{name}.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                env={**os.environ, **environment},
                stdout=log,
                stderr=log,
                process_group=0,
            )
        try:
            yield process, log_path
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

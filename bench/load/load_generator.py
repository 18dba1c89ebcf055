"""A load generator: one process or Ray actor that runs a subset of the virtual users."""

import asyncio
import contextlib
import gc
import threading
import time
from array import array
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgpack
import numpy as np
import uvloop

from ...cluster.process import run_as_process_main
from ...core.child_process import open_parent_socket
from ..results.records import MAX_ERROR_CHARS, GeneratorUtilization, RequestRecord
from ..workload.requests import BenchmarkRequest, VirtualUser, generate_prompt_ids
from .base_client import count_requested_tokens
from .clients import REQUEST_ERRORS, open_load_client
from .load_spec import LoadSpec

# A user's first request is prepared this long before its send time.
_LEAD_TIME_S = 0.25
_LAG_SAMPLE_INTERVAL_S = 0.01


class LoadGenerator:
    """Handles the commands `load`, `start`, then `collect` until that returns a utilization."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._records: deque[RequestRecord] = deque()
        self._start_event = threading.Event()
        self._run_future: Future[GeneratorUtilization] = Future()

    def handle_command(self, message: bytes) -> bytes:
        """`message` is the msgpack list [command, *arguments]. The result is msgpack too."""
        command, *arguments = msgpack.unpackb(message)
        handlers: dict[str, Any] = {
            "load": self._load_spec,
            "start": self._start_event.set,
            "collect": self._collect_records,
        }
        return bytes(msgpack.packb(handlers[command](*arguments), default=vars))

    def _load_spec(self, *fields: Any) -> None:
        self._start_event.clear()
        self._run_future = self._executor.submit(self._run_spec, LoadSpec.from_message(*fields))

    def _run_spec(self, spec: LoadSpec) -> GeneratorUtilization:
        # A full garbage collection of the modules and `spec` would appear as an ITL spike.
        gc.collect()
        gc.freeze()
        self._start_event.wait()
        try:
            return uvloop.run(_run_users(spec, self._records))
        finally:
            gc.unfreeze()

    def _collect_records(self) -> tuple[list[RequestRecord], GeneratorUtilization | None]:
        # Check for completion first, so that the last reply includes every record.
        utilization = self._run_future.result() if self._run_future.done() else None
        return [self._records.popleft() for _ in range(len(self._records))], utilization


async def _run_users(spec: LoadSpec, records: deque[RequestRecord]) -> GeneratorUtilization:
    start_cpu_s, lags_s = time.process_time(), array("f")
    runner = _LoadRunner(spec, records)
    async with runner.client, asyncio.TaskGroup() as tasks:
        lag_monitor = asyncio.create_task(_monitor_event_loop_lag(lags_s))
        for user in spec.users:
            await runner.sleep_until((user.start_s or 0.0) - _LEAD_TIME_S)
            tasks.create_task(runner.run_user(user))
    lag_monitor.cancel()
    cpu_fraction = (time.process_time() - start_cpu_s) / (runner.get_time_s() + _LEAD_TIME_S)
    return GeneratorUtilization(cpu_fraction, float(np.percentile(lags_s or [0.0], 99)))


async def _monitor_event_loop_lag(lags_s: "array[float]") -> None:
    await asyncio.sleep(_LEAD_TIME_S)
    while True:
        expected_time = time.monotonic() + _LAG_SAMPLE_INTERVAL_S
        await asyncio.sleep(_LAG_SAMPLE_INTERVAL_S)
        lags_s.append(max(0.0, time.monotonic() - expected_time))


class _LoadRunner:
    """Sends requests on schedule. Time 0 is `_LEAD_TIME_S` after construction."""

    def __init__(self, spec: LoadSpec, records: deque[RequestRecord]) -> None:
        self.client = open_load_client(spec.endpoint)
        self._spec, self._records = spec, records
        self._start_time = time.monotonic() + _LEAD_TIME_S

    def get_time_s(self) -> float:
        return time.monotonic() - self._start_time

    async def sleep_until(self, time_s: float) -> None:
        # uvloop's timers can fire early.
        while (remaining_s := time_s - self.get_time_s()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(remaining_s)

    async def run_user(self, user: VirtualUser) -> None:
        due_s = user.start_s
        for request in user.requests:
            self._records.append(await self._run_request(request, due_s))
            due_s = None

    async def _run_request(self, request: BenchmarkRequest, due_s: float | None) -> RequestRecord:
        """Send `request` at `due_s`, or after its think time if `due_s` is None."""
        spec, endpoint = self._spec, self._spec.endpoint
        if request.prompt:
            prompt = endpoint.format_prompt(request.prompt)
        else:
            token_ids = generate_prompt_ids(request, spec.seed, spec.vocab_size)
            prompt = endpoint.format_token_ids(token_ids)
        cache_salt = f"{spec.cache_salt}-{request.epoch}"
        options = endpoint.build_options(spec.sampling, request.max_tokens, cache_salt)
        send_request = self.client.prepare_request(prompt, options)
        if due_s is None:
            await self.sleep_until(max(0.0, self.get_time_s() + request.think_time_s))
            due_s = self.get_time_s()
        else:
            await self.sleep_until(due_s)
        record = RequestRecord(due_s, count_requested_tokens(options))

        def get_elapsed_s() -> float:
            return self.get_time_s() - record.due_s

        record.late_s = get_elapsed_s()
        try:
            async with asyncio.timeout(spec.timeout_s):
                await send_request(record, get_elapsed_s)
        except TimeoutError:
            record.error = f"timed out after request_timeout_s={spec.timeout_s:g}"
        except REQUEST_ERRORS as error:
            record.error = _format_error(error, endpoint.api_key)
        record.ended_s = get_elapsed_s()
        return record


def _format_error(error: Exception, api_key: str) -> str:
    """Return one line of bounded length. A server can echo `api_key`, so it is redacted."""
    text = str(error).replace(api_key, "[key]") if api_key else str(error)
    line = " ".join(text[:MAX_ERROR_CHARS].split()) or type(error).__name__
    return line.encode(errors="replace").decode()


def _serve_commands() -> None:
    """Handle the parent's commands until it closes the socket."""
    generator, parent_socket = LoadGenerator(), open_parent_socket()
    with contextlib.suppress(ConnectionError), parent_socket.makefile("rb", buffering=0) as stream:
        for message in msgpack.Unpacker(stream, max_buffer_size=0):
            parent_socket.sendall(msgpack.packb(generator.handle_command(message)))


if __name__ == "__main__":
    with run_as_process_main("generator"):
        _serve_commands()

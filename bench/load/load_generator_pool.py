"""Starts load generators, locally or on Ray nodes, and runs a workload across them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgpack

from ...core.child_process import ChildProcess
from ...core.errors import LaunchError
from ..results.records import GeneratorUtilization, RequestRecord
from .load_generator import LoadGenerator
from .load_spec import LoadSpec

# Sends a command to one generator, and returns a function that waits for the reply.
GeneratorHandle = Callable[[bytes], Callable[[], bytes]]

_POLL_INTERVAL_S = 0.1
_RAY_REPLY_TIMEOUT_S = 120.0
_MAX_DEFAULT_GENERATORS = 8


@contextlib.contextmanager
def start_local_generators(count: int | None) -> Iterator[list[GeneratorHandle]]:
    """Start `count` subprocesses, by default one per three CPU cores."""
    count = count or max(1, min((os.cpu_count() or 1) // 3, _MAX_DEFAULT_GENERATORS))
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(_start_generator_process()) for _ in range(count)]


@contextlib.contextmanager
def _start_generator_process() -> Iterator[GeneratorHandle]:
    with (
        ChildProcess(
            LoadGenerator.__module__,
            environment={"OPENBLAS_NUM_THREADS": "1"},
            isolation="process_group",
        ) as process,
        process.socket.makefile("rb", buffering=0) as stream,
    ):
        replies = msgpack.Unpacker(stream, max_buffer_size=0)

        def read_reply() -> bytes:
            with contextlib.suppress(ConnectionError):
                for reply in replies:
                    return bytes(reply)
            raise LaunchError("a load generator process exited; its error, if any, is above")

        def send_command(message: bytes) -> Callable[[], bytes]:
            with contextlib.suppress(ConnectionError):  # `read_reply` reports it.
                process.socket.sendall(msgpack.packb(message))
            return read_reply

        yield send_command


@contextlib.contextmanager
def start_ray_generators(count: int | None) -> Iterator[list[GeneratorHandle]]:
    """Start `count` actors round-robin on the connected Ray cluster, by default one per node."""
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def read_reply(object_ref: Any) -> bytes:
        try:
            return bytes(ray.get(object_ref, timeout=_RAY_REPLY_TIMEOUT_S))
        except RayError as error:
            raise LaunchError(f"a load generator actor failed: {error}") from None

    def send_command(actor: Any, message: bytes) -> Callable[[], bytes]:
        return partial(read_reply, actor.handle_command.remote(message))

    node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call, unused-ignore]
    with contextlib.ExitStack() as stack:
        handles: list[GeneratorHandle] = []
        for index in range(count or len(node_ids)):
            strategy = NodeAffinitySchedulingStrategy(node_ids[index % len(node_ids)], soft=False)
            actor_class = ray.remote(LoadGenerator)
            actor = actor_class.options(num_cpus=0, scheduling_strategy=strategy).remote()
            stack.callback(ray.kill, actor)  # type: ignore[arg-type, unused-ignore]
            handles.append(partial(send_command, actor))
        yield handles


def run_workload(
    generators: Sequence[GeneratorHandle], spec: LoadSpec, on_progress: Callable[[int], None]
) -> tuple[list[RequestRecord], GeneratorUtilization]:
    """Distribute `spec.users` over `generators`, and wait until every request has ended.

    `on_progress` receives the number of ended requests. Returns the records by send time, and the
    maximum of each utilization field over the generators.
    """
    active = list(generators[: len(spec.users)])
    shards = [spec._replace(users=spec.users[index :: len(active)]) for index in range(len(active))]
    _call_generators(active, [("load", *shard) for shard in shards])
    _call_generators(active, [("start",)] * len(active))
    records: list[RequestRecord] = []
    utilizations = []
    while active:
        time.sleep(_POLL_INTERVAL_S)
        replies = _call_generators(active, [("collect",)] * len(active))
        unfinished = []
        for generator, (new_records, utilization) in zip(active, replies, strict=True):
            records += [RequestRecord(**fields) for fields in new_records]
            if utilization:
                utilizations.append(utilization)
            else:
                unfinished.append(generator)
        active = unfinished
        on_progress(len(records))
    records.sort(key=lambda record: record.due_s)
    return records, GeneratorUtilization(*map(max, zip(*utilizations, strict=True)))


def _call_generators(
    generators: Sequence[GeneratorHandle], commands: Sequence[tuple[Any, ...]]
) -> list[Any]:
    """Send all `commands` before reading any reply, so that the generators start together."""
    pending_replies = [
        send_command(msgpack.packb(command))
        for send_command, command in zip(generators, commands, strict=True)
    ]
    return [msgpack.unpackb(read_reply()) for read_reply in pending_replies]

"""Runs functions and routers in spawned processes."""

import logging
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import psutil

from kvbaton.cluster.endpoints import Cluster
from kvbaton.cluster.entrypoints import serve_router
from kvbaton.cluster.process import run_as_process_main
from kvbaton.core.settings.roles import RouterSettings

_EPHEMERAL_PORTS = {"port": 0, "grpc_port": 0, "control_port": 0}


@contextmanager
def start_process(target: Callable[..., None], *arguments: object) -> Iterator[int]:
    """Yield the pid of a process that runs `target(*arguments)`, and kill it after the block."""
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    try:
        yield process.pid or 0
    finally:
        process.kill()
        process.join()


@contextmanager
def start_router_process(
    settings: RouterSettings, log_level: int = logging.INFO
) -> Iterator[Cluster]:
    """Run a router on ephemeral ports. It inherits the cluster token from the environment."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    settings = settings.model_copy(update=_EPHEMERAL_PORTS)
    with reader, start_process(_run_router, settings, log_level, writer):
        writer.close()  # `recv` then raises EOFError if the router exits before it is ready.
        yield reader.recv()


def get_cpu_time_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _run_router(settings: RouterSettings, log_level: int, parent: Connection) -> None:
    with run_as_process_main("router"):
        logging.getLogger("kvbaton").setLevel(log_level)
        serve_router(settings, None, parent.send)

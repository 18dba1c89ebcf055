"""A real router and real worker processes, each with a `FakeGpuRunner`."""

import json
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from kvbaton.cluster.entrypoints import serve_worker
from kvbaton.cluster.process import run_as_process_main
from kvbaton.core.cluster_token import TOKEN_VARIABLE, get_cluster_token
from kvbaton.core.handshake import Role
from kvbaton.core.settings.roles import RouterSettings, WorkerSettings
from kvbaton.scheduler.output import SchedulerOutput

from .commands import run_kvbaton
from .processes import start_process, start_router_process

# Returns a step's duration in seconds. It must be picklable.
StepTimeFunction = Callable[[SchedulerOutput], float]
# The roles of one worker process.
WorkerRoles = Mapping[Role, WorkerSettings]

_REGISTRATION_TIMEOUT_S = 120


class FakeGpuCluster(NamedTuple):
    url: str
    router_pid: int
    worker_pids: list[int]


@contextmanager
def start_fake_gpu_cluster(
    router_settings: RouterSettings,
    workers: Sequence[WorkerRoles],
    compute_step_time_s: StepTimeFunction,
) -> Iterator[FakeGpuCluster]:
    """The model must have the vocabulary of `kvbaton random-model tiny`."""
    os.environ |= {TOKEN_VARIABLE: secrets.token_hex(16), "OMP_NUM_THREADS": "1"}
    with start_router_process(router_settings) as cluster, ExitStack() as stack:
        address = cluster.control_address
        worker_pids = [
            stack.enter_context(start_process(_run_worker, roles, address, compute_step_time_s))
            for roles in workers
        ]
        _wait_for_workers(address, sum(map(len, workers)))
        yield FakeGpuCluster(cluster.url, cluster.pid, worker_pids)


def _run_worker(
    roles: WorkerRoles, router_address: str, compute_step_time_s: StepTimeFunction
) -> None:
    from .fake_gpu_runner import FakeGpuRunner  # Only worker processes import torch.

    with run_as_process_main("worker"):
        runner_factory = partial(FakeGpuRunner, compute_step_time_s)
        serve_worker(roles, router_address, get_cluster_token(), runner_factory)


def _wait_for_workers(router_address: str, count: int) -> None:
    deadline = time.monotonic() + _REGISTRATION_TIMEOUT_S
    arguments = "status", "--json", f"--router={router_address}"
    while len(json.loads(run_kvbaton(*arguments))["workers"]) < count:
        if time.monotonic() > deadline:
            sys.exit(f"error: fewer than {count} workers registered in {_REGISTRATION_TIMEOUT_S} s")
        time.sleep(0.5)

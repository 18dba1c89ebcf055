"""Sweeps the deployments of two workers on three Ray nodes, over a fast and a rate-limited link.

The nodes are temporary network namespaces, so this requires root, iproute2 and the `dev` extra.
Unknown options are passed to `kvbaton sweep`. Repeat the command to resume.
"""

import argparse
import importlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytest

from kvbaton.cluster.ray_session import OFFLINE_RAY_ENVIRONMENT
from kvbaton.core.settings.roles import WorkerSettings
from kvbaton.models.hub import resolve_model

from ..support.logged_processes import KVBATON, ROOT

SECRET_VARIABLES = ("KVBATON_TOKEN", "KVBATON_API_KEY", "RAY_AUTH_TOKEN")
# The namespaces share memory, so KV crosses the link only with --transport=tcp.
SERVER_FLAGS = """--device=cpu --max-model-len=1024 --buffer-size-gb=0.1 --transport=tcp
    --local-prefill-max-tokens=0 --host=0.0.0.0 --token-gap-limit-ms=25"""
WORKLOAD_FLAGS = """--workers=2 --prompt-tokens=192:320 --output-tokens=32:48 --ttft-limit-ms=1500
    --gap-limit-ms=32 --rate=2 --duration-s=20 --precision=0.15"""


@contextmanager
def start_ray_nodes(environment: dict[str, str]) -> Iterator[tuple[list[Any], str]]:
    """Yield three hosts and the Ray address. The first is the head; the others get a core each."""
    sys.path.insert(0, str(ROOT / "tests"))
    netns = importlib.import_module("support.netns")
    processes = importlib.import_module("support.processes")
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        hosts = stack.enter_context(netns.create_hosts(3))

        def start_node(host: Any, *head_address: str, taskset: tuple[str, ...] = ()) -> Any:
            program = (
                *host.command_prefix,
                *taskset,
                sys.executable,
                ROOT / "tests/cluster/ray_node.py",
            )
            arguments = (environment["HOME"], host.address, *head_address)
            return stack.enter_context(
                processes.CommandProcess(*arguments, program=program, env=environment)
            )

        ray_address = start_node(hosts[0]).wait_for_output(r"head at (\S+) ")[1]
        nodes = [
            start_node(host, ray_address, taskset=("taskset", "-c", str(core)))
            for host, core in zip(hosts[1:], (cores[0], cores[-1]), strict=True)
        ]
        for node in nodes:
            node.wait_for_output("joined")
        yield hosts, ray_address


def limit_bandwidth(host: Any, megabits_per_s: float) -> None:
    qdisc = f"qdisc add dev eth0 root tbf rate {megabits_per_s}mbit burst 32kb latency 50ms"
    run_or_exit("tc", "-n", host.namespace, *qdisc.split())


def run_or_exit(*command: object, environment: dict[str, str] | None = None) -> None:
    if status := subprocess.call(list(map(str, command)), env=os.environ | (environment or {})):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("output", type=Path, help="the output directory")
    parser.add_argument("--slow-mbps", type=float, default=50, help="the slow link's Mbit/s")
    args, extra_flags = parser.parse_known_args()
    output_directory = args.output.absolute()
    fast_directory, slow_directory = output_directory / "fast", output_directory / "slow"
    model_directory = resolve_model(WorkerSettings().model, weights=True)
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home_directory:
        environment = {
            **OFFLINE_RAY_ENVIRONMENT,
            **{name: secrets.token_hex(16) for name in SECRET_VARIABLES},
            "HOME": home_directory,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "RAY_AUTH_MODE": "token",
        }
        with start_ray_nodes(environment) as (hosts, ray_address):

            def run_sweep(label: str, directory: Path) -> None:
                command = [*hosts[0].command_prefix, *KVBATON, "sweep", model_directory]
                flags = [f"--ray={ray_address}", *SERVER_FLAGS.split(), *WORKLOAD_FLAGS.split()]
                flags += [*extra_flags, f"--label={label}", f"--output={directory}"]
                run_or_exit(*command, *flags, environment=environment)

            run_sweep("fast link", fast_directory)
            for host in hosts[1:]:
                limit_bandwidth(host, args.slow_mbps)
            run_sweep(f"{args.slow_mbps:g} Mbit/s", slow_directory)
    report_directory = output_directory / time.strftime("both-%H%M%S")
    run_or_exit(*KVBATON, "report", fast_directory, slow_directory, "--output", report_directory)


if __name__ == "__main__":
    try:
        main()
    except pytest.skip.Exception as reason:
        sys.exit(f"error: this script {reason}")

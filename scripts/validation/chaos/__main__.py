"""Sends requests to a cluster while killing, suspending, draining and partitioning its workers.

Every reply must match that of a single fault-free worker, no request may fail, and no block or
process may leak. Prints a JSON summary, and exits with status 1 if it lists problems. The seed
determines the requests and the order of the faults. Requires Linux, and uses only loopback
addresses.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from kvbaton.core.errors import KvbatonError

from .chaos_run import ChaosRun
from .proxied_cluster import start_proxied_cluster

TINY_MODEL_CONFIG = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}


def write_tiny_model(directory: Path) -> str:
    # Imports torch, which this process otherwise does not need.
    from kvbaton.bench.random_model import write_random_model

    (directory / "config.json").write_text(json.dumps(TINY_MODEL_CONFIG))
    write_random_model(str(directory), directory / "model")
    return str(directory / "model")


async def run_chaos_test(model: str, arguments: argparse.Namespace) -> bool:
    """Print the summary, and return whether the test passed."""
    async with start_proxied_cluster(model) as cluster:
        chaos_run = ChaosRun(cluster, arguments.seed)
        try:
            await chaos_run.run(arguments.requests, arguments.users)
        except KvbatonError as error:
            chaos_run.problems.append(str(error))
        print(json.dumps(chaos_run.build_summary(), indent=2))
        return not chaos_run.problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="Default: a tiny model with random weights.")
    parser.add_argument(
        "--requests",
        type=int,
        default=2000,
        help="A minimum: requests continue until every fault type has been injected.",
    )
    parser.add_argument("--users", type=int, default=12, help="Concurrent requests.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory(prefix="kvbaton-chaos-") as directory:
        model = arguments.model or write_tiny_model(Path(directory))
        passed = uvloop.run(run_chaos_test(model, arguments))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

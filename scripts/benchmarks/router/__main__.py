"""Benchmarks one router process against fake workers, and prints one JSON line for each part.

placement: the CPU time to route a request among many workers with full prefix caches.
streams: the router's CPU time per token, with many HTTP streams at a fixed total token rate.
requests: the router's throughput and memory over many one-token disaggregated requests.

Only the model's config and tokenizer are loaded. The load generator uses about one core.
"""

import argparse
import json
import os
import resource
import secrets
import signal

import uvloop

from kvbaton.core.cluster_token import TOKEN_VARIABLE
from kvbaton.core.settings.base import NodeSettings

from .benchmark import RouterBenchmark

PARTS = ("placement", "streams", "requests")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default=NodeSettings().model)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workers", type=int, default=256, help="One in eight is a ctx worker.")
    parser.add_argument("--prompt-tokens", type=int, default=2048, help="For `placement`.")
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--tokens-per-s", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--requests", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.workers < 2:
        parser.error("--workers must be at least 2, one for each role")
    return arguments


async def run_parts(arguments: argparse.Namespace) -> None:
    benchmark = RouterBenchmark(arguments.model)
    for part in arguments.parts:
        if part == "placement":
            results = benchmark.measure_routing(arguments.workers, arguments.prompt_tokens)
        elif part == "streams":
            results = await benchmark.measure_streams(
                arguments.workers, arguments.streams, arguments.tokens_per_s, arguments.seconds
            )
        else:
            results = await benchmark.measure_requests(arguments.requests)
        rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in results.items()}
        print(json.dumps({"part": part, **rounded}), flush=True)


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ[TOKEN_VARIABLE] = secrets.token_urlsafe(16)
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    uvloop.run(run_parts(arguments))


if __name__ == "__main__":
    main()

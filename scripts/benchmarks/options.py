"""Benchmarks each sampling option over gRPC and HTTP against a running server.

It prints one JSON line per measurement, and then how much one request with an expensive option
slows down concurrent plain requests. With a large model or on a CPU, reduce --options, --users or
--tokens.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from typing import Any

import uvloop

from kvbaton import AsyncClient, KvbatonError
from kvbaton.bench.load.base_client import LoadClient
from kvbaton.bench.load.clients import open_load_client
from kvbaton.bench.load.endpoint import ServerEndpoint, normalize_base_url
from kvbaton.bench.results.records import RequestRecord
from kvbaton.client.common import DEFAULT_TARGET

Options = dict[str, Any]

NUM_PROMPT_TOKENS = 16
INTERFERENCE_OPTIONS = ("json_schema", "regex", "penalties", "no_repeat_ngram", "top_logprobs")
# The schema, regex and choices are too long to complete, so those requests reach max_tokens.
LONG_ARRAY_SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 4096}


def build_option_table(vocab_size: int) -> dict[str, Options]:
    return {
        "plain": {},
        "greedy": {"temperature": 0},
        "seed": {"seed": 1},
        "top_k": {"top_k": 40},
        "top_p": {"top_p": 0.9},
        "top_p_decay": {"top_p": 0.9, "top_p_decay": 0.95, "top_p_min": 0.5, "top_p_reset_ids": 9},
        "min_p": {"min_p": 0.05},
        "min_tokens": {"min_tokens": 2, "stop_token_ids": [vocab_size - 1]},
        "penalties": {
            "repetition_penalty": 1.1,
            "presence_penalty": 0.5,
            "frequency_penalty": 0.5,
            "prompt_ignore_length": 4,
        },
        "no_repeat_ngram": {"no_repeat_ngram_size": 3},
        "bad_words": {"bad_words": ["banana", "of course"]},
        "logit_bias": {"logit_bias": dict.fromkeys(range(100, 200), -1.0)},
        "embedding_bias": {"embedding_bias": [-0.5] * vocab_size},
        "stop": {"stop": ["\n\nQuestion:", "the very end"]},
        "n": {"num_return_sequences": 4},
        "beams": {"beam_width": 4, "length_penalty": 0.5, "early_stopping": 1},
        "beam_width_array": {"beam_width_array": [2, 4], "beam_search_diversity_rate": 0.5},
        "logprobs": {"logprobs": 0},
        "top_logprobs": {"logprobs": 20},
        "raw_logprobs": {"logprobs": 0, "logprobs_mode": "raw"},
        "prompt_logprobs": {"prompt_logprobs": 1},
        "json_schema": {"json_schema": json.dumps(LONG_ARRAY_SCHEMA), "ignore_eos": False},
        "json_object": {"json_object": True, "ignore_eos": False},
        "regex": {"regex": "([a-z]+ ){4096}", "ignore_eos": False},
        "choice": {"choice": ["yes " * 256, "no " * 256], "ignore_eos": False},
    }


class OptionBenchmark:
    """In each method, `option` is a key of `build_option_table`."""

    def __init__(self, vocab_size: int, max_tokens: int) -> None:
        self._option_table = build_option_table(vocab_size)
        self._prompt_token_ids = range(vocab_size // 8, vocab_size // 2)
        self._base_options = {"max_tokens": max_tokens, "ignore_eos": True}

    async def measure_option(
        self, client: LoadClient, option: str, concurrency: int
    ) -> dict[str, float]:
        start_time = time.perf_counter()
        records = await self._send_concurrently(client, [option] * concurrency)
        duration_s = time.perf_counter() - start_time
        return {
            "tokens_per_s": round(sum(record.output_tokens for record in records) / duration_s, 1),
            "first_token_ms": round(statistics.median(map(get_ttft_s, records)) * 1e3, 2),
            "request_ms": round(statistics.median(record.ended_s for record in records) * 1e3, 2),
        }

    async def measure_slowdown_percent(
        self, client: LoadClient, option: str, num_plain_requests: int, num_rounds: int
    ) -> float:
        """Compare with an additional plain request, alternating so that drift cancels out."""
        ratios = []
        for _ in range(num_rounds):
            baseline_s = await self._measure_plain_decode_s(client, "plain", num_plain_requests)
            decode_s = await self._measure_plain_decode_s(client, option, num_plain_requests)
            ratios.append(decode_s / baseline_s)
        return round((statistics.median(ratios) - 1) * 100, 1)

    async def _measure_plain_decode_s(
        self, client: LoadClient, option: str, num_plain_requests: int
    ) -> float:
        """Return the median decode time of plain requests that run beside one with `option`."""
        options = [option] + ["plain"] * num_plain_requests
        _, *records = await self._send_concurrently(client, options)
        return statistics.median(record.ended_s - get_ttft_s(record) for record in records)

    async def _send_concurrently(
        self, client: LoadClient, options: list[str]
    ) -> list[RequestRecord]:
        return await asyncio.gather(*(self._send_request(client, option) for option in options))

    async def _send_request(self, client: LoadClient, option: str) -> RequestRecord:
        # A random prompt avoids prefix cache hits.
        prompt = random.choices(self._prompt_token_ids, k=NUM_PROMPT_TOKENS)
        return await client.measure_request(prompt, self._base_options | self._option_table[option])


def get_ttft_s(record: RequestRecord) -> float:
    # No arrival is recorded for a response whose only event has empty text.
    return record.arrivals_s[0] if record.arrivals_s else record.ended_s


def print_row(**row: object) -> None:
    print(json.dumps(row), flush=True)


async def run_benchmark(args: argparse.Namespace) -> None:
    async with AsyncClient(args.target) as info_client:
        benchmark = OptionBenchmark((await info_client.model_info()).vocab_size, args.tokens)
    http_endpoint = ServerEndpoint(normalize_base_url(args.url))
    async with (
        open_load_client(ServerEndpoint(args.target)) as grpc_client,
        open_load_client(http_endpoint, keep_alive=True) as http_client,
    ):
        for option in args.options:
            # Warm-up, which also compiles the grammar.
            await benchmark.measure_option(grpc_client, option, 1)
            for concurrency in args.users:
                for protocol, client in (("grpc", grpc_client), ("http", http_client)):
                    results = await benchmark.measure_option(client, option, concurrency)
                    print_row(option=option, protocol=protocol, users=concurrency, **results)
        for option in INTERFERENCE_OPTIONS:
            if option in args.options:
                percent = await benchmark.measure_slowdown_percent(
                    grpc_client, option, args.others, args.rounds
                )
                print_row(interfering_option=option, others=args.others, slowdown_percent=percent)


def main() -> None:
    names = list(build_option_table(1))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--target", default=DEFAULT_TARGET, help="the gRPC address, as HOST:PORT")
    parser.add_argument(
        "--options", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument("--users", nargs="+", type=int, default=[1, 256], help="concurrency levels")
    parser.add_argument("--tokens", type=int, default=16, help="max_tokens of each request")
    parser.add_argument("--others", type=int, default=31, help="plain requests per slowdown round")
    parser.add_argument("--rounds", type=int, default=7, help="slowdown rounds per option")
    try:
        uvloop.run(run_benchmark(parser.parse_args()))
    except KvbatonError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

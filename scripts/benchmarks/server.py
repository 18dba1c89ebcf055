"""Compares the default server's throughput over HTTP with that of `transformers.generate`.

The two alternate, so that drift in the machine's speed affects both equally. Unknown options are
passed to `kvbaton bench`.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from kvbaton.cluster import launch

from ..support.commands import run_bench

# With several requests per user, prefill and decode overlap as they do in production.
REQUESTS_PER_USER = 3


def measure_server_throughput(url: str, num_users: int, flags: list[str]) -> float:
    load_flags = f"--users={num_users}", f"--requests={REQUESTS_PER_USER * num_users}"
    return run_bench(url, *flags, *load_flags).tokens_per_s


def measure_transformers_throughput(
    model: Any, batch_size: int, prompt_tokens: int, output_tokens: int
) -> float:
    shape = (batch_size, prompt_tokens)
    prompts = torch.randint(model.config.vocab_size, shape, device=model.device)
    start_time = time.perf_counter()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        min_new_tokens=output_tokens,
        max_new_tokens=output_tokens,
        do_sample=False,
        pad_token_id=0,
    ).cpu()
    return batch_size * output_tokens / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5, help="after one warm-up round")
    parser.add_argument("--output", type=Path, help="a JSON file, for plot_headline")
    args, flags = parser.parse_known_args()
    flags += [f"--prompt-tokens={args.prompt_tokens}", f"--output-tokens={args.output_tokens}"]
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype="bfloat16")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    medians = {}
    with launch(args.model, dtype="bfloat16", port=0, grpc_port=0, control_port=0) as cluster:
        print("users  kvbaton  transformers  ratio  (min, max)")
        for num_users in args.users:
            _warmup, *rounds = [
                (
                    measure_server_throughput(cluster.url, num_users, flags),
                    measure_transformers_throughput(
                        model, num_users, args.prompt_tokens, args.output_tokens
                    ),
                )
                for _ in range(args.rounds + 1)
            ]
            server_median, baseline_median = map(median, zip(*rounds, strict=True))
            medians[num_users] = {
                "kvbaton": server_median,
                "transformers.generate": baseline_median,
            }
            ratios = [server / baseline for server, baseline in rounds]
            print(
                f"{num_users:5} {server_median:8.0f} {baseline_median:13.0f} {median(ratios):6.2f}"
                f"  ({min(ratios):.2f}, {max(ratios):.2f})"
            )
    if args.output:
        args.output.write_text(json.dumps(medians))


if __name__ == "__main__":
    main()

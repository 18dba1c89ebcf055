"""Times start-up and generation on a model runner, without a scheduler or a network.

The result is an upper bound on the server's throughput. "launch" is the host time per decode step,
which on a CPU is the whole step.
"""

import argparse
import itertools
import time
from collections import deque
from typing import NamedTuple

import torch

from kvbaton.core.layout import count_blocks
from kvbaton.core.settings.device import DeviceSettings
from kvbaton.engine.executor import Executor
from kvbaton.engine.outputs import PendingOutput
from kvbaton.engine.runner_protocol import StepRunner
from kvbaton.engine.sampling.metadata import SamplerParams, SamplingMetadata
from kvbaton.models.hub import resolve_model
from kvbaton.scheduler.output import LAST_SAMPLED, BlockTableUpdate, Chunk, SchedulerOutput

GREEDY = SamplerParams(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, seed=0)


class GenerationTimes(NamedTuple):
    prefill_s: float
    decode_s: float
    launch_s: float  # the part of `decode_s` spent launching steps


def prefill_prompts(
    executor: Executor, runner: StepRunner, prompts: list[list[int]], max_length: int
) -> None:
    """Allocate `max_length` tokens for each prompt, and compute all but its last token."""
    layout, token_budget = executor.kv_cache.layout, executor.limits.max_step_tokens
    table_length = count_blocks(max_length, layout.block_size_tokens)
    if len(prompts) * len(layout.groups) * table_length >= executor.kv_cache.num_blocks:
        raise SystemExit(
            "the KV cache is too small; lower --users, --prompt-tokens or --output-tokens"
        )
    block_ids, step = itertools.count(1), SchedulerOutput()
    for slot, prompt in enumerate(prompts, 1):
        step.block_table_updates += [
            BlockTableUpdate(group, slot, 0, [next(block_ids) for _ in range(table_length)])
            for group in range(len(layout.groups))
        ]
        for start in range(0, len(prompt) - 1, token_budget):
            tokens = prompt[:-1][start : start + token_budget]
            if len(tokens) + sum(len(chunk.tokens) for chunk in step.chunks) > token_budget:
                runner.execute_model(step)
                runner.sample_tokens(SamplingMetadata())
                step = SchedulerOutput()
            step.chunks.append(Chunk(slot, start, tokens, 0, None))
    runner.execute_model(step)
    runner.sample_tokens(SamplingMetadata()).get_output()


def time_generation(
    executor: Executor, runner: StepRunner, prompts: list[list[int]], num_steps: int
) -> GenerationTimes:
    prefill_start, first_position = time.perf_counter(), len(prompts[0]) - 1
    prefill_prompts(executor, runner, prompts, first_position + num_steps)
    decode_start, launch_s = time.perf_counter(), 0.0
    slots, tokens = list(range(1, len(prompts) + 1)), [prompt[-1] for prompt in prompts]
    metadata = SamplingMetadata(dict.fromkeys(slots, GREEDY))
    in_flight: deque[PendingOutput] = deque()
    for position in range(first_position, first_position + num_steps):
        launch_start = time.perf_counter()
        runner.execute_model(SchedulerOutput(slots, [position] * len(slots), tokens))
        in_flight.append(runner.sample_tokens(metadata))
        launch_s += time.perf_counter() - launch_start
        metadata, tokens = SamplingMetadata(), [LAST_SAMPLED] * len(slots)
        if len(in_flight) == 2:
            in_flight.popleft().get_output()
    in_flight[0].get_output()
    decode_s = time.perf_counter() - decode_start
    return GenerationTimes(decode_start - prefill_start, decode_s, launch_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest round is reported")
    args = parser.parse_args()
    model_directory, num_steps = resolve_model(args.model, weights=True), args.output_tokens
    load_start = time.perf_counter()
    executor = Executor(DeviceSettings(), model_directory)
    warm_up_start = time.perf_counter()
    runner = executor.create_runner()
    load_s, warm_up_s = warm_up_start - load_start, time.perf_counter() - warm_up_start
    model = executor.model
    print(f"{model.device}, {model.weights_version.dtype}, {torch.get_num_threads()} threads")
    print(f"load {load_s:.2f} s, warm-up {warm_up_s:.2f} s")
    print("users  prefill ms  step ms  launch ms  tokens/s")
    for num_users in args.users:
        prompts = torch.randint(model.config.vocab_size, (num_users, args.prompt_tokens)).tolist()
        rounds = [time_generation(executor, runner, prompts, num_steps) for _ in range(args.rounds)]
        prefill_s, decode_s, launch_s = min(rounds, key=sum)
        tokens_per_s = num_users * num_steps / (prefill_s + decode_s)
        print(
            f"{num_users:5} {1e3 * prefill_s:11.1f} {1e3 * decode_s / num_steps:8.2f} "
            f"{1e3 * launch_s / num_steps:10.2f} {tokens_per_s:9.0f}"
        )


if __name__ == "__main__":
    main()

"""Measures the latency of each feature on each interface, at a typical size and at ten times that.

The model has a real tokenizer and negligible compute, so the results are server and client
overhead. Each is the median of three runs, in milliseconds. A ratio above 10 is superlinear.
"""

import argparse
import json
import random
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import grpc

from kvbaton import Chat, Client, SamplingConfig
from kvbaton.bench.model_presets import MODEL_PRESETS
from kvbaton.bench.random_model import write_random_model
from kvbaton.bench.workload.requests import convert_ids_to_words
from kvbaton.client.common import CHANNEL_OPTIONS, build_batch
from kvbaton.cluster import launch
from kvbaton.cluster.endpoints import Cluster
from kvbaton.core.settings.roles import WorkerSettings
from kvbaton.models.hub import resolve_model
from kvbaton.models.tokenizer import load_tokenizer
from kvbaton.proto.v1.inference_pb2_grpc import InferenceServiceStub

from ..support.commands import run_bench, run_kvbaton

NUM_RUNS = 3
CHAT_TEMPLATE = """{% for tool in tools or [] %}{{ tool | tojson }} goes in <tool_call></tool_call>
{% endfor %}{% for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""

TimedCall = Callable[[], object]


@dataclass
class BenchmarkCase:
    """A request with either text `prompts` or a `chat`."""

    prompts: list[str] = field(default_factory=lambda: [make_text(16)])
    chat: dict[str, Any] | None = None
    stream: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def sampling(self) -> dict[str, Any]:
        is_constrained = self.chat or {"json_schema", "choice"} & self.options.keys()
        return {"max_tokens": 16, "temperature": 0, "ignore_eos": not is_constrained} | self.options

    def build_client_arguments(self) -> tuple[list[Any], SamplingConfig]:
        prompts = [Chat.parse(self.chat)] if self.chat else self.prompts
        return list(prompts), SamplingConfig.parse(self.sampling)


def make_text(num_words: int) -> str:
    """Return random words, so that no request hits a cache."""
    return convert_ids_to_words(list(random.randbytes(num_words)))


def make_phrases(num_phrases: int) -> list[str]:
    return [make_text(4) for _ in range(num_phrases)]


def make_schema(num_properties: int) -> dict[str, Any]:
    names = [f"{make_text(1)}_{random.getrandbits(32)}" for _ in range(num_properties)]
    return {"properties": {name: {"type": "string"} for name in names}, "required": names}


def make_messages(num_turns: int) -> list[dict[str, str]]:
    """Return the history that precedes the last of `num_turns` turns."""
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": make_text(20)} for index in range(num_turns - 1)]


def make_tool_chat(num_tools: int) -> dict[str, Any]:
    tools = [
        {"type": "function", "function": {"name": f"tool_{index}", "parameters": make_schema(2)}}
        for index in range(num_tools)
    ]
    return {"messages": make_messages(2), "tools": tools, "tool_choice": "required"}


def make_case(**options: Any) -> BenchmarkCase:
    return BenchmarkCase(options=options)


# Each feature's typical size, and a factory from a size to a case.
FEATURES: dict[str, tuple[int, Callable[[int], BenchmarkCase]]] = {
    "prompt tokens": (500, lambda n: BenchmarkCase([make_text(n)])),
    "output tokens": (200, lambda n: make_case(max_tokens=n)),
    "streamed tokens": (200, lambda n: BenchmarkCase(stream=True, options={"max_tokens": n})),
    "prompts in a batch": (32, lambda n: BenchmarkCase([make_text(16) for _ in range(n)])),
    "chat messages": (20, lambda n: BenchmarkCase(chat={"messages": make_messages(n)})),
    "tools": (8, lambda n: BenchmarkCase(chat=make_tool_chat(n))),
    "schema properties": (20, lambda n: make_case(json_schema=json.dumps(make_schema(n)))),
    "choice strings": (100, lambda n: make_case(choice=make_phrases(n))),
    "stop strings": (100, lambda n: make_case(stop=make_phrases(n), max_tokens=200)),
    "bad words": (100, lambda n: make_case(bad_words=make_phrases(n))),
    "biased tokens": (3000, lambda n: make_case(logit_bias=dict.fromkeys(range(n), -1.0))),
    "penalized tokens": (200, lambda n: make_case(max_tokens=n, repetition_penalty=1.1)),
    "sampled choices": (16, lambda n: make_case(num_return_sequences=n, temperature=1, top_p=0.9)),
    "beams": (4, lambda n: make_case(beam_width=n)),
    "tokens with 20 logprobs": (200, lambda n: make_case(max_tokens=n, logprobs=20)),
    "prompt logprobs": (
        500,
        lambda n: BenchmarkCase([make_text(n)], options={"prompt_logprobs": 5}),
    ),
}


def prepare_grpc_call(cluster: Cluster, case: BenchmarkCase) -> TimedCall:
    """Time only the generated stub, on prebuilt messages."""
    stub = InferenceServiceStub(grpc.insecure_channel(cluster.grpc_address, CHANNEL_OPTIONS))
    requests = build_batch(*case.build_client_arguments())
    if case.stream:
        return lambda: list(stub.GenerateStream(requests[0]))
    return lambda: [future.result() for future in list(map(stub.Generate.future, requests))]


def prepare_http_call(cluster: Cluster, case: BenchmarkCase) -> TimedCall:
    route = "/v1/chat/completions" if case.chat else "/v1/completions"
    body = (case.chat or {"prompt": case.prompts}) | case.sampling | {"stream": case.stream}

    def send_request() -> list[object]:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(cluster.url + route, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            lines = [line.removeprefix(b"data: ") for line in response]
        return [json.loads(line) for line in lines if line.startswith(b"{")]

    return send_request


def prepare_python_call(cluster: Cluster, case: BenchmarkCase) -> TimedCall:
    def send_request() -> list[Any]:
        with Client(cluster.grpc_address) as client:
            prompts, sampling = case.build_client_arguments()
            if case.stream:
                return list(client.stream(prompts[0], sampling))
            return client.generate_batch(prompts, sampling)

    return send_request


def prepare_cli_call(cluster: Cluster, case: BenchmarkCase) -> TimedCall | None:
    if case.chat or len(case.prompts) > 1 or case.options.keys() - {"max_tokens"}:
        return None
    flags = "--raw", "--temperature=0", f"--max-tokens={case.sampling['max_tokens']}"
    target_flag = f"--target={cluster.grpc_address}"
    return partial(run_kvbaton, "generate", case.prompts[0], target_flag, *flags)


# Each does the untimed setup and returns the call to time, or None if the case is unsupported.
INTERFACES: dict[str, Callable[[Cluster, BenchmarkCase], TimedCall | None]] = {
    "gRPC": prepare_grpc_call,
    "HTTP": prepare_http_call,
    "Python": prepare_python_call,
    "CLI": prepare_cli_call,
}


def measure_call_ms(call: TimedCall) -> float:
    start_time = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start_time)


def measure_feature_ms(cluster: Cluster, interface: str, feature: str, size: int) -> float | None:
    _, create_case = FEATURES[feature]
    latencies_ms = []
    for _ in range(NUM_RUNS):
        if (call := INTERFACES[interface](cluster, create_case(size))) is None:
            return None
        latencies_ms.append(measure_call_ms(call))
    return median(latencies_ms)


def measure_feature_row(cluster: Cluster, feature: str) -> Iterator[str]:
    size, _ = FEATURES[feature]
    yield f"{size:,} / {10 * size:,} {feature}".ljust(40)
    for interface in INTERFACES:
        small_ms = measure_feature_ms(cluster, interface, feature, size)
        large_ms = measure_feature_ms(cluster, interface, feature, 10 * size)
        yield (f"{small_ms:,.0f} / {large_ms:,.0f}" if small_ms and large_ms else "").rjust(16)


def measure_command_rows(cluster: Cluster, model_directory: Path) -> Iterator[str]:
    router_flag = f"--router={cluster.control_address}"
    run_load = partial(run_bench, cluster.url, "--output-tokens=4")
    commands: dict[str, TimedCall] = {
        "--help": partial(run_kvbaton, "--help"),
        "status": partial(run_kvbaton, "status", router_flag),
        "sleep, then wake": lambda: [run_kvbaton(name, router_flag) for name in ("sleep", "wake")],
        "update-weights": partial(run_kvbaton, "update-weights", model_directory, router_flag),
        "bench --requests 100": partial(run_load, "--requests=100"),
        "bench --requests 1000": partial(run_load, "--requests=1000"),
    }
    for name, call in commands.items():
        latency_ms = median(measure_call_ms(call) for _ in range(NUM_RUNS))
        yield f"kvbaton {name:32} {latency_ms:15,.0f}"


def write_model(directory: Path) -> Path:
    """Write the `tiny` preset with the default model's tokenizer and a tool-capable template."""
    tokenizer = load_tokenizer(resolve_model(WorkerSettings().model, weights=False))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    config = dict(MODEL_PRESETS["tiny"], vocab_size=tokenizer.get_vocab_size())
    (directory / "config.json").write_text(json.dumps(config))
    model_directory = directory / "model"
    write_random_model(str(directory), model_directory)
    config["eos_token_id"] = tokenizer.token_to_id("<|im_end|>")
    (model_directory / "config.json").write_text(json.dumps(config))
    tokenizer_config = {"chat_template": CHAT_TEMPLATE}
    (model_directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    tokenizer.save(str(model_directory / "tokenizer.json"))
    return model_directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only features whose name contains this")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model_directory = write_model(Path(directory))
        with launch(str(model_directory), port=0, grpc_port=0, control_port=0) as cluster:
            print(" " * 40, *(interface.rjust(16) for interface in INTERFACES))
            for feature in FEATURES:
                if args.only in feature:
                    print(*measure_feature_row(cluster, feature), flush=True)
            if not args.only:
                print(*measure_command_rows(cluster, model_directory), sep="\n")


if __name__ == "__main__":
    main()

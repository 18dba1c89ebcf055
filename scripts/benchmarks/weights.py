"""Launches a server with random weights, and times weight updates, sleep and wake.

On a GPU, this process acts as a colocated trainer; use `--shape qwen2.5-1.5b` there.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from kvbaton import Rollouts, SamplingConfig
from kvbaton.bench.random_model import write_random_model
from kvbaton.cluster import launch
from kvbaton.models.checkpoint import open_checkpoint

GIB = 1 << 30


def get_used_bytes() -> int:
    """Return the GPU's total used memory or, without a GPU, the RSS of all child processes."""
    if torch.cuda.is_available():
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return total_bytes - free_bytes
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))


def time_operation(name: str, operation: Callable[[], object], baseline_bytes: int) -> None:
    start_time = time.perf_counter()
    operation()
    duration_s = time.perf_counter() - start_time
    server_gib = (get_used_bytes() - baseline_bytes) / GIB
    print(f"{name:28} {duration_s:7.3f} s   server memory after: {server_gib:6.2f} GiB", flush=True)


def run_benchmark(model_directory: Path, num_repeats: int) -> None:
    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    tensors = {
        name: tensor.to(device, copy=True)
        for name, tensor in open_checkpoint(model_directory).items()
    }
    weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
    print(f"{weight_bytes / GIB:.2f} GiB of weights on {device}")
    baseline_bytes = get_used_bytes() if has_gpu else 0
    with (
        launch(model_directory, share_process=True, port=0, grpc_port=0, control_port=0) as cluster,
        Rollouts(cluster.grpc_address, cluster.control_address) as rollouts,
    ):
        operations: dict[str, Callable[[], object]] = {
            "generate": lambda: rollouts.generate([[5, 6, 7]], SamplingConfig(max_tokens=4)),
            "update from a directory": lambda: rollouts.update_weights(model_directory),
            "update by stream": lambda: rollouts.update_weights(tensors),
            "sleep": rollouts.sleep,
            "wake": rollouts.wake,
            "sleep with weights": lambda: rollouts.sleep(weights=True),
            "wake with weights": rollouts.wake,
        }
        if has_gpu:
            operations["update by CUDA IPC"] = lambda: rollouts.update_weights(
                tensors, cuda_ipc=True
            )
        for _ in range(num_repeats):
            for name, operation in operations.items():
                time_operation(name, operation, baseline_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="small", help="a shape of `kvbaton random-model`")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as model_directory:
        write_random_model(arguments.shape, Path(model_directory))
        run_benchmark(Path(model_directory), arguments.repeats)


if __name__ == "__main__":
    main()

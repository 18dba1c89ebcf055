"""Measures the CPU time per token of the router and a worker, which limits a fast GPU's throughput.

Both are real, but the worker has a fake GPU with the step times of a small model. The arguments are
presets of `kvbaton bench`.
"""

import sys
import tempfile

import psutil

from kvbaton.core.settings.roles import RouterSettings, WorkerSettings
from kvbaton.scheduler.output import SchedulerOutput

from ..support.commands import run_bench, run_kvbaton
from ..support.fake_gpu_cluster import start_fake_gpu_cluster
from ..support.processes import get_cpu_time_s

BASE_STEP_S, DECODE_TOKEN_S, PREFILL_TOKEN_S = 1e-3, 1e-5, 3e-6
DEFAULT_PRESETS = ["solo", "chat", "flood", "shared", "rollout"]


def compute_step_time_s(output: SchedulerOutput) -> float:
    num_decode_tokens = len(output.decode_sequence_slots)
    num_prefill_tokens = sum(len(chunk.tokens) for chunk in output.chunks)
    return BASE_STEP_S + DECODE_TOKEN_S * num_decode_tokens + PREFILL_TOKEN_S * num_prefill_tokens


def measure_preset(url: str, preset: str, processes: list[psutil.Process]) -> None:
    start_times_s = list(map(get_cpu_time_s, processes))
    run = run_bench(url, f"--preset={preset}")
    cpu_columns = [
        f"{1e6 * (get_cpu_time_s(process) - start_s) / run.output_tokens:16.1f}"
        for process, start_s in zip(processes, start_times_s, strict=True)
    ]
    assert run.ttft_ms
    print(f"{preset:9} {run.tokens_per_s:9,.0f} {run.ttft_ms.p50:12,.1f}", *cpu_columns)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        model = f"{directory}/model"
        run_kvbaton("random-model", "tiny", model)
        settings = WorkerSettings(
            model=model,
            device="cpu",
            buffer_size_gb=1,
            max_running_sequences=1024,
            max_step_tokens=8192,
        )
        with start_fake_gpu_cluster(
            RouterSettings(model=model), [{"ctx": settings, "gen": settings}], compute_step_time_s
        ) as cluster:
            processes = [psutil.Process(pid) for pid in (cluster.router_pid, *cluster.worker_pids)]
            run_bench(cluster.url, "--preset=warmup")
            print("preset     tokens/s  p50 TTFT ms  router us/token  worker us/token")
            for preset in sys.argv[1:] or DEFAULT_PRESETS:
                measure_preset(cluster.url, preset, processes)


if __name__ == "__main__":
    main()

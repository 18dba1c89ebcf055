"""Runs the GPU tests, then verifies logprobs under load, then measures speed.

A failure does not stop later steps. Each command's log is kept in the output directory, and each
figure in its results.jsonl. Start this through scripts/gpu-check.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..support.logged_processes import KVBATON, CheckError, ProcessRunner


class Shape(NamedTuple):
    weights_gib: float
    workloads: tuple[str, ...]
    # transformers is the oracle for dense models only.
    is_dense: bool = True


SHAPES = {
    "llama-8b": Shape(
        15, ("solo", "long", "chat", "nucleus", "shared", "flood", "mixed:5", "mixed:3")
    ),
    "gpt-oss-20b": Shape(13, ("solo", "long", "chat", "flood"), is_dense=False),
    "qwen3-0.6b": Shape(1.2, ("solo", "chat", "flood")),
    "qwen2.5-1.5b": Shape(3, ("rollout",)),
    "tiny": Shape(0, ("cpu-solo",)),
}
STAGES = ("tests", "verify", "yardstick", "benchmarks")
# The workloads that run on a server of their own, with these flags.
WORKLOAD_FLAGS = {
    "mixed:5": ["--token-gap-limit-ms=25"],
    "mixed:3": ["--token-gap-limit-ms=15"],
}
BENCHMARKS = {
    "kernels": ["-m", "scripts.benchmarks.kernels"],
    "weights": ["-m", "scripts.benchmarks.weights", "--shape=qwen2.5-1.5b"],
    "transfer": ["-m", "scripts.benchmarks.transfer", "--transports=cuda_ipc"],
}
# Bounds on the absolute error of a logprob. bfloat16 rounding stays below them.
MAX_MEAN_ERROR, MAX_ERROR = 0.05, 1.0
VERIFY_CACHE_GIB = 3
# The CUDA context, graphs and activations of one process.
PROCESS_OVERHEAD_GIB = 4
GPU_MEMORY_GIB = 78


class MemoryBudget:
    """Admits concurrent jobs while their GPU memory adds up to at most `total_gib`."""

    def __init__(self, total_gib: float) -> None:
        self._total_gib, self._used_gib = total_gib, 0.0
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, size_gib: float) -> Iterator[None]:
        size_gib = min(size_gib, self._total_gib)
        with self._released:
            self._released.wait_for(lambda: self._used_gib + size_gib <= self._total_gib)
            self._used_gib += size_gib
        try:
            yield
        finally:
            with self._released:
                self._used_gib -= size_gib
                self._released.notify_all()


class GpuCheck(ProcessRunner):
    def __init__(self, output_directory: Path, yardstick: Path, scratch_directory: Path) -> None:
        super().__init__(output_directory)
        self._yardstick, self._scratch_directory = yardstick, scratch_directory
        self._checkpoints: dict[str, Future[str]] = {}

    def write_checkpoints(self, shapes: list[str], executor: ThreadPoolExecutor) -> None:
        """Start writing the checkpoints in the background."""
        for shape in shapes:
            script, directory = self._yardstick / "make_checkpoint.py", self._scratch_directory
            command = [sys.executable, script, shape, directory / shape]
            name = f"checkpoint-{shape}"
            self._checkpoints[shape] = executor.submit(self.run_command, name, command, 300)

    def run_tests(self) -> None:
        pytest = [sys.executable, "-m", "pytest", "tests", "--gpu-host", "-q", "-pno:cacheprovider"]
        process_count = min(12, os.cpu_count() or 1)
        for name, options in (
            ("tests", ["-m", "gpu and not exclusive", f"--numprocesses={process_count}"]),
            ("tests-exclusive", ["-m", "gpu and exclusive"]),
        ):
            with self.record_failure():
                output = self.run_command(name, [*pytest, "--durations=10", *options], 400)
                self.print_progress(f"{name}: {output.splitlines()[-1]}")

    def verify_logprobs(self, shapes: list[str]) -> None:
        budget = MemoryBudget(GPU_MEMORY_GIB)

        def verify(shape: str, process_count: int) -> None:
            weights_gib, _, is_dense = SHAPES[shape]
            size_gib = process_count * (weights_gib + VERIFY_CACHE_GIB + PROCESS_OVERHEAD_GIB)
            with self.record_failure():
                checkpoint = self._wait_for_checkpoint(shape)
                with budget.reserve(size_gib + is_dense * (2 * weights_gib + PROCESS_OVERHEAD_GIB)):
                    self._verify_server(checkpoint, process_count, has_oracle=is_dense)

        jobs = [(shape, process_count) for shape in shapes for process_count in (1, 2)]
        with ThreadPoolExecutor(len(jobs)) as executor:
            list(executor.map(lambda job: verify(*job), jobs))

    def run_yardstick(self, shape: str) -> None:
        """The first server starts with an empty compile cache, and the others with its cache."""
        workloads = SHAPES[shape].workloads
        plain_workloads = [name for name in workloads if name not in WORKLOAD_FLAGS]
        runs: list[tuple[str, list[str], list[str]]] = [("start", [], plain_workloads)]
        runs += [("restart", WORKLOAD_FLAGS[w], [w]) for w in workloads if w in WORKLOAD_FLAGS]
        if "rollout" in workloads:
            runs.append(("deterministic", ["--deterministic"], ["rollout"]))
        environment = {"TRITON_CACHE_DIR": str(self._scratch_directory / f"triton-{shape}")}
        for index, (kind, flags, names) in enumerate(runs):
            name, label = f"yardstick-{shape}-{index}", " ".join([shape, *flags])
            with self.record_failure():
                arguments = [self._wait_for_checkpoint(shape), "--max-model-len=32768", *flags]
                with self.start_server(f"{name}-server", arguments, environment) as server:
                    self.record_result({"label": label, kind: server.ready_s})
                    warmup = "cpu-warmup" if shape == "tiny" else "warmup"
                    rows = self._run_client(name, "load.py", label, [server.url, warmup, *names])
                if failed := [row["workload"] for row in rows if row["failed"]]:
                    raise CheckError(f"{name}: requests failed in {failed}")

    def run_benchmarks(self) -> None:
        for name, arguments in BENCHMARKS.items():
            with self.record_failure():
                print(self.run_command(f"bench-{name}", [sys.executable, *arguments], 200))

    def _wait_for_checkpoint(self, shape: str) -> Path:
        self._checkpoints[shape].result()
        return self._scratch_directory / shape

    def _verify_server(self, checkpoint: Path, process_count: int, *, has_oracle: bool) -> None:
        name = f"verify-{checkpoint.name}-{process_count}-process"
        flags = ["--max-model-len=8192", f"--buffer-size-gb={VERIFY_CACHE_GIB}"]
        flags += ["--share-process" if process_count == 1 else "--no-share-process"]
        with self.start_server(f"{name}-server", [checkpoint, *flags], {}) as server:
            oracle = ["--oracle", checkpoint] if has_oracle else []
            [row] = self._run_client(name, "verify.py", name, [server.url, *oracle])
            command = [*KVBATON, "status", "--json", f"--router={server.control_address}"]
            status = self.run_command(f"{name}-status", command, 30)
        for reference, errors in row.items():
            is_comparison = reference.startswith("against_")
            if is_comparison and not (
                errors["mean"] < MAX_MEAN_ERROR and errors["max"] < MAX_ERROR
            ):
                raise CheckError(f"{name}: logprob errors {reference} are {errors}")
        if process_count == 2 and "cuda_ipc" not in status:
            raise CheckError(f"{name}: no KV transfer used cuda_ipc")

    def _run_client(
        self, name: str, script: str, label: str, arguments: list[object]
    ) -> list[dict[str, Any]]:
        command = [sys.executable, self._yardstick / script, *arguments, f"--label={label}"]
        lines = self.run_command(name, command, 300).splitlines()
        rows = [json.loads(line) for line in lines if line.startswith('{"label"')]
        for row in rows:
            self.record_result(row)
        return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "yardstick",
        nargs="?",
        type=Path,
        help="directory with make_checkpoint.py, verify.py and load.py; "
        "the stages verify and yardstick need it",
    )
    parser.add_argument("--stages", nargs="+", choices=STAGES, help="default: all that can run")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:-1])
    parser.add_argument("--output", type=Path, default=Path("gpu-check-logs"))
    parser.add_argument(
        "--scratch", type=Path, default=Path("/dev/shm"), help="checkpoints take 33 GiB here"
    )
    arguments = parser.parse_args()
    arguments.stages = arguments.stages or (STAGES if arguments.yardstick else STAGES[::3])
    arguments.needs_yardstick = bool({"verify", "yardstick"} & {*arguments.stages})
    if arguments.needs_yardstick and not Path(arguments.yardstick or "", "load.py").is_file():
        parser.error(f"the yardstick directory {arguments.yardstick} has no load.py")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    stages, shapes = arguments.stages, arguments.shapes
    with (
        tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch_directory,
        ThreadPoolExecutor(len(SHAPES)) as executor,
    ):
        yardstick = Path(arguments.yardstick or "").resolve()
        check = GpuCheck(arguments.output, yardstick, Path(scratch_directory))
        if arguments.needs_yardstick:
            check.write_checkpoints(shapes, executor)
        import torch  # The import takes seconds, which the checkpoints' processes use.

        if not torch.cuda.is_available():
            sys.exit(f"error: torch {torch.__version__} finds no usable GPU")
        check.print_progress(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
        if "tests" in stages:
            check.run_tests()
        if "verify" in stages:
            check.verify_logprobs(shapes)
        executor.shutdown()  # Nothing else may run beside the timings.
        for shape in shapes if "yardstick" in stages else ():
            check.run_yardstick(shape)
        if "benchmarks" in stages:
            check.run_benchmarks()
    if check.failures:
        sys.exit("\n".join([f"Failed; the logs are in {check.output_directory}:", *check.failures]))
    check.print_progress("Passed.")


if __name__ == "__main__":
    main()

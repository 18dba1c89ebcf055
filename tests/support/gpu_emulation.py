"""Runs a model runner's GPU path on a CPU, with Triton's interpreter and emulated CUDA graphs.

Run it with TRITON_INTERPRET=1 and the JSON arguments of `run_emulation`. It prints a JSON result.
"""

import contextlib
import inspect
import json
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from kvbaton.engine.device.device_stream import SmPartition
from kvbaton.kernels.triton_backend.backend import TritonBackend
from support.checkpoints import get_tiny_checkpoint
from support.interpreter import interpret_kernels
from support.runner_driver import RunnerDriver, load_executor

run_interpreter = InterpretedFunction.run
# Kernel specializations: all that were launched, and those launched during parallel compilation.
launched_variants, precompiled_variants = set(), set()


class EmulatedCudaGraph(TorchDispatchMode):
    """Records launches, and replays them on the same memory without their surrounding Python."""

    capturing_graph, num_replays = None, 0

    def capture_begin(self, pool, capture_error_mode):
        self.launches, EmulatedCudaGraph.capturing_graph = [], self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        EmulatedCudaGraph.capturing_graph = None

    def replay(self):
        EmulatedCudaGraph.num_replays += 1
        for launch in self.launches:
            launch()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # These synchronize with the host, which a capture forbids.
        assert op.overloadpacket.__name__ not in ("item", "_local_scalar_dense", "nonzero")
        outputs = op(*args, **kwargs or {})

        def launch():
            replayed = op(*args, **kwargs or {})
            for target, source in zip(tree_leaves(outputs), tree_leaves(replayed), strict=True):
                if target.data_ptr() != source.data_ptr():
                    target.copy_(source)

        self.launches.append(launch)
        return outputs


class EmulatedTritonBackend(TritonBackend):
    @contextlib.contextmanager
    def compile_in_parallel(self):
        """Record which variants the warm-up would compile, without running them."""
        with mock.patch(f"{__name__}.run_interpreter"):
            yield
        precompiled_variants.update(launched_variants)


def launch_kernel(kernel, *args, **options):
    launched_variants.add((kernel.fn.__name__, *get_specialization(kernel, args, options)))
    if (graph := EmulatedCudaGraph.capturing_graph) is None:
        run_interpreter(kernel, *args, **options)
    else:
        graph.launches.append(lambda: run_interpreter(kernel, *args, **options))


def get_specialization(kernel, args, options):
    """Yield the properties of a launch for which Triton compiles a separate binary."""
    yield str({name: value for name, value in options.items() if name != "grid"})
    unspecialized = kernel.kwargs.get("do_not_specialize") or ()
    parameters = inspect.signature(kernel.fn).parameters.values()
    for parameter, value in zip(parameters, args, strict=False):
        if "constexpr" in str(parameter.annotation) or value is None:
            yield value
        elif isinstance(value, torch.Tensor):
            yield value.dtype, parameter.name in unspecialized or value.data_ptr() % 16 == 0
        elif isinstance(value, int) and parameter.name not in unspecialized:
            yield value == 1, value % 16 == 0


def run_emulation(preset, prompts, max_tokens):
    limits = {"max_step_tokens": 24, "max_running_sequences": 3, "max_cudagraph_capture_size": 2}
    executor = load_executor(get_tiny_checkpoint(preset), **limits)
    driver = RunnerDriver(executor, [SmPartition(None, 0.5)])
    driver.runner.mixed_graphs.capture_sizes[1:] = []
    driver.runner.warm_up()
    is_kv_unwritten = bool(executor.kv_cache.paged_cache.pages.isnan().all())
    batched_tokens = driver.generate(prompts, max_tokens, chunk_tokens=19)
    driver.runner.switch_partition(1)
    [partitioned_tokens] = driver.generate(prompts[:1], max_tokens)
    return {
        "is_kv_unwritten_after_warm_up": is_kv_unwritten,
        "batched_tokens": batched_tokens,
        "partitioned_tokens": partitioned_tokens,
        "num_replays": EmulatedCudaGraph.num_replays,
        "late_kernels": sorted(name for name, *_ in launched_variants - precompiled_variants),
    }


with (
    interpret_kernels(),
    mock.patch.object(torch.cuda, "CUDAGraph", EmulatedCudaGraph),
    mock.patch.object(torch.cuda, "graph_pool_handle"),
    mock.patch.object(InterpretedFunction, "run", launch_kernel),
    mock.patch(
        "kvbaton.engine.device.loaded_model.select_backend", return_value=EmulatedTritonBackend()
    ),
):
    print(json.dumps(run_emulation(*json.loads(sys.argv[1]))))

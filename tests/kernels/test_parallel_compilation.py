import threading
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")


def test_each_kernel_compiles_once_on_another_thread_and_is_not_launched(monkeypatch):
    from triton.backends.compiler import GPUTarget

    from kvbaton.kernels.triton_backend.backend import TritonBackend

    builds, original_run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: "fake device that cannot launch",
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, _: builds.append((source.name, threading.current_thread())),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    backend, inputs = TritonBackend(), torch.empty(4, 64)
    for _ in range(2):
        with backend.compile_in_parallel():
            for _ in range(3):
                backend.silu_and_mul(backend.add_rms_norm(inputs, inputs.float(), inputs[0], 1e-6))
    assert len(builds) == len(dict(builds)) == 2
    assert threading.current_thread() not in dict(builds).values()
    assert triton.JITFunction.run is original_run

"""GPU assignment by LocalBackend, with a fake nvidia-smi and fake worker processes."""

import os
from contextlib import AsyncExitStack

import pytest

from kvbaton.cluster import local_backend
from kvbaton.core.errors import LaunchError
from kvbaton.core.settings.launch import load_settings


@pytest.fixture
def assign_gpus(tmp_path, monkeypatch):
    assignments = []

    class FakeManagedProcess:
        pid, wait, stop = 0, None, staticmethod(lambda: None)

        def __init__(self, _kind, arguments, environment):
            assignments.append(
                ("+".join(arguments["roles"]), (environment or {}).get("CUDA_VISIBLE_DEVICES"))
            )

    async def start_workers(num_gpus, **flags):
        lines = "".join(f"echo GPU-{index}\n" for index in range(num_gpus))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
        (tmp_path / "nvidia-smi").chmod(0o755)
        backend = local_backend.LocalBackend(load_settings(flags), tmp_path)
        async with AsyncExitStack() as stack:
            for roles in backend.initial_processes:
                await stack.enter_async_context(backend.start_worker(roles, 1))
        return assignments

    monkeypatch.setattr(local_backend, "ManagedProcess", FakeManagedProcess)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return start_workers


@pytest.mark.parametrize(
    ("num_gpus", "flags", "expected"),
    [
        (0, {}, [("ctx", None), ("gen", None)]),
        (1, {}, [("ctx+gen", "GPU-0")]),
        (1, {"ctx": 0}, [("gen", "GPU-0")]),
        (1, {"device": "cpu"}, [("ctx", None), ("gen", None)]),
        (1, {"share_process": False, "buffer_size_gb": 1}, [("ctx", "GPU-0"), ("gen", "GPU-0")]),
        (4, {"device": "cuda:2"}, [("ctx+gen", None)]),
        (4, {"gen": 2}, [("ctx", "GPU-0"), ("gen", "GPU-1"), ("gen", "GPU-2")]),
        (
            3,
            {"ctx_worker": {"tensor_parallel_size": 2}},
            [("ctx", "GPU-0,GPU-1"), ("gen", "GPU-2")],
        ),
        (2, {"gen": 2, "share_process": True}, [("ctx+gen", "GPU-0"), ("gen", "GPU-1")]),
    ],
)
async def test_each_process_gets_its_own_gpus(assign_gpus, num_gpus, flags, expected):
    assert await assign_gpus(num_gpus, **flags) == expected


async def test_cuda_visible_devices_is_respected(assign_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,-1,3")
    assert await assign_gpus(8) == [("ctx", "5"), ("gen", "2")]


async def test_more_workers_than_gpus_require_buffer_size_gb(assign_gpus):
    with pytest.raises(LaunchError, match=r"2 GPU.*--buffer-size-gb"):
        await assign_gpus(2, gen=2)

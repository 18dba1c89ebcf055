"""A test that uses `run_kernel` runs for each target: the CPU, Triton's interpreter and a GPU.

Triton enables its interpreter at import time, so test_interpreter.py runs that target in a
subprocess.
"""

import os

import pytest
import torch

from kvbaton.kernels.selection import select_backend
from support.kernels import run_on_gpu

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter's bfloat16 arithmetic is incorrect.
DTYPES_BY_TARGET = (
    {"interpreter": ("float32", "float16")}
    if IS_INTERPRETED
    else {"cpu": ("float32", "bfloat16"), "cuda": ("float32", "float16", "bfloat16")}
)


def pytest_generate_tests(metafunc):
    if "run_kernel" not in metafunc.fixturenames:
        return
    names = ("target", "dtype") if "dtype" in metafunc.fixturenames else ("target",)
    cases = [
        pytest.param(
            *(target, getattr(torch, dtype))[: len(names)],
            id="-".join((target, dtype)[: len(names)]),
            marks=[pytest.mark.gpu] if target == "cuda" else [],
        )
        for target, dtypes in DTYPES_BY_TARGET.items()
        for dtype in dtypes
        if "dtype" in names or dtype == "float32"
    ]
    metafunc.parametrize(names, cases)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def deterministic():
    """A test overrides this by parametrizing it."""
    return False


@pytest.fixture
def backend(target, deterministic):
    device = torch.device("cpu" if target == "cpu" else "cuda")
    return select_backend(device, deterministic=deterministic)


@pytest.fixture
def run_kernel(target):
    """Calls a function on `target`. The test's own arguments and results stay on the CPU."""
    return {"cpu": _run_on_cpu, "interpreter": _run_in_interpreter, "cuda": run_on_gpu}[target]


def _run_on_cpu(function, *arguments):
    return function(*arguments)


def _run_in_interpreter(function, *arguments):
    from support.interpreter import interpret_kernels

    with interpret_kernels():
        return function(*arguments)

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.version import Version


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton exists only on Linux")
def test_kernel_tests_pass_in_the_triton_interpreter():
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("the interpreter of Triton 3.6 needs numpy below 2.4")
    test_directory, selection = str(Path(__file__).parent), "interpreter and not test_interpreter"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", test_directory, "-k", selection, "-q"],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": "-p no:cacheprovider"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout


def test_cpu_backend_never_imports_triton():
    script = """
import sys, torch
import kvbaton.models.loader
from kvbaton.kernels.selection import select_backend
backend, ones = select_backend(torch.device("cpu")), torch.ones(2, 8)
normed = backend.add_rms_norm(None, ones, ones[0], 1)
backend.silu_and_mul(backend.linear(normed, backend.pack_weight(ones)))
sys.exit("triton" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)

"""The environment of all tests and their subprocesses, and the selection of GPU tests."""

import os
import secrets
import signal
from pathlib import Path

import pytest

# Set before any test imports torch or tokenizers. Tests run many processes on few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Tests neither read nor write the user's token, and cannot join a cluster that the user runs.
os.environ["KVBATON_TOKEN"] = secrets.token_urlsafe(16)
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A GPU host may lack the packages that the other directories import.
GPU_TEST_DIRECTORIES = {"cluster", "engine", "kernels", "kvtransfer", "models", "rollouts"}


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-host", action="store_true", help="collect only the directories with GPU tests"
    )


def pytest_ignore_collect(collection_path, config):
    is_test_directory = collection_path.parent == Path(__file__).parent
    if config.getoption("gpu_host") and is_test_directory:
        return collection_path.name not in GPU_TEST_DIRECTORIES
    return None


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") and item.path.parent.name not in GPU_TEST_DIRECTORIES:
        raise pytest.UsageError(
            f"scripts/gpu-check would skip {item.nodeid}; add its directory to GPU_TEST_DIRECTORIES"
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")

"""Finds this machine's NVIDIA GPUs without torch, whose import takes seconds."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

from .errors import LaunchError

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
_DEVICE_DIRECTORY = Path("/dev")
_QUERY_TIMEOUT_S = 60


def list_visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, as entries for CUDA_VISIBLE_DEVICES."""
    if not shutil.which("nvidia-smi"):
        return []
    if (selected := _get_selected_gpus()) is not None:
        return selected
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        result = subprocess.run(
            query, capture_output=True, text=True, timeout=_QUERY_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        raise LaunchError(
            f"nvidia-smi timed out after {_QUERY_TIMEOUT_S} s; check the GPU driver"
        ) from None
    return result.stdout.split() if result.returncode == 0 else []


def has_visible_gpu() -> bool:
    """Return whether a GPU is present, even if a driver fault makes nvidia-smi fail."""
    if _get_selected_gpus() == []:
        return False
    return any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")) or bool(list_visible_gpus())


def _get_selected_gpus() -> list[str] | None:
    if (value := os.environ.get(VISIBLE_GPUS_VARIABLE)) is None:
        return None
    names = (name.strip() for name in value.split(","))
    # CUDA ignores everything from the first entry that is invalid, such as -1.
    return list(itertools.takewhile(lambda n: n.isdigit() or n[:4] in ("GPU-", "MIG-"), names))

"""Selects the kernel backend for a device."""

import torch

from .backend import KernelBackend
from .torch_backend.backend import TorchBackend


def select_backend(device: torch.device, *, deterministic: bool = False) -> KernelBackend:
    if device.type != "cuda":
        return TorchBackend(deterministic)
    # Triton is slow to import, and is installed only on Linux.
    from .triton_backend.backend import TritonBackend

    return TritonBackend(deterministic)

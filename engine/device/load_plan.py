"""Validates a checkpoint and resolves the settings, before any device memory is allocated."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...core.settings.device import DeviceSettings
from ...kernels.dtypes import DTYPES, get_dtype_name
from ...models.checkpoint import open_checkpoint
from ...models.config import ModelConfig
from ...models.config_loader import load_config
from ...models.loader import build_meta_store
from ...models.parallel import ParallelContext
from .selection import check_compute_capability, select_device, select_dtype


@dataclass(frozen=True)
class LoadPlan:
    """`tensors` are the checkpoint's, memory-mapped. `weight_bytes` counts this rank's shards."""

    settings: DeviceSettings
    config: ModelConfig
    parallel: ParallelContext
    device: torch.device
    dtype_name: str
    tensors: Mapping[str, Tensor]
    weight_bytes: int


def build_load_plan(
    settings: DeviceSettings, model_directory: Path, parallel: ParallelContext
) -> LoadPlan:
    """Also makes the selected GPU this thread's current device."""
    config = load_config(model_directory)
    parallel.validate_model_config(config)
    device = select_device(settings.device, parallel.rank)
    if device.type == "cuda":
        check_compute_capability(settings, device)
        torch.cuda.set_device(device)
    tensors = open_checkpoint(model_directory)
    dtype_name = select_dtype(settings.dtype, config.dtype or _infer_dtype(tensors), device)
    meta_store = build_meta_store(config, DTYPES[dtype_name], parallel)
    meta_store.validate_tensors(tensors, complete=True)
    return LoadPlan(settings, config, parallel, device, dtype_name, tensors, meta_store.used_bytes)


def _infer_dtype(tensors: Mapping[str, Tensor]) -> str:
    dtypes = (tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
    return get_dtype_name(next(dtypes, torch.float32))

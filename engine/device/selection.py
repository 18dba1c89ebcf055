"""Selects the device and the weights' dtype from the settings and the hardware."""

from typing import NoReturn

import torch

from ...core.errors import SettingsError
from ...core.gpus import has_visible_gpu
from ...core.settings.device import DeviceSettings


def select_device(name: str, rank: int = 0) -> torch.device:
    """Resolve the `device` setting. Ranks use consecutive GPUs, starting at the named one."""
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if has_visible_gpu():
            _raise_cuda_error()
        if name == "auto":
            return torch.device("cpu")
    index, num_gpus = int(name.partition(":")[2] or 0) + rank, torch.cuda.device_count()
    if index >= num_gpus:
        raise SettingsError(
            f"cuda:{index} is needed, but this process sees {num_gpus} GPUs; "
            "check device, tensor_parallel_size and CUDA_VISIBLE_DEVICES"
        )
    return torch.device("cuda", index)


def _raise_cuda_error() -> NoReturn:
    reason = "it finds no device"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # A CPU-only build raises AssertionError.
        reason = str(error)
    raise SettingsError(
        f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it; install a "
        f"driver and a torch build that match, or pass --device cpu. Reason: {reason}"
    )


def check_compute_capability(settings: DeviceSettings, device: torch.device) -> None:
    """Reject a GPU that lacks instructions which the kernels need with `settings`."""
    capability, name = torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)
    actual = f"{device} ({name}) has compute capability {capability[0]}.{capability[1]}"
    if capability < (8, 0):
        raise SettingsError(f"{actual}, but 8.0 (Ampere) or later is needed; pass --device cpu")
    if settings.kv_cache_dtype == "float8" and capability < (8, 9):
        raise SettingsError(f"{actual}, but kv_cache_dtype float8 needs 8.9 (Ada) or later")


def select_dtype(requested_dtype: str, checkpoint_dtype: str, device: torch.device) -> str:
    """Resolve "auto" to `checkpoint_dtype` if `device` supports it natively, else to float32."""
    if requested_dtype != "auto":
        return requested_dtype
    if device.type == "cuda":
        is_native = checkpoint_dtype in ("bfloat16", "float16")
    else:
        is_native = checkpoint_dtype == "bfloat16" and torch.cpu._is_avx512_bf16_supported()
    return checkpoint_dtype if is_native else "float32"

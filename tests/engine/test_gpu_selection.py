"""An unusable GPU raises an error that names the cause; it never falls back to the CPU."""

import os
from unittest import mock

import pytest
import torch

from kvbaton.core.errors import SettingsError
from kvbaton.core.settings.device import DeviceSettings
from kvbaton.engine.device.selection import check_compute_capability, select_device

NVIDIA_SMI_SCRIPTS = {"listed": "echo GPU-0", "driver mismatch": "exit 18"}


@pytest.fixture(params=NVIDIA_SMI_SCRIPTS)
def unusable_gpu(request, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{NVIDIA_SMI_SCRIPTS[request.param]}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    if request.param == "driver mismatch":
        (tmp_path / "nvidia0").touch()
    monkeypatch.setattr("kvbaton.core.gpus._DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("driver too old")))


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:0"])
def test_unusable_gpu_raises_with_the_cuda_error(unusable_gpu, name):
    with pytest.raises(SettingsError, match=r"NVIDIA GPU.*--device cpu.*driver too old"):
        select_device(name)


@pytest.mark.parametrize(("name", "visible_gpus"), [("cpu", "0"), ("auto", ""), ("auto", "-1")])
def test_cpu_can_be_selected_on_a_gpu_machine(unusable_gpu, monkeypatch, name, visible_gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus)
    assert select_device(name) == torch.device("cpu")


@pytest.mark.parametrize(
    ("kv_cache_dtype", "unsupported", "minimum", "message"),
    [("auto", (7, 5), (8, 0), r"7\.5, but 8\.0"), ("float8", (8, 6), (8, 9), r"float8 needs 8\.9")],
)
def test_gpu_below_the_minimum_compute_capability_is_rejected(
    monkeypatch, kv_cache_dtype, unsupported, minimum, message
):
    settings, device = DeviceSettings(kv_cache_dtype=kv_cache_dtype), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some card")
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", mock.Mock(side_effect=[minimum, unsupported])
    )
    check_compute_capability(settings, device)
    with pytest.raises(SettingsError, match=f"Some card.*{message}"):
        check_compute_capability(settings, device)

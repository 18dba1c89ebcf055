"""The NCCL process group, whose constructor differs between torch 2.11 and 2.16."""

from unittest import mock

import pytest
import torch

from kvbaton.core.settings.device import DeviceSettings
from kvbaton.engine.distributed import tensor_parallel_group
from kvbaton.engine.distributed.tensor_parallel_group import TensorParallelGroup


@pytest.mark.parametrize("is_nccl2", [False, True])
def test_only_nccl2_is_given_a_device_id(is_nccl2, monkeypatch, tmp_path):
    device, process_group = torch.device("cuda", 3), mock.Mock()
    nccl2 = process_group if is_nccl2 else None
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", process_group, raising=False)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL2", nccl2, raising=False)
    monkeypatch.setattr(tensor_parallel_group, "select_device", lambda *_: device)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(torch, "zeros", mock.Mock(return_value=mock.Mock(is_cpu=False)))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    TensorParallelGroup(DeviceSettings(), 0, tmp_path / "rendezvous")
    assert process_group.call_args.kwargs == ({"device_id": device} if is_nccl2 else {})


@pytest.mark.gpu
def test_single_rank_runs_nccl_collectives(tmp_path):
    group = TensorParallelGroup(
        DeviceSettings(device="cuda"), 0, tmp_path / "rendezvous", timeout_s=60
    )
    values = torch.arange(4.0, device="cuda")
    assert group.all_reduce(values.clone()).equal(values)
    assert group.all_gather(values)[0].equal(values)

"""Collectives between the ranks of one worker: Gloo for host tensors, NCCL for GPU tensors."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...core.settings.device import DeviceSettings
from ...models.parallel import ParallelContext
from ..device.selection import select_device
from .commands import DEVICE_COMMAND_CODEC, DeviceCommand

# torch neither annotates nor exports its process group classes.
_dist: Any = torch.distributed

DRIVER_RANK = 0
# An idle rank waits for as long as the driver lives; the driver's exit breaks the connection.
_IDLE_TIMEOUT = timedelta(days=3650)


class TensorParallelGroup(ParallelContext):
    """Connects `tensor_parallel_size` processes on one machine, and blocks until all have joined.

    `rendezvous_path` is an empty private file. `timeout_s` bounds each wait for another rank.
    """

    def __init__(
        self, settings: DeviceSettings, rank: int, rendezvous_path: Path, timeout_s: float = 600.0
    ) -> None:
        self.rank, self.size = rank, settings.tensor_parallel_size
        self.is_driver = rank == DRIVER_RANK
        self._deterministic = settings.deterministic
        device = select_device(settings.device, rank)
        store = _dist.FileStore(str(rendezvous_path), self.size)
        timeout = timedelta(seconds=timeout_s)
        store.set_timeout(timeout)
        self._cpu_group = self._device_group = self._create_gloo_group(store, timeout)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            self._device_group = self._create_nccl_group(store, timeout, device)
            # NCCL allocates its buffers on first use, which must precede sizing the KV cache.
            self.all_reduce(torch.zeros(1, device=device)).item()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self._deterministic:  # A ring's reduction order depends on the tensor's size.
            first, *others = self.all_gather(tensor)
            return sum(others, first)
        self._get_process_group(tensor).allreduce([tensor]).wait()
        return tensor

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        outputs = [torch.empty_like(tensor) for _ in range(self.size)]
        self._get_process_group(tensor).allgather([outputs], [tensor]).wait()
        return outputs

    def broadcast(self, tensor: Tensor, timeout: timedelta | None = None) -> Tensor:
        """Overwrite the contiguous `tensor` with the driver's."""
        options = _dist.BroadcastOptions()
        options.rootRank = DRIVER_RANK
        if timeout:
            options.timeout = timeout
        self._get_process_group(tensor).broadcast([tensor.view(torch.uint8)], options).wait()
        return tensor

    def broadcast_command(self, command: DeviceCommand) -> None:
        """The driver calls this while the other ranks call `receive_command`."""
        data = bytearray(DEVICE_COMMAND_CODEC.encode(command))
        self.broadcast(torch.tensor([len(data)]))
        self.broadcast(torch.frombuffer(data, dtype=torch.uint8))

    def receive_command(self) -> DeviceCommand:
        length = self.broadcast(torch.tensor([0]), _IDLE_TIMEOUT)
        data = self.broadcast(torch.empty(int(length), dtype=torch.uint8))
        return DEVICE_COMMAND_CODEC.decode(data.numpy().data)

    def _get_process_group(self, tensor: Tensor) -> Any:
        return self._cpu_group if tensor.is_cpu else self._device_group

    def _create_gloo_group(self, store: Any, timeout: timedelta) -> Any:
        gloo = _dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        return gloo(_dist.PrefixStore("host", store), self.rank, self.size, options)

    def _create_nccl_group(self, store: Any, timeout: timedelta, device: torch.device) -> Any:
        # This variable is the only way to bind NCCL to loopback.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        nccl = _dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timeout
        # In torch 2.16 this class is ProcessGroupNCCL2, which connects in its constructor and
        # defaults to cuda:<rank>. The older class has no device_id, and uses the first tensor's.
        is_nccl2 = nccl is getattr(_dist, "ProcessGroupNCCL2", None)
        binding = {"device_id": device} if is_nccl2 else {}
        return nccl(_dist.PrefixStore("device", store), self.rank, self.size, options, **binding)

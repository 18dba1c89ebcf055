"""Owns a rank's weights and KV cache, and replicates operations on them to the other ranks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..core.errors import SettingsError
from ..core.settings.device import DeviceSettings
from ..kernels.dtypes import get_dtype_name
from ..models.checkpoint import open_checkpoint
from ..models.parallel import ParallelContext
from .device.device_stream import SmPartition
from .device.kv_cache_storage import KVCacheStorage
from .device.load_plan import build_load_plan
from .device.loaded_model import LoadedModel
from .device.memory_planning import compute_batch_limits
from .distributed.broadcasting_runner import BroadcastingRunner
from .distributed.commands import (
    DeviceCommand,
    FinishUpdateCommand,
    GatherWeightCommand,
    LoadCheckpointCommand,
    ReceiveWeightCommand,
    RestoreWeightsCommand,
    SleepCommand,
    WakeUpCommand,
)
from .distributed.tensor_parallel_group import TensorParallelGroup
from .model_runner.factory import RunnerFactory
from .model_runner.model_runner import ModelRunner
from .runner_protocol import StepRunner


class Executor:
    """The constructor loads the checkpoint in `model_directory`, and blocks.

    With tensor parallelism, every rank builds an executor with its `group`. Call the methods on the
    driver rank: each broadcasts a command, and `run_rank_loop` makes the same call on the others.

    Methods may be called from any thread, one at a time, while no step or KV transfer is in flight.
    """

    def __init__(
        self,
        settings: DeviceSettings,
        model_directory: Path,
        group: TensorParallelGroup | None = None,
    ) -> None:
        parallel = group or ParallelContext()
        if parallel.size != settings.tensor_parallel_size:
            raise SettingsError(
                f"tensor_parallel_size is {settings.tensor_parallel_size}, "
                f"but {parallel.size} ranks were started"
            )
        self.group = group
        plan = build_load_plan(settings, model_directory, parallel)
        limits = compute_batch_limits(settings, plan.config, plan.device)
        # The KV cache comes first, because its size bounds the length of the model's cos/sin cache.
        self.kv_cache = KVCacheStorage(plan, limits)
        self.limits = self.kv_cache.clamp_limits(limits)
        self.model = LoadedModel(plan, self.limits.max_model_len, self.kv_cache.paged_cache)

    def create_runner(
        self,
        factory: RunnerFactory = ModelRunner,
        partitions: Sequence[SmPartition] = (),
        *,
        prefill_only: bool = False,
    ) -> StepRunner:
        """Return a runner whose steps execute on all ranks. See `ModelRunner` for the arguments."""
        runner = factory(
            self.model, self.kv_cache, self.limits, partitions, prefill_only=prefill_only
        )
        if self.group and self.group.is_driver:
            return BroadcastingRunner(runner, self.group)
        return runner

    def update_weights(self, source: Mapping[str, Tensor] | Path, version: int) -> None:
        """Load a checkpoint directory, or a subset of tensors by name, as `version`.

        If `source` does not match the model, raise CheckpointError and change nothing.
        """
        self.model.validate_update(source, complete=False)
        self.restore_weights()
        if isinstance(source, Path):
            self.load_checkpoint(source)
        elif self.group is None:
            self.model.weight_store.load_tensors(source)
        else:
            for name, tensor in source.items():
                dtype_name = get_dtype_name(tensor.dtype)
                self._broadcast_command(ReceiveWeightCommand(name, [*tensor.shape], dtype_name))
                self.broadcast_weight(name, tensor.detach().to(self.model.device).contiguous())
        self.finish_update(version)

    def load_checkpoint(self, checkpoint_directory: Path) -> None:
        """Each rank reads its own shards from `checkpoint_directory`."""
        tensors = open_checkpoint(checkpoint_directory)
        self._broadcast_command(LoadCheckpointCommand(str(checkpoint_directory.resolve())))
        self.model.weight_store.load_tensors(tensors)

    def broadcast_weight(self, name: str, tensor: Tensor) -> None:
        """Load this rank's shard of the driver's `tensor`. Other ranks pass a receive buffer."""
        assert self.group is not None
        self.model.weight_store.load_tensors({name: self.group.broadcast(tensor)})

    def finish_update(self, version: int) -> None:
        self._broadcast_command(FinishUpdateCommand(version))
        self.model.finish_update(version)

    def export_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield unsharded tensors in host memory, in the form that `update_weights` accepts."""
        return ((name, self.gather_weight(name).cpu()) for name in self.model.weight_store.shards)

    def gather_weight(self, name: str) -> Tensor:
        self.restore_weights()
        self._broadcast_command(GatherWeightCommand(name))
        return self.model.weight_store.gather_tensor(name)

    def sleep(self, *, offload_weights: bool) -> None:
        """Free the KV cache's memory, discarding all KV; optionally move weights to the host."""
        self._broadcast_command(SleepCommand(offload_weights))
        self.kv_cache.buffer.release()
        if offload_weights:
            self.model.offload_weights()
        torch.cuda.empty_cache()
        self.model.synchronize_ranks()

    def wake_up(self) -> None:
        """Undo `sleep`. It can be retried if the driver rank is out of memory."""
        self.restore_weights()
        # Allocate before broadcasting, so that a failure leaves the other ranks unchanged.
        self.kv_cache.buffer.restore()
        self._broadcast_command(WakeUpCommand())
        self.model.synchronize_ranks()

    def restore_weights(self) -> None:
        """Move offloaded weights back to the device. The KV cache is not affected."""
        if self.model.is_offloaded:
            self.model.buffer.restore()
            self._broadcast_command(RestoreWeightsCommand())
            self.model.reload_offloaded_weights()

    def _broadcast_command(self, command: DeviceCommand) -> None:
        if self.group and self.group.is_driver:
            self.group.broadcast_command(command)

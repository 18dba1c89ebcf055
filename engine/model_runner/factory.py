"""The type of the factory through which a worker builds its model runners."""

from collections.abc import Sequence
from typing import Protocol

from ..device.device_stream import SmPartition
from ..device.kv_cache_storage import KVCacheStorage
from ..device.loaded_model import LoadedModel
from ..device.memory_planning import BatchLimits
from ..runner_protocol import StepRunner


class RunnerFactory(Protocol):
    """`ModelRunner`, or a substitute such as a benchmark's subclass. It runs on the driver rank."""

    def __call__(
        self,
        model: LoadedModel,
        kv_cache: KVCacheStorage,
        limits: BatchLimits,
        partitions: Sequence[SmPartition],
        /,
        *,
        prefill_only: bool,
    ) -> StepRunner: ...

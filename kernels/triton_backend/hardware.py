"""The limits of a GPU that tile sizes depend on."""

from functools import cache
from typing import NamedTuple

import torch


class GpuLimits(NamedTuple):
    shared_memory_bytes: int  # The maximum for one program.
    multiprocessor_count: int
    # Whether MMA instructions read their operands from shared memory asynchronously.
    has_async_mma: bool

    def fit_stages(self, max_stages: int, stage_bytes: int, fixed_bytes: int = 0) -> int:
        """Return the number of pipeline stages, up to `max_stages`, that fit in shared memory."""
        buffer_count = (self.shared_memory_bytes - fixed_bytes) // stage_bytes
        # With synchronous MMA, one stage is held in registers.
        return max(1, min(max_stages, buffer_count + (not self.has_async_mma)))


@cache
def get_gpu_limits(device: torch.device) -> GpuLimits:
    properties = torch.cuda.get_device_properties(device)
    return GpuLimits(
        properties.shared_memory_per_block_optin,
        properties.multi_processor_count,
        has_async_mma=properties.major in (9, 10, 11),
    )

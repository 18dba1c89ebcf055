"""Pairs of streams that run on disjoint SMs of one GPU, built on CUDA green contexts."""

import logging
import os
from typing import Any, NamedTuple

import torch

from ...core.cuda_errors import check_cuda_result
from ...core.errors import SettingsError
from ...core.settings.roles import WorkerSettings
from ..device.device_stream import SmPartition

logger = logging.getLogger(__name__)

# 24, 32 and 48 of an H100's 132 SMs. Decode gains almost nothing from more.
_DECODE_SM_FRACTIONS = (0.18, 0.25, 0.36)
_SM_ALIGNMENT = 8


class SmPartitionPair(NamedTuple):
    decode: SmPartition
    prefill: SmPartition


def configure_sm_partitions(settings: WorkerSettings, *, both_roles: bool) -> bool:
    """Validate `settings` and return whether to use SM partitions. Call before CUDA starts."""
    if not both_roles or not settings.enable_sm_partitions:
        return False
    # Each of these needs a single scheduler that sees, or orders, all the work.
    conflicts = {
        "tensor_parallel_size above 1": settings.tensor_parallel_size > 1,
        "unified_memory_level 1": settings.unified_memory_level > 0,
        "buffer_guaranteed_fraction": settings.buffer_guaranteed_fraction is not None,
        "enable_chunked_prefill off": not settings.enable_chunked_prefill,
    }
    for name, is_set in conflicts.items():
        if is_set:
            raise SettingsError(f"enable_sm_partitions does not work with {name}; leave it unset")
    # Streams that share a hardware queue are serialized, and the default is 8 queues.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    return True


def create_partition_pairs(device: torch.device) -> list[SmPartitionPair]:
    """Return pairs in ascending order of decode SMs, or none if the GPU cannot be partitioned.

    They are never destroyed. On a CPU they isolate nothing, and only let two engines run at once.
    """
    if device.type == "cpu":
        return [
            SmPartitionPair(SmPartition(None, fraction), SmPartition(None, 1 - fraction))
            for fraction in _DECODE_SM_FRACTIONS
        ]
    total_sms = torch.cuda.get_device_properties(device).multi_processor_count
    decode_sm_counts = {
        max(1, round(fraction * total_sms / _SM_ALIGNMENT)) * _SM_ALIGNMENT
        for fraction in _DECODE_SM_FRACTIONS
    }
    try:
        return [_partition_gpu(device, count, total_sms) for count in sorted(decode_sm_counts)]
    except (RuntimeError, AttributeError) as error:  # Bindings before 12.5 lack the functions.
        logger.warning("cannot partition %s (%s); using mixed batches instead", device, error)
        return []


def _partition_gpu(device: torch.device, decode_sms: int, total_sms: int) -> SmPartitionPair:
    from cuda.bindings import driver  # Installed on Linux only.

    gpu = check_cuda_result(driver.cuDeviceGet(device.index))

    def create_partition(resource: Any) -> SmPartition:
        descriptor = check_cuda_result(driver.cuDevResourceGenerateDesc([resource], 1))
        context_flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM.value
        context = check_cuda_result(driver.cuGreenCtxCreate(descriptor, gpu, context_flags))
        stream_flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        handle = check_cuda_result(driver.cuGreenCtxStreamCreate(context, stream_flags, 0))
        stream = torch.cuda.ExternalStream(int(handle), device)
        return SmPartition(stream, resource.sm.smCount / total_sms)

    resource_type = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    all_sms = check_cuda_result(driver.cuDeviceGetDevResource(gpu, resource_type))
    # Both partitions must come from one call; the groups of two calls would overlap.
    groups, num_groups, remainder = check_cuda_result(
        driver.cuDevSmResourceSplitByCount(1, all_sms, 0, decode_sms)
    )
    if not (num_groups and remainder.sm.smCount):
        raise RuntimeError(f"{total_sms} SMs are too few to reserve {decode_sms} for decode")
    return SmPartitionPair(create_partition(groups[0]), create_partition(remainder))

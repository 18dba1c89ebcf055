"""The batch sizes for which a model runner captures CUDA graphs.

The `plan_*` functions return one ascending list for each SM partition, starting with the whole GPU.
"""

from ...core.settings.device import DeviceSettings
from ..device.loaded_model import LoadedModel
from ..prefill_budget import MAX_PARTITIONED_PREFILL_TOKENS

# Above this value of tokens * hidden_size**2, the GPU is slower than the kernel launches, and
# padding costs more than a graph saves.
_MAX_LAUNCH_BOUND_WORK = 1 << 34
_MAX_CPU_PADDED_TOKENS = 32
# Larger decode steps are compute-bound, and gain nothing from an SM partition.
_MAX_PARTITIONED_DECODE_TOKENS = 256


def plan_decode_captures(
    settings: DeviceSettings, max_decode_tokens: int, num_partitions: int
) -> list[list[int]]:
    max_size = min(max_decode_tokens, settings.max_cudagraph_capture_size)
    partitioned = build_geometric_sizes(min(max_size, _MAX_PARTITIONED_DECODE_TOKENS), min_step=8)
    return [build_decode_sizes(max_size, settings.num_cuda_graphs), *[partitioned] * num_partitions]


def plan_mixed_captures(
    model: LoadedModel, max_step_tokens: int, num_partitions: int, *, prefill_only: bool
) -> list[list[int]]:
    settings, max_size = model.settings, max_step_tokens
    if not (settings.use_cuda_graphs_for_non_decode_steps and settings.max_cudagraph_capture_size):
        max_size = 0
    if not model.is_gpu:
        max_size = min(max_size, _MAX_CPU_PADDED_TOKENS)
    if prefill_only:
        # On a partition, eager launches would also delay the decode engine's threads.
        max_size = min(max_size, MAX_PARTITIONED_PREFILL_TOKENS)
        return [[], *[build_geometric_sizes(max_size, min_step=128)] * num_partitions]
    launch_bound = _MAX_LAUNCH_BOUND_WORK * model.parallel.size // model.config.hidden_size**2
    unpartitioned = build_mixed_sizes(min(max_size, max(512, min(8192, launch_bound // 128 * 128))))
    partitioned = build_geometric_sizes(min(max_size, _MAX_PARTITIONED_DECODE_TOKENS), min_step=32)
    return [unpartitioned, *[partitioned] * num_partitions]


def build_decode_sizes(max_size: int, num_graphs: int | None = None) -> list[int]:
    """Return the default sizes, or `num_graphs` evenly spaced ones."""
    if num_graphs is None:
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, max_size, 16)]
    else:
        sizes = [-(-max_size * index // (8 * num_graphs)) * 8 for index in range(1, num_graphs)]
    return _clamp_sizes(sizes, max_size)


def build_mixed_sizes(max_size: int) -> list[int]:
    """Return sizes that pad a large step by at most one eighth."""
    sizes = build_geometric_sizes(max_size, min_step=16, sizes_per_doubling=8)
    return _clamp_sizes([8, *sizes], max_size)


def build_geometric_sizes(max_size: int, min_step: int, sizes_per_doubling: int = 2) -> list[int]:
    """Return `sizes_per_doubling` sizes for each power of two, at least `min_step` apart."""
    sizes = [min_step]
    while sizes[-1] < max_size:
        power_of_two = 2 ** (sizes[-1].bit_length() - 1)
        sizes.append(sizes[-1] + max(min_step, power_of_two // sizes_per_doubling))
    return _clamp_sizes(sizes, max_size)


def _clamp_sizes(sizes: list[int], max_size: int) -> list[int]:
    """Sort, deduplicate and clamp `sizes`. The result ends with `max_size`, unless that is 0."""
    return sorted({min(size, max_size) for size in (*sizes, max_size)} - {0})

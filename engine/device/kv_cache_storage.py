"""One rank's KV cache memory, on the device and in the host offload tier."""

import logging

import psutil
import torch

from ...core.layout import KVLayout
from ...kernels.kv_cache import PagedKVCache, build_kv_cache_specs
from .allocator import allocate_buffer
from .load_plan import LoadPlan
from .memory_planning import BatchLimits, compute_num_blocks

logger = logging.getLogger(__name__)


class KVCacheStorage:
    """Sizes and allocates the KV cache. Build it before the weights of `plan` are allocated.

    `num_blocks` includes the null block, and is the same on all ranks. `host_blocks` is empty
    unless `unified_memory_level` is 1.
    """

    def __init__(self, plan: LoadPlan, limits: BatchLimits) -> None:
        settings, config, parallel = plan.settings, plan.config, plan.parallel
        self.layout = KVLayout(
            config.layer_groups,
            config.num_key_value_heads,
            config.head_dim,
            plan.dtype_name if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
            settings.block_size_tokens,
        )
        specs = build_kv_cache_specs(self.layout, parallel.rank, parallel.size)
        spec = specs[0]  # All layer groups share one pool, and so one block shape.
        self.block_bytes = spec.block_bytes
        local_blocks = compute_num_blocks(plan, limits, self.block_bytes)
        self.num_blocks = min(map(int, parallel.all_gather(torch.tensor([local_blocks]))))
        cache_bytes = self.num_blocks * self.block_bytes
        self.buffer = allocate_buffer(cache_bytes, plan.device, use_huge_pages=False)
        self.paged_cache = PagedKVCache.from_buffer(specs, self.buffer.data)

        max_host_bytes = psutil.virtual_memory().total // 2 // parallel.size
        # torch rounds a pinned allocation up to a power of two.
        host_bytes = min(2 * cache_bytes, 1 << max_host_bytes.bit_length() - 1)
        num_host_blocks = settings.unified_memory_level * host_bytes // self.block_bytes
        self.host_blocks = torch.empty(
            (num_host_blocks, *spec.block_shape),
            dtype=spec.dtype,
            pin_memory=plan.device.type == "cuda",
        )

    def clamp_limits(self, limits: BatchLimits) -> BatchLimits:
        """Lower `max_model_len` to the longest sequence that fits in the KV cache."""
        blocks_per_group = (self.num_blocks - 1) // len(self.layout.groups)
        capacity_tokens = blocks_per_group * self.layout.block_size_tokens
        if capacity_tokens >= limits.max_model_len:
            return limits
        logger.warning(
            "max_model_len is %d, the capacity of the KV cache; for %d, raise buffer_size_gb",
            capacity_tokens,
            limits.max_model_len,
        )
        return limits._replace(max_model_len=capacity_tokens)

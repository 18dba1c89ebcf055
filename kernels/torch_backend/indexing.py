"""Index computations for reading and writing the paged KV cache."""

import torch
from torch import Tensor

from ..kv_cache import PagedKVCache


def compute_cache_indices(
    kv_cache: PagedKVCache,
    group: int,
    block_tables: Tensor,
    sequence_slots: Tensor,
    positions: Tensor,
) -> Tensor:
    """Return the tokens' rows in `kv_cache.flat_pages`, as int64 [2 (K, V), KV heads, tokens]."""
    spec = kv_cache.specs[group]
    num_heads, block_size = spec.num_kv_heads, spec.block_size_tokens
    blocks = block_tables[group][sequence_slots, positions // block_size].long()
    heads = torch.arange(2)[:, None] * kv_cache.num_blocks * num_heads + torch.arange(num_heads)
    return (heads[:, :, None] + blocks * num_heads) * block_size + positions % block_size


def convert_to_slice(indices: Tensor) -> Tensor | slice:
    """Return ascending `indices` as a slice, which indexes without a copy, unless it has gaps."""
    has_gaps = not len(indices) or indices[-1] - indices[0] >= len(indices)
    return indices if has_gaps else slice(int(indices[0]), int(indices[-1]) + 1)

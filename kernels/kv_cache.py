"""The paged KV cache, and the specs that define its shape."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..core.layout import KVLayout, get_rank_kv_heads
from .dtypes import DTYPES, FLOAT8


@dataclass(frozen=True)
class KVCacheSpec:
    """The KV that one rank stores for one layer group.

    `kv_heads` indexes the whole model's KV heads. A query attends to the last `window_tokens` keys,
    its own included, or to all previous keys if `window_tokens` is None.
    """

    num_layers: int
    kv_heads: range
    head_dim: int
    block_size_tokens: int
    dtype: torch.dtype
    window_tokens: int | None = None

    @cached_property
    def num_kv_heads(self) -> int:
        return len(self.kv_heads)

    @cached_property
    def is_quantized(self) -> bool:
        return self.dtype == FLOAT8

    @property
    def head_bytes(self) -> int:
        """The size of one head's key, or value, for one token."""
        return self.head_dim * self.dtype.itemsize

    @property
    def block_shape(self) -> tuple[int, ...]:
        """[layers, 2 (K, V), KV heads, block size, head dim]."""
        return self.get_contiguous_shape(self.num_layers, self.num_kv_heads, self.block_size_tokens)

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    def get_pages_shape(self, num_blocks: int) -> tuple[int, ...]:
        """Return the shape of `PagedKVCache.pages` for a cache of `num_blocks` blocks."""
        return *self.block_shape[:2], num_blocks, *self.block_shape[2:]

    def get_contiguous_shape(
        self, num_layers: int, num_heads: int, num_tokens: int
    ) -> tuple[int, ...]:
        """Return the shape of unpaged KV, which is the layout of a KV transfer's payload."""
        return num_layers, 2, num_heads, num_tokens, self.head_dim


def build_kv_cache_specs(
    layout: KVLayout, rank: int = 0, num_ranks: int = 1
) -> tuple[KVCacheSpec, ...]:
    """Return the spec of each layer group of `layout` on `rank`.

    All groups allocate from one block pool, so the specs differ only in `window_tokens`.
    """
    return tuple(
        KVCacheSpec(
            num_layers=len(group.layers),
            kv_heads=get_rank_kv_heads(layout.num_kv_heads, rank, num_ranks),
            head_dim=layout.head_dim,
            block_size_tokens=layout.block_size_tokens,
            dtype=DTYPES[layout.dtype],
            window_tokens=group.window_tokens,
        )
        for group in layout.groups
    )


class CacheLayer(NamedTuple):
    """Identifies an attention layer in the KV cache."""

    group: int
    index_in_group: int


class KVLocation(NamedTuple):
    """Maps a contiguous KV buffer to the paged cache.

    `layer` (within `group`) and `head` (within this rank) are those of the buffer's first element.
    The buffer's first token is at offset `token_in_block` of `blocks[0]`.
    """

    group: int
    layer: int
    head: int
    token_in_block: int
    blocks: list[int]


@dataclass(frozen=True)
class PagedKVCache:
    """One rank's KV cache. All layer groups share its blocks, and block 0 is the null block.

    The i-th layer of any group is stored in `pages[i]`, in the blocks of that group's block table.
    Unwritten entries may hold any value, NaN included. A float8 cache stores values divided by
    `scales`; for other dtypes `scales` is all ones and is not read.
    """

    specs: tuple[KVCacheSpec, ...]  # One for each layer group.
    pages: Tensor  # [layers in a group, 2 (K, V), blocks, KV heads, block size, head dim]
    scales: Tensor  # float32 [groups, layers in a group, 2 (K, V)]

    @classmethod
    def from_buffer(cls, specs: tuple[KVCacheSpec, ...], buffer: Tensor) -> Self:
        """Create a cache that views `buffer`, a flat uint8 tensor of a whole number of blocks."""
        spec = specs[0]
        pages = buffer.view(spec.dtype).view(spec.get_pages_shape(len(buffer) // spec.block_bytes))
        return cls(specs, pages, torch.ones(len(specs), spec.num_layers, 2, device=buffer.device))

    @cached_property
    def num_blocks(self) -> int:
        return self.pages.shape[2]

    @cached_property
    def flat_pages(self) -> tuple[Tensor, ...]:
        """For each layer in a group, a view of its pages as rows of `head_dim` elements."""
        return self.pages.flatten(1, -2).unbind()

    def get_layer_scales(self, layer: CacheLayer) -> Tensor | None:
        """Return the K and V scales of `layer`, or None if its KV is not quantized."""
        if not self.specs[layer.group].is_quantized:
            return None
        return self.scales[layer.group, layer.index_in_group]

"""The logical layout of a model's KV cache, and token ranges within it."""

from dataclasses import dataclass
from typing import NamedTuple


def count_blocks(num_tokens: int, block_size_tokens: int) -> int:
    return -(-num_tokens // block_size_tokens)


@dataclass(frozen=True)
class LayerGroup:
    """Layers that share one block table. All groups of a model have the same layer count."""

    layers: tuple[int, ...]
    window_tokens: int | None = None

    def get_window_start(self, position: int) -> int:
        """Return the first position that a query at `position` attends to."""
        return 0 if self.window_tokens is None else max(0, position - self.window_tokens + 1)


@dataclass(frozen=True)
class KVLayout:
    """The KV layout of the whole model, before tensor-parallel sharding."""

    groups: tuple[LayerGroup, ...]
    num_kv_heads: int
    head_dim: int
    dtype: str
    block_size_tokens: int


def get_rank_kv_heads(num_kv_heads: int, rank: int, num_ranks: int) -> range:
    """Return the KV heads of `rank`. With fewer heads than ranks, adjacent ranks replicate one."""
    start = rank * num_kv_heads // num_ranks
    return range(start, start + max(1, num_kv_heads // num_ranks))


class TokenRange(NamedTuple):
    """Positions `start` to `end` (exclusive) in one layer group."""

    group: int
    start: int
    end: int


class BlockSpan(NamedTuple):
    """A token range and its local KV cache blocks; `blocks[0]` contains `tokens.start`."""

    tokens: TokenRange
    blocks: list[int]

"""The description of one step's tokens that the attention kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

QUERY_TILE_TOKENS = 128


@dataclass(frozen=True)
class AttentionMetadata:
    """One step's tokens, ordered as decode tokens, prefill chunks, padding.

    All tensors are contiguous int32. A token in sequence slot 0 is padding, at any index: it
    neither writes nor reads KV, and its output is finite. Block table entries outside a query's
    window are never read.

    Kernel launches depend only on the shapes and on `max_decode_tokens`, so one CUDA graph serves
    every batch that fits. A decode-only graph has no query tiles, and its `max_decode_tokens` is
    its number of tokens.
    """

    positions: Tensor  # [tokens]
    sequence_slots: Tensor  # [tokens]
    block_tables: Tensor  # [groups, sequence slots, max blocks]
    num_decode_tokens: Tensor  # [1], at most `max_decode_tokens`
    max_decode_tokens: int
    query_tiles: Tensor  # [tiles, 2], from `build_query_tiles`

    def select_decode_tokens(self) -> Self:
        """Return the metadata of the first `max_decode_tokens` tokens, none of them prefill."""
        return replace(
            self,
            positions=self.positions[: self.max_decode_tokens],
            sequence_slots=self.sequence_slots[: self.max_decode_tokens],
            query_tiles=self.query_tiles[:0],
        )


def count_max_query_tiles(num_tokens: int, max_chunks: int) -> int:
    """Return an upper bound on the tiles of a step with up to `max_chunks` prefill chunks."""
    return min(num_tokens, num_tokens // QUERY_TILE_TOKENS + max_chunks + 1)


def build_query_tiles(
    num_decode_tokens: int, chunk_lengths: Sequence[int], num_tokens: int, num_tiles: int = 0
) -> NDArray[np.int32]:
    """Split the prefill chunks and the trailing padding into (first token, token count) tiles.

    The result is padded to `num_tiles` with empty tiles. Each chunk's tiles are in reverse order:
    its last tiles attend to the most keys, and starting them first shortens the kernel's tail.
    """
    tiles: list[tuple[int, int]] = []
    start = num_decode_tokens
    for length in (*chunk_lengths, num_tokens - num_decode_tokens - sum(chunk_lengths)):
        end = start + length
        tiles += [
            (max(start, stop - QUERY_TILE_TOKENS), min(stop - start, QUERY_TILE_TOKENS))
            for stop in range(end, start, -QUERY_TILE_TOKENS)
        ]
        start = end
    tiles += [(0, 0)] * (num_tiles - len(tiles))
    return np.array(tiles, dtype=np.int32).reshape(-1, 2)

"""Verifies that a transfer delivers every expected KV value exactly once."""

from collections import Counter, defaultdict

from ..core.errors import TransferError
from ..core.layout import BlockSpan, TokenRange, count_blocks
from ..kernels.kv_cache import KVCacheSpec
from .frames import KVRegion, intersect_ranges


class CoverageTracker:
    """Tracks which (layer, head, token) entries of `spans` have been received.

    Sets of token positions are integer bitmasks.
    """

    def __init__(self, spans: list[BlockSpan], spec: KVCacheSpec) -> None:
        self._num_layers = spec.num_layers
        self._block_size = spec.block_size_tokens
        # Both by layer group. A block table maps a logical block index to a block id.
        self._expected_masks: dict[int, int] = defaultdict(int)
        self._block_tables: dict[int, dict[int, int]] = defaultdict(dict)
        for tokens, blocks in spans:
            first_index = tokens.start // self._block_size
            self._expected_masks[tokens.group] |= _make_token_mask(tokens)
            self._block_tables[tokens.group].update(enumerate(blocks, first_index))
        # By (group, layers, heads).
        self._received_masks: dict[tuple[int, range, range], int] = defaultdict(int)
        self._num_entries_by_head: Counter[int] = Counter()

    def record_region(self, region: KVRegion) -> list[int]:
        """Mark `region` as received and return the ids of its destination blocks.

        Raises TransferError if any part of it is unexpected or was received before.
        """
        group, start, end = region.tokens
        expected_mask = self._expected_masks.get(group, 0)
        # The bounds check comes first, because the mask's size grows with the peer's `end`.
        in_bounds = end <= expected_mask.bit_length() and region.layers.stop <= self._num_layers
        if not in_bounds or (mask := _make_token_mask(region.tokens)) & ~expected_mask:
            raise TransferError(f"{region} were not expected")
        for (received_group, layers, heads), received_mask in self._received_masks.items():
            if (
                received_group == group
                and received_mask & mask
                and intersect_ranges(layers, region.layers)
                and intersect_ranges(heads, region.heads)
            ):
                raise TransferError(f"{region} overlap a region that was already received")
        self._received_masks[group, region.layers, region.heads] |= mask
        for head in region.heads:
            self._num_entries_by_head[head] += len(region.layers) * (end - start)
        block_table = self._block_tables[group]
        indices = range(start // self._block_size, count_blocks(end, self._block_size))
        return [block_table[index] for index in indices]

    def is_complete(self, heads: range) -> bool:
        """Whether all layers of all expected tokens have been received for `heads`."""
        num_tokens = sum(mask.bit_count() for mask in self._expected_masks.values())
        num_entries = self._num_layers * num_tokens
        return all(self._num_entries_by_head[head] == num_entries for head in heads)


def _make_token_mask(tokens: TokenRange) -> int:
    return (1 << tokens.end) - (1 << tokens.start)

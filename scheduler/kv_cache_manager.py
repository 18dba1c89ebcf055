"""Builds and maintains sequences' block tables on top of the block pool and its prefix cache."""

from itertools import takewhile

from ..core.layout import BlockSpan, KVLayout, TokenRange, count_blocks
from .block_hash import extend_block_hashes
from .block_pool import BlockPool
from .output import NULL_BLOCK
from .sequence import Sequence

# One block table for each layer group.
BlockTables = list[list[int]]


class KVCacheManager:
    def __init__(self, block_pool: BlockPool, layout: KVLayout, *, enable_caching: bool) -> None:
        self._block_pool = block_pool
        self._groups = layout.groups
        self._group_ids = range(len(layout.groups))
        self._block_size = layout.block_size_tokens
        self._enable_caching = enable_caching
        # Hashes of blocks that a running sequence is about to compute. Another sequence with the
        # same prefix waits for them instead of recomputing them.
        self._pending_blocks: dict[bytes, Sequence] = {}

    def get_computed_blocks(self, sequence: Sequence) -> BlockTables:
        """Return the longest cached prefix from which every layer group can resume prefill."""
        hashes = self._get_reusable_hashes(sequence)
        tables: dict[int, list[int]] = {}
        while len(tables) < len(self._groups):
            group = next(group for group in self._group_ids if group not in tables)
            table = self._find_cache_hits(group, hashes, len(hashes) * self._block_size)
            while len(table) < len(hashes):
                # Shortening the prefix moves every sliding window, so all groups are rechecked.
                hashes = hashes[: len(table)]
                tables.clear()
                table = self._find_cache_hits(group, hashes, len(hashes) * self._block_size)
            tables[group] = table
        return [tables[group] for group in self._group_ids]

    def get_computed_blocks_for_lease(self, sequence: Sequence) -> BlockTables:
        """Return each group's cached part of the KV that the last token attends to.

        The tables may differ in length, because a KV transfer fills each group separately.
        """
        hashes, position = self._get_reusable_hashes(sequence), len(sequence.tokens) - 1
        return [self._find_cache_hits(group, hashes, position) for group in self._group_ids]

    def is_waiting_for_prefix(
        self, sequence: Sequence, computed_blocks: BlockTables | None = None
    ) -> bool:
        """Return whether another sequence is computing the block after `computed_blocks`.

        Without `computed_blocks`, recheck the block of the previous call in constant time.
        """
        if computed_blocks is not None:
            uncached_hashes = self._get_reusable_hashes(sequence)[len(computed_blocks[0]) :]
            sequence.first_uncached_hash = uncached_hashes[0] if uncached_hashes else b""
        return sequence.first_uncached_hash in self._pending_blocks

    def count_required_blocks(self, sequence: Sequence, computed_blocks: BlockTables) -> int:
        """Return how many of the pool's available blocks `allocate_blocks` would consume."""
        table_length = self._get_initial_table_length(sequence)
        num_evictable_hits = sum(
            1
            for table in computed_blocks
            for block in table
            if block != NULL_BLOCK and not self._block_pool.get_ref_count(block)
        )
        return num_evictable_hits + sum(table_length - len(table) for table in computed_blocks)

    def allocate_blocks(self, sequence: Sequence, computed_blocks: BlockTables) -> None:
        """Allocate blocks for all current tokens at once, so that prefill cannot run out."""
        for table in computed_blocks:
            self._block_pool.retain(table)
        table_length = self._get_initial_table_length(sequence)
        sequence.block_tables = [
            table + self._block_pool.allocate(table_length - len(table))
            for table in computed_blocks
        ]
        sequence.num_cached_blocks = min(map(len, computed_blocks))
        for block_hash in self._get_reusable_hashes(sequence)[sequence.num_cached_blocks :]:
            self._pending_blocks.setdefault(block_hash, sequence)

    def record_missing_ranges(self, sequence: Sequence, computed_blocks: BlockTables) -> None:
        """Set the token ranges that a KV transfer must fill.

        A range starts exactly at its sliding window, not at a block boundary: a sender with smaller
        blocks may have freed the earlier tokens.
        """
        end, block_size = len(sequence.tokens) - 1, self._block_size
        starts = [
            max(len(table) * block_size, group.get_window_start(end))
            for group, table in zip(self._groups, computed_blocks, strict=True)
        ]
        sequence.missing_ranges = [
            TokenRange(group, start, end) for group, start in enumerate(starts) if start < end
        ]
        sequence.partial_blocks = frozenset(
            (group, start // block_size) for group, start in enumerate(starts) if start % block_size
        )

    def fork_blocks(self, parent: Sequence, child: Sequence) -> bool:
        """Share the blocks of `parent` with `child`, for all the child's tokens but the last.

        Return False, and change nothing, if the parent has not computed that KV or has freed it.
        """
        num_shared_tokens = len(child.tokens) - 1
        if parent.num_computed_tokens < num_shared_tokens:
            return False
        table_length = count_blocks(num_shared_tokens, self._block_size)
        tables = [table[:table_length] for table in parent.block_tables]
        for group, table in enumerate(tables):
            if NULL_BLOCK in table[self._get_window_start_block(group, num_shared_tokens) :]:
                return False
        child.block_tables, child.partial_blocks = tables, parent.partial_blocks
        child.block_hashes = parent.block_hashes[: num_shared_tokens // self._block_size]
        child.num_cached_blocks = min(parent.num_cached_blocks, len(child.block_hashes))
        child.num_offloaded_blocks = min(parent.num_offloaded_blocks, len(child.block_hashes))
        self._block_pool.retain(child.blocks)
        return True

    def commit_blocks(self, sequence: Sequence) -> None:
        """Cache the newly computed full blocks, and free the blocks outside a sliding window."""
        if self._enable_caching:
            self._cache_full_blocks(sequence)
        for group, table in enumerate(sequence.block_tables):
            # Keep the window of the last computed token too: a fork may still start there.
            index = self._get_window_start_block(group, sequence.num_computed_tokens - 1) - 1
            while index >= 0 and table[index] != NULL_BLOCK:
                self._block_pool.release([table[index]])
                table[index] = NULL_BLOCK
                index -= 1

    def detach_blocks(self, sequence: Sequence) -> list[int]:
        """Clear the block tables and return their blocks, which the caller must release."""
        for block_hash in sequence.block_hashes[sequence.num_cached_blocks :]:
            if self._pending_blocks.get(block_hash) is sequence:
                del self._pending_blocks[block_hash]
        blocks = sequence.blocks
        sequence.block_tables, sequence.partial_blocks = [], frozenset()
        return blocks

    def get_block_span(self, sequence: Sequence, token_range: TokenRange) -> BlockSpan:
        start = token_range.start // self._block_size
        end = count_blocks(token_range.end, self._block_size)
        return BlockSpan(token_range, sequence.block_tables[token_range.group][start:end])

    def _get_initial_table_length(self, sequence: Sequence) -> int:
        # The token at `max_length - 1` is never computed, so it needs no KV.
        return count_blocks(min(len(sequence.tokens), sequence.max_length - 1), self._block_size)

    def _get_window_start_block(self, group: int, position: int) -> int:
        return self._groups[group].get_window_start(position) // self._block_size

    def _get_reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        if not self._enable_caching:
            return []
        # Hash even if nothing is reusable: offloading needs a block's hash in the step that fills
        # it, before a sliding window frees it.
        hashes = sequence.block_hashes
        extend_block_hashes(hashes, sequence.root_hash, sequence.tokens, self._block_size)
        if sequence.num_prompt_logprobs is not None:
            return []
        return hashes[: (len(sequence.tokens) - 1) // self._block_size]

    def _find_cache_hits(self, group: int, hashes: list[bytes], position: int) -> list[int]:
        """Return null blocks up to the window of `position`, then the consecutive cache hits."""
        start = self._get_window_start_block(group, position)
        blocks = (self._block_pool.get_cached_block(group, each) for each in hashes[start:])
        return [NULL_BLOCK] * start + list(takewhile(bool, blocks))

    def _cache_full_blocks(self, sequence: Sequence) -> None:
        hashes = sequence.block_hashes
        extend_block_hashes(hashes, sequence.root_hash, sequence.tokens, self._block_size)
        num_full_blocks = sequence.num_computed_tokens // self._block_size
        for index in range(sequence.num_cached_blocks, num_full_blocks):
            block_hash = hashes[index]
            self._pending_blocks.pop(block_hash, None)
            for group, table in enumerate(sequence.block_tables):
                if (group, index) not in sequence.partial_blocks:
                    self._block_pool.cache_block(group, block_hash, table[index])
        sequence.num_cached_blocks = num_full_blocks

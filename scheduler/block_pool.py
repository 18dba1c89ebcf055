"""Reference-counted KV blocks, with an LRU prefix cache over the unreferenced ones."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from ..core.layout import LayerGroup
from .output import NULL_BLOCK

# Called with a block hash, and True if it was cached or False if it was evicted.
CacheListener = Callable[[bytes, bool], None]


class BlockPool:
    """Every block is referenced, evictable (cached and unreferenced) or free.

    `num_blocks` includes the null block; `capacity` and the other counts do not.
    """

    def __init__(self, num_blocks: int, groups: tuple[LayerGroup, ...]) -> None:
        self.capacity = num_blocks - 1
        self.release_listeners: list[Callable[[], None]] = []
        self.cache_listeners: list[CacheListener] = []
        # Listeners see one layer group: a full-attention group if there is one, because its cached
        # blocks of a sequence always form a prefix.
        self._reported_group = min(
            range(len(groups)), key=lambda group: groups[group].window_tokens or 0
        )
        self._ref_counts = [0] * num_blocks
        # LIFO, so that pages that are already resident are reused first.
        self._free_blocks = list(range(num_blocks - 1, NULL_BLOCK, -1))
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: list[dict[bytes, int]] = [{} for _ in groups]
        self._cache_key_by_block: dict[int, tuple[int, bytes]] = {}

    @property
    def num_available_blocks(self) -> int:
        return len(self._free_blocks) + len(self._evictable_blocks)

    @property
    def num_used_blocks(self) -> int:
        return self.capacity - self.num_available_blocks

    def get_ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def allocate(self, num_blocks: int) -> list[int]:
        """Return blocks with one reference each. Requires `num_blocks <= num_available_blocks`."""
        while len(self._free_blocks) < num_blocks:
            self.evict_blocks([next(iter(self._evictable_blocks))])
        blocks = [self._free_blocks.pop() for _ in range(num_blocks)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        """Increment the reference count of each non-null block."""
        for block in blocks:
            if block != NULL_BLOCK:
                self._evictable_blocks.pop(block, None)
                self._ref_counts[block] += 1

    def release(self, blocks: list[int]) -> None:
        """Decrement the reference count of each non-null block. Pass `blocks` in position order."""
        # In reverse, so that a prefix is evicted from its end and the remainder stays reusable.
        for block in reversed(blocks):
            if block == NULL_BLOCK:
                continue
            assert self._ref_counts[block] > 0, f"block {block} was released twice"
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._cache_key_by_block:
                self._evictable_blocks[block] = None
            else:
                self._free_blocks.append(block)
        for listener in self.release_listeners:
            listener()

    def cache_block(self, group: int, block_hash: bytes, block: int) -> None:
        """Add a full, computed block to the prefix cache, unless it or its hash is cached."""
        cached = self._block_by_hash[group]
        if block == NULL_BLOCK or block_hash in cached or block in self._cache_key_by_block:
            return
        cached[block_hash] = block
        self._cache_key_by_block[block] = (group, block_hash)
        self._notify_cache_listeners(group, block_hash, is_cached=True)

    def get_cached_block(self, group: int, block_hash: bytes) -> int:
        """Return NULL_BLOCK on a cache miss."""
        return self._block_by_hash[group].get(block_hash, NULL_BLOCK)

    def get_cached_block_hashes(self) -> list[bytes]:
        """Return the hashes of the layer group that `cache_listeners` see."""
        return list(self._block_by_hash[self._reported_group])

    def evict_blocks(self, blocks: Iterable[int]) -> None:
        """Remove `blocks` from the prefix cache. Those with references stay allocated."""
        for block in blocks:
            if cache_key := self._cache_key_by_block.pop(block, None):
                group, block_hash = cache_key
                del self._block_by_hash[group][block_hash]
                self._notify_cache_listeners(group, block_hash, is_cached=False)
                if not self._ref_counts[block]:
                    del self._evictable_blocks[block]
                    self._free_blocks.append(block)

    def reset_prefix_cache(self) -> None:
        self.evict_blocks(list(self._cache_key_by_block))

    def check_invariants(self, held_blocks: Iterable[int]) -> None:
        """Check the reference counts against `held_blocks`, which has one entry per reference."""
        expected = Counter(block for block in held_blocks if block != NULL_BLOCK)
        actual = {block: count for block, count in enumerate(self._ref_counts) if count}
        assert actual == expected, f"reference counts are {actual}; expected {dict(expected)}"
        all_blocks = sorted([*actual, *self._free_blocks, *self._evictable_blocks])
        assert all_blocks == list(range(1, self.capacity + 1)), (
            f"{len(actual)} referenced, {len(self._free_blocks)} free and "
            f"{len(self._evictable_blocks)} evictable blocks do not partition the pool's "
            f"{self.capacity} blocks"
        )

    def _notify_cache_listeners(self, group: int, block_hash: bytes, *, is_cached: bool) -> None:
        if group == self._reported_group:
            for listener in self.cache_listeners:
                listener(block_hash, is_cached)

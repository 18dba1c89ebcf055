"""A second tier of the prefix cache, in host memory.

It is write-through: a block is copied to the host in the step that fills it, so eviction from the
device needs no copy.
"""

from collections import OrderedDict
from collections.abc import Iterable

from .output import NULL_BLOCK, SchedulerOutput
from .sequence import Sequence


class HostOffloadCache:
    """Allocates host blocks with LRU eviction, and adds their copies to scheduler outputs."""

    def __init__(self, num_host_blocks: int, block_size_tokens: int) -> None:
        self._block_size = block_size_tokens
        self._free_host_blocks = list(range(num_host_blocks))
        # (group, block hash) -> (host block, number of the step that writes it), in LRU order.
        self._entries: OrderedDict[tuple[int, bytes], tuple[int, int]] = OrderedDict()

    def schedule_saves(self, output: SchedulerOutput, step_number: int, sequence: Sequence) -> None:
        """Add to `output` the saves of the blocks of `sequence` that are full after this step."""
        num_full_blocks = min(
            sequence.num_planned_tokens // self._block_size, len(sequence.block_hashes)
        )
        for index in range(sequence.num_offloaded_blocks, num_full_blocks):
            for group, table in enumerate(sequence.block_tables):
                cache_key = (group, sequence.block_hashes[index])
                if cache_key in self._entries:
                    self._entries.move_to_end(cache_key)
                elif table[index] != NULL_BLOCK and (group, index) not in sequence.partial_blocks:
                    if self._free_host_blocks:
                        host_block = self._free_host_blocks.pop()
                    else:
                        _, (host_block, _) = self._entries.popitem(last=False)
                    self._entries[cache_key] = (host_block, step_number)
                    output.block_saves.append((table[index], host_block))
        sequence.num_offloaded_blocks = max(sequence.num_offloaded_blocks, num_full_blocks)

    def schedule_loads(self, output: SchedulerOutput, step_number: int, sequence: Sequence) -> None:
        """Load the next blocks of `sequence` from the host. At least one prefill token remains."""
        while sequence.num_unplanned_prefill_tokens > self._block_size:
            index, offset = divmod(sequence.num_planned_tokens, self._block_size)
            if offset or index >= len(sequence.block_hashes):
                return
            loads = []
            for group, table in enumerate(sequence.block_tables):
                entry = self._entries.get((group, sequence.block_hashes[index]))
                # Loads precede saves within a step, so an earlier step must have saved the block.
                if entry is None or entry[1] >= step_number:
                    return
                loads.append((entry[0], table[index]))
            output.block_loads += loads
            sequence.num_planned_tokens += self._block_size

    def evict_hashes(self, block_hashes: Iterable[bytes]) -> None:
        evicted_hashes = set(block_hashes)
        for cache_key in [key for key in self._entries if key[1] in evicted_hashes]:
            host_block, _ = self._entries.pop(cache_key)
            self._free_host_blocks.append(host_block)

    def clear(self) -> None:
        self.evict_hashes([block_hash for _, block_hash in self._entries])

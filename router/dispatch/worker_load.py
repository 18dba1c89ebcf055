"""The router's estimate of a worker's load and prefix cache contents."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from ...scheduler.block_hash import extend_block_hashes, truncate_block_hash

# A context worker accepts prompts while its backlog is below this many steps, which is enough to
# keep it busy between dispatches.
_MAX_BACKLOG_STEPS = 2


class HashedPrompt:
    """A prompt whose block hashes are computed lazily, once per block size.

    Args:
        token_ids: The prompt. Its last token is excluded from prefill: it starts the decode phase.
        root_hash: The parent hash of the first block, which covers the weights and the cache salt.
        num_sequences: The number of sequences that the request runs on a generation worker.
    """

    def __init__(self, token_ids: list[int], root_hash: bytes, num_sequences: int = 1) -> None:
        self.num_prefill_tokens = len(token_ids) - 1
        self.num_sequences = num_sequences
        self._token_ids = token_ids
        self._root_hash = root_hash
        self._hashes_by_block_size: dict[int, list[int]] = {}

    def get_block_hashes(self, block_size_tokens: int) -> list[int]:
        """Return the truncated hash of each full block, as workers report it in cache events."""
        if block_size_tokens not in self._hashes_by_block_size:
            hashes: list[bytes] = []
            extend_block_hashes(hashes, self._root_hash, self._token_ids[:-1], block_size_tokens)
            self._hashes_by_block_size[block_size_tokens] = list(map(truncate_block_hash, hashes))
        return self._hashes_by_block_size[block_size_tokens]


@dataclass(eq=False)
class WorkerLoad:
    """The inputs of the routing policy for one worker."""

    block_size_tokens: int
    max_running_sequences: int
    max_step_tokens: int

    # From the worker's updates. `cached_hashes` is bounded by its number of blocks.
    free_tokens: int = 0
    num_reported_sequences: int = 0
    prefill_tokens_per_s: float = 0.0
    cached_hashes: set[int] = field(default_factory=set)

    # From this router's own load accounting.
    num_sequences: int = 0
    # Uncached prompt tokens of requests that were dispatched but not yet admitted.
    unadmitted_tokens: int = 0
    # Prompt tokens that the worker has yet to prefill.
    backlog_tokens: int = 0
    # Reference counts of blocks being prefilled or transferred. They count as cache hits, so that
    # concurrent requests with a common prefix are routed to the same worker.
    pending_hashes: Counter[int] = field(default_factory=Counter)
    # Moving average of the time from the end of this worker's prefill to the end of the transfer.
    transfer_tail_s: float = 0.0

    @property
    def num_estimated_sequences(self) -> int:
        """The reported count lags this router's dispatches, but includes other routers' load."""
        return max(self.num_sequences, self.num_reported_sequences)

    def count_uncached_tokens(self, prompt: HashedPrompt) -> int:
        """Count the prefill tokens after the longest prefix that is cached or pending."""
        hashes = prompt.get_block_hashes(self.block_size_tokens)
        cached, pending = self.cached_hashes, self.pending_hashes
        if not hashes or (hashes[0] not in cached and hashes[0] not in pending):
            return prompt.num_prefill_tokens
        num_blocks = bisect_left(hashes, True, key=lambda h: h not in cached and h not in pending)
        return prompt.num_prefill_tokens - num_blocks * self.block_size_tokens

    def has_min_uncached_tokens(self, prompt: HashedPrompt, min_tokens: int) -> bool:
        """Test `count_uncached_tokens(prompt) >= min_tokens` with one lookup and no search."""
        hashes = prompt.get_block_hashes(self.block_size_tokens)
        index = (prompt.num_prefill_tokens - min_tokens) // self.block_size_tokens
        if not 0 <= index < len(hashes):
            return index >= 0
        return hashes[index] not in self.cached_hashes and hashes[index] not in self.pending_hashes

    def add_pending_blocks(self, prompt: HashedPrompt) -> None:
        self.pending_hashes.update(prompt.get_block_hashes(self.block_size_tokens))

    def remove_pending_blocks(self, prompt: HashedPrompt) -> None:
        for block_hash in prompt.get_block_hashes(self.block_size_tokens):
            self.pending_hashes[block_hash] -= 1
            if not self.pending_hashes[block_hash]:
                self.pending_hashes.pop(block_hash)

    def count_unrelated_backlog_tokens(self, prompt: HashedPrompt) -> int:
        """Count the backlog without the pending prefix of `prompt`, which any worker computes."""
        hashes, cached = prompt.get_block_hashes(self.block_size_tokens), self.cached_hashes
        if not (self.backlog_tokens and hashes and hashes[0] in self.pending_hashes):
            return self.backlog_tokens
        num_cached_blocks = bisect_left(hashes, True, key=lambda h: h not in cached)
        num_hit_tokens = prompt.num_prefill_tokens - self.count_uncached_tokens(prompt)
        num_pending_tokens = num_hit_tokens - num_cached_blocks * self.block_size_tokens
        return max(0, self.backlog_tokens - num_pending_tokens)

    def has_prefill_capacity(self, prompt: HashedPrompt) -> bool:
        max_backlog_tokens = _MAX_BACKLOG_STEPS * self.max_step_tokens
        return self.count_unrelated_backlog_tokens(prompt) < max_backlog_tokens

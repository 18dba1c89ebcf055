"""The scheduler's state of one sequence."""

from dataclasses import dataclass, field
from enum import Enum, auto

from ..core.layout import TokenRange


class SequenceStatus(Enum):
    UNSCHEDULED = auto()  # not in a scheduler; has no blocks
    WAITING = auto()  # in the waiting queue; has no blocks
    WAITING_FOR_REMOTE_KV = auto()  # admitted; its blocks are leased to a KV transfer
    RUNNING = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """A token list and its KV blocks. Steps compute the tokens that have no KV yet.

    All tokens but the last are prefilled in chunks. The last is a decode token, which samples a
    successor while `len(tokens) < max_length`. A sequence that starts at `max_length` is therefore
    prefill-only.
    """

    tokens: list[int]
    max_length: int
    root_hash: bytes
    # With more uncached tokens than this, the sequence waits for remote KV. None: always prefill.
    max_local_prefill_tokens: int | None = None
    # Top logprobs per prompt token, or None for no prompt logprobs. They need every hidden state,
    # so they bypass the prefix cache.
    num_prompt_logprobs: int | None = None
    # Exempt from preemption, because a KV transfer may read its blocks.
    is_pinned: bool = False

    status: SequenceStatus = SequenceStatus.UNSCHEDULED
    num_computed_tokens: int = 0
    num_planned_tokens: int = 0  # computed tokens plus those of in-flight steps
    num_cached_tokens: int = 0  # prefix cache hits at admission
    missing_ranges: list[TokenRange] = field(default_factory=list)  # to be received by transfer

    block_tables: list[list[int]] = field(default_factory=list)  # one for each layer group
    block_hashes: list[bytes] = field(default_factory=list)
    # (group, block index) of blocks whose first tokens were outside the sliding window and were
    # therefore not transferred. They must not be cached.
    partial_blocks: frozenset[tuple[int, int]] = frozenset()
    num_cached_blocks: int = 0  # leading blocks already submitted to the prefix cache
    num_offloaded_blocks: int = 0  # leading blocks already submitted to the host offload cache
    first_uncached_hash: bytes = b""  # as of the last admission attempt
    sequence_slot: int = 0
    num_mapped_tokens: int = 0  # positions that the block tables on the device cover
    last_step_number: int = 0

    @property
    def num_unplanned_prefill_tokens(self) -> int:
        return max(0, len(self.tokens) - 1 - self.num_planned_tokens)

    @property
    def is_prefilled(self) -> bool:
        return (
            self.status is SequenceStatus.RUNNING
            and self.num_computed_tokens >= len(self.tokens) - 1
        )

    @property
    def blocks(self) -> list[int]:
        """All groups' blocks in position order. Those outside a sliding window are null."""
        return [block for column in zip(*self.block_tables, strict=True) for block in column]

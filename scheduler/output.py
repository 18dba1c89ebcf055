"""The scheduler's description of one step, as plain data for the model runner."""

from dataclasses import dataclass, field
from typing import NamedTuple

# Sequence slot 0 and block 0 are never allocated; padding tokens refer to them.
PADDING_SLOT = 0
NULL_BLOCK = 0
# Placeholder token id: the token that the previous step sampled, which is still on the device.
LAST_SAMPLED = -1


class Chunk(NamedTuple):
    """Consecutive prefill tokens of one sequence, from position `start`. A chunk never samples.

    If `num_top_logprobs` is not None, the step computes the prompt logprob of each token's
    successor. `next_token` is the successor of the last token.
    """

    sequence_slot: int
    start: int
    tokens: list[int]
    next_token: int
    num_top_logprobs: int | None


class BlockTableUpdate(NamedTuple):
    """Overwrites the device's block table of (`group`, `sequence_slot`) from `start_index` on."""

    group: int
    sequence_slot: int
    start_index: int
    blocks: list[int]


@dataclass
class SchedulerOutput:
    """One step: block table updates, copies and loads, then one forward pass, then saves.

    The `decode_*` lists have one entry for each decode token, and the step samples a successor for
    each. A sequence's last chunk and its first decode token may be in the same step.
    """

    decode_sequence_slots: list[int] = field(default_factory=list)
    decode_positions: list[int] = field(default_factory=list)
    decode_tokens: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    block_table_updates: list[BlockTableUpdate] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target)
    block_loads: list[tuple[int, int]] = field(default_factory=list)  # (host block, device block)
    block_saves: list[tuple[int, int]] = field(default_factory=list)  # (device block, host block)

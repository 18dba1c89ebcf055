# mypy: allow-untyped-decorators
"""Load-balances a step's decode attention on the device, once for all layers of a group.

The work is split into work items of about equal length, however uneven the sequence lengths are. A
work item is a range of keys and the tokens that attend to it: one token, or a prefix group, whose
block tables start with the same blocks (cascade attention). Each (work item, token) pair is one KV
split of that token's softmax.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..attention_metadata import AttentionMetadata
from ..kv_cache import KVCacheSpec
from .attention_tiling import select_attention_tiling

# A work item is (first token, token count, kv_start, kv_end, split index, first token's sequence
# slot). Its split index is `UNSPLIT` if it covers all keys of its token.
WORK_ITEM_FIELDS = tl.constexpr(6)
UNSPLIT = tl.constexpr(-1)
_MAX_PLAN_TOKENS = tl.constexpr(1024)
# About two waves of programs on an H100.
_TARGET_PROGRAMS = 512
_MIN_SPLIT_TOKENS = tl.constexpr(128)
_SPLIT_ALIGNMENT_TOKENS = tl.constexpr(64)
_MIN_SHARED_PREFIX_TOKENS = tl.constexpr(128)


class DecodePlan(NamedTuple):
    """The work items for the step's `tokens`. Token indices in it start at `tokens.start`."""

    tokens: range
    work_items: Tensor  # [max work items, WORK_ITEM_FIELDS]
    num_work_items: Tensor  # [1]
    prefix_groups: Tensor  # [tokens, max group size]: a token, then later ones with its prefix
    split_ranges: Tensor  # [tokens, 2]: the index of a token's first KV split, and their count
    max_splits: int


def build_decode_plans(
    queries: Tensor, spec: KVCacheSpec, group: int, metadata: AttentionMetadata
) -> list[DecodePlan]:
    """Return plans that cover all decode tokens, and are valid for every layer of `group`."""
    block_m = select_attention_tiling(queries, spec, large=False).block_m
    max_group_size = block_m // (queries.shape[1] // spec.num_kv_heads)
    tokens, step = range(metadata.max_decode_tokens), _MAX_PLAN_TOKENS.value
    return [
        build_decode_plan(metadata, spec, group, tokens[start : start + step], max_group_size)
        for start in tokens[::step]
    ]


def build_decode_plan(
    metadata: AttentionMetadata, spec: KVCacheSpec, group: int, tokens: range, max_group_size: int
) -> DecodePlan:
    """Plan up to `_MAX_PLAN_TOKENS` `tokens`, in prefix groups of up to `max_group_size`."""
    target_items = triton.cdiv(_TARGET_PROGRAMS, spec.num_kv_heads)
    new_empty, grid = metadata.sequence_slots.new_empty, (len(tokens),)
    plan = DecodePlan(
        tokens=tokens,
        work_items=new_empty(target_items + 2 * len(tokens), WORK_ITEM_FIELDS.value),
        num_work_items=new_empty(1),
        prefix_groups=new_empty(len(tokens), max_group_size),
        split_ranges=new_empty(len(tokens), 2),
        max_splits=target_items * min(max_group_size, len(tokens)) + 2 * len(tokens),
    )
    kv_lengths, prefix_lengths, last_shared_blocks, shared_lengths, group_sizes = new_empty(
        5, _MAX_PLAN_TOKENS.value
    )
    block_table = metadata.block_tables[group]
    _find_prefixes_kernel[grid](
        metadata.positions, metadata.sequence_slots, metadata.num_decode_tokens, tokens.start,
        block_table, block_table.stride(0), kv_lengths, prefix_lengths, last_shared_blocks,
        spec.block_size_tokens, spec.window_tokens, max_group_size,
    )  # fmt: skip
    _build_prefix_groups_kernel[grid](
        prefix_lengths, last_shared_blocks, shared_lengths, group_sizes, plan.prefix_groups,
        max_group_size,
    )  # fmt: skip
    _write_work_items_kernel[grid](
        metadata.positions, metadata.sequence_slots, tokens.start, kv_lengths, shared_lengths,
        group_sizes, plan.work_items, plan.num_work_items, plan.split_ranges,
        target_items, triton.next_power_of_2(target_items),
    )  # fmt: skip
    return plan


@triton.jit(
    do_not_specialize=[
        "positions", "sequence_slots", "num_decode_tokens", "first_token", "block_table",
        "block_table_stride",
    ]
)  # fmt: skip
def _find_prefixes_kernel(
    positions: tl.tensor,
    sequence_slots: tl.tensor,
    num_decode_tokens: tl.tensor,
    first_token: tl.tensor,
    block_table: tl.tensor,
    block_table_stride: tl.tensor,
    kv_lengths: tl.tensor,
    prefix_lengths: tl.tensor,
    last_shared_blocks: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    MAX_GROUP_SIZE: tl.constexpr,
) -> None:
    """Find a token's number of keys, its best prefix to share, and that prefix's last block."""
    token, others = tl.program_id(0), tl.arange(0, _MAX_PLAN_TOKENS)
    num_tokens = tl.minimum(tl.load(num_decode_tokens) - first_token, tl.num_programs(0))
    slot = tl.load(sequence_slots + first_token + token, token < num_tokens, 0)
    position = tl.load(positions + first_token + token, slot != 0, -1)
    table = block_table + slot.to(tl.int64) * block_table_stride
    kv_length, prefix_blocks = position + 1, 0
    if WINDOW is not None:
        kv_length = tl.minimum(kv_length, WINDOW)
    else:
        other_slots = tl.load(
            sequence_slots + first_token + others, (others < num_tokens) & (others != token), 0
        )
        other_positions = tl.load(positions + first_token + others, other_slots != 0, 0)
        max_blocks = tl.maximum(tl.minimum(other_positions, position), 0) // BLOCK_SIZE
        other_tables = block_table + other_slots.to(tl.int64) * block_table_stride
        min_blocks = tl.cdiv(_MIN_SHARED_PREFIX_TOKENS, BLOCK_SIZE)
        common_blocks = _count_common_blocks(table, other_tables, min_blocks, max_blocks)
        prefix_blocks = _select_prefix_blocks(common_blocks, MAX_GROUP_SIZE)
    tl.store(kv_lengths + token, kv_length)
    tl.store(prefix_lengths + token, prefix_blocks * BLOCK_SIZE)
    tl.store(last_shared_blocks + token, tl.load(table + prefix_blocks - 1, prefix_blocks > 0, 0))


@triton.jit
def _count_common_blocks(
    table: tl.tensor, other_tables: tl.tensor, min_blocks: tl.tensor, max_blocks: tl.tensor
) -> tl.tensor:
    """Count the leading blocks that each other table shares with `table`; 0 if below `min_blocks`.

    Two sequences that share a block also share every token before it, so binary search applies.
    """
    low, high = tl.zeros_like(max_blocks), tl.where(max_blocks < min_blocks, 0, max_blocks)
    probe = low + min_blocks
    while tl.max(high - low) > 0:
        is_active = low < high
        block_ids = tl.load(table + probe - 1, is_active, 0)
        is_shared = is_active & (block_ids == tl.load(other_tables + probe - 1, is_active, 0))
        low = tl.where(is_shared, probe, low)
        high = tl.where(is_shared, high, tl.where(is_active & (low > 0), probe - 1, low))
        probe = (low + high + 1) // 2
    return low


@triton.jit
def _select_prefix_blocks(common_blocks: tl.tensor, MAX_GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """Return the prefix length that saves the most reads; a shorter prefix has a larger group."""
    best_length, best_saving, length = 0, 0.0, tl.max(common_blocks)
    while length > 0:
        group_size = tl.minimum(1 + tl.sum((common_blocks >= length).to(tl.int32)), MAX_GROUP_SIZE)
        saving = length - length / group_size
        best_length = tl.where(saving > best_saving, length, best_length)
        best_saving = tl.maximum(saving, best_saving)
        length = tl.where(
            group_size < MAX_GROUP_SIZE,
            tl.max(tl.where(common_blocks < length, common_blocks, 0)),
            0,
        )
    return best_length


@triton.jit
def _build_prefix_groups_kernel(
    prefix_lengths: tl.tensor,
    last_shared_blocks: tl.tensor,
    shared_lengths: tl.tensor,
    group_sizes: tl.tensor,
    prefix_groups: tl.tensor,
    MAX_GROUP_SIZE: tl.constexpr,
) -> None:
    """Group the tokens that selected the same prefix. Only a group's first token gets a size."""
    token, others = tl.program_id(0), tl.arange(0, _MAX_PLAN_TOKENS)
    last_block = tl.load(last_shared_blocks + token)
    other_last_blocks = tl.load(last_shared_blocks + others, others < tl.num_programs(0), 0)
    is_match = (others == token) | ((other_last_blocks == last_block) & (last_block != 0))
    is_later = is_match & (others >= token)
    num_matches, num_later = tl.sum(is_match.to(tl.int32)), tl.sum(is_later.to(tl.int32))
    indices = tl.cumsum(is_later.to(tl.int32), 0) - 1
    group = prefix_groups + token * MAX_GROUP_SIZE
    tl.store(group + indices, others, is_later & (indices < MAX_GROUP_SIZE))
    is_first = (num_matches > 1) & ((num_matches - num_later) % MAX_GROUP_SIZE == 0)
    tl.store(group_sizes + token, tl.where(is_first, tl.minimum(num_later, MAX_GROUP_SIZE), 0))
    tl.store(shared_lengths + token, tl.load(prefix_lengths + token, num_matches > 1, 0))


@triton.jit(do_not_specialize=["positions", "sequence_slots", "first_token"])
def _write_work_items_kernel(
    positions: tl.tensor,
    sequence_slots: tl.tensor,
    first_token: tl.tensor,
    kv_lengths: tl.tensor,
    shared_lengths: tl.tensor,
    group_sizes: tl.tensor,
    work_items: tl.tensor,
    num_work_items: tl.tensor,
    split_ranges: tl.tensor,
    TARGET_ITEMS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Write the work items of a token's suffix and, if it is first in its group, of the prefix."""
    token, others = tl.program_id(0), tl.arange(0, _MAX_PLAN_TOKENS)
    mask = others < tl.num_programs(0)
    prefixes = tl.load(shared_lengths + others, mask, 0)
    suffixes = tl.load(kv_lengths + others, mask, 0) - prefixes
    group_prefixes = tl.where(tl.load(group_sizes + others, mask, 0) > 0, prefixes, 0)
    total_keys = tl.sum((suffixes + group_prefixes).to(tl.int64))
    split_size = tl.cdiv(total_keys, TARGET_ITEMS).to(tl.int32)
    split_size = _align_split_size(tl.maximum(split_size, _MIN_SPLIT_TOKENS))
    suffix_splits = tl.cdiv(suffixes, split_size)
    first_item = tl.sum(
        tl.where(others < token, suffix_splits + tl.cdiv(group_prefixes, split_size), 0)
    )
    first_split = tl.sum(tl.where(others < token, suffix_splits + tl.cdiv(prefixes, split_size), 0))

    prefix, group_size = tl.load(shared_lengths + token), tl.load(group_sizes + token)
    suffix = tl.load(kv_lengths + token) - prefix
    kv_end = tl.load(positions + first_token + token) + 1
    group_prefix = tl.where(group_size > 0, prefix, 0)
    slot = tl.load(sequence_slots + first_token + token)
    num_splits = tl.cdiv(prefix, split_size) + tl.cdiv(suffix, split_size)
    suffix_split = tl.where(num_splits == 1, UNSPLIT, tl.cdiv(prefix, split_size))
    next_item = _write_key_range(
        work_items, first_item, token, slot, group_size, 0, group_prefix, 0, split_size, MAX_SPLITS
    )
    next_item = _write_key_range(
        work_items, next_item, token, slot, 1, kv_end - suffix, suffix, suffix_split, split_size,
        MAX_SPLITS,
    )  # fmt: skip
    tl.store(split_ranges + 2 * token, first_split)
    tl.store(split_ranges + 2 * token + 1, num_splits)
    tl.store(num_work_items, next_item, token == tl.num_programs(0) - 1)


@triton.jit
def _write_key_range(
    work_items: tl.tensor,
    first_item: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    num_tokens: tl.tensor,
    kv_start: tl.tensor,
    num_keys: tl.tensor,
    first_split: tl.tensor,
    max_split_size: tl.tensor,
    MAX_SPLITS: tl.constexpr,
) -> tl.tensor:
    """Write a key range as work items of about equal size, and return the next free item index."""
    num_splits, splits = tl.cdiv(num_keys, max_split_size), tl.arange(0, MAX_SPLITS)
    split_size = _align_split_size(tl.cdiv(num_keys, tl.maximum(num_splits, 1)))
    fields, mask = work_items + (first_item + splits) * WORK_ITEM_FIELDS, splits < num_splits
    tl.store(fields, token, mask)
    tl.store(fields + 1, num_tokens, mask)
    tl.store(fields + 2, kv_start + splits * split_size, mask)
    tl.store(fields + 3, kv_start + tl.minimum((splits + 1) * split_size, num_keys), mask)
    tl.store(fields + 4, first_split + splits, mask)
    tl.store(fields + 5, slot, mask)
    return first_item + num_splits


@triton.jit
def _align_split_size(num_keys: tl.tensor) -> tl.tensor:
    return tl.cdiv(num_keys, _SPLIT_ALIGNMENT_TOKENS) * _SPLIT_ALIGNMENT_TOKENS

"""Continuous batching: admission, a token budget for each step, and preemption."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from ..core.layout import KVLayout, count_blocks
from .block_pool import BlockPool
from .config import SchedulerConfig
from .kv_cache_manager import KVCacheManager
from .offload import HostOffloadCache
from .output import LAST_SAMPLED, BlockTableUpdate, Chunk, SchedulerOutput
from .sequence import Sequence, SequenceStatus


@dataclass
class ScheduledStep:
    """A scheduler output, with the sequence of each of its decode tokens and chunks."""

    number: int
    output: SchedulerOutput = field(default_factory=SchedulerOutput)
    decode_sequences: list[Sequence] = field(default_factory=list)
    prefill_sequences: list[Sequence] = field(default_factory=list)
    # Sequences that were assigned a sequence slot for this step.
    new_sequences: list[Sequence] = field(default_factory=list)
    # Released when this step completes, because it or an earlier step may still access them.
    blocks_to_release: list[int] = field(default_factory=list)


class Scheduler:
    """Schedules the next step while earlier ones are in flight. Steps complete in order.

    Older sequences have priority for tokens and for blocks, so the oldest always makes progress.
    `running` holds all admitted sequences, including those that wait for remote KV.
    """

    def __init__(self, block_pool: BlockPool, layout: KVLayout, config: SchedulerConfig) -> None:
        self.block_pool = block_pool
        self.kv_cache_manager = KVCacheManager(
            block_pool, layout, enable_caching=config.prefix_caching
        )
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.num_preemptions = 0
        self._config = config
        self._block_size = layout.block_size_tokens
        self._num_groups = len(layout.groups)
        self._free_sequence_slots = list(range(config.max_running_sequences, 0, -1))
        self._offload_cache = (
            HostOffloadCache(config.spill_blocks, self._block_size) if config.spill_blocks else None
        )
        self._steps_in_flight: deque[ScheduledStep] = deque()
        self._num_completed_steps = 0

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._steps_in_flight)

    def reset_prefix_cache(self) -> None:
        self.block_pool.reset_prefix_cache()
        if self._offload_cache:
            self._offload_cache.clear()

    def evict_cached_blocks(self, sequence: Sequence) -> None:
        """Remove the blocks of `sequence` from both tiers of the prefix cache."""
        self.block_pool.evict_blocks(sequence.blocks)
        if self._offload_cache:
            self._offload_cache.evict_hashes(sequence.block_hashes)

    def add_sequence(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.WAITING
        self.waiting[sequence] = None

    def fork_sequence(self, parent: Sequence, child: Sequence) -> None:
        """Add `child`, whose tokens but the last are a prefix of those of `parent`.

        The child shares the parent's KV and runs at once. If that KV is unavailable, it is queued.
        """
        is_running = parent.status is SequenceStatus.RUNNING
        if is_running and self.kv_cache_manager.fork_blocks(parent, child):
            child.num_computed_tokens = child.num_planned_tokens = len(child.tokens) - 1
            child.status = SequenceStatus.RUNNING
            self.running[child] = None
        else:
            self.add_sequence(child)

    def finish_kv_receive(self, sequence: Sequence) -> None:
        """Mark all tokens of `sequence` but the last as computed, and set its status to RUNNING."""
        sequence.num_computed_tokens = sequence.num_planned_tokens = len(sequence.tokens) - 1
        sequence.status = SequenceStatus.RUNNING
        self.kv_cache_manager.commit_blocks(sequence)

    def remove_sequence(self, sequence: Sequence) -> None:
        """Free the sequence slot now, and the blocks once no in-flight step accesses them."""
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        blocks = self.kv_cache_manager.detach_blocks(sequence)
        if self.is_in_flight(sequence):
            self._steps_in_flight[-1].blocks_to_release += blocks
        else:
            self.block_pool.release(blocks)
        if sequence.sequence_slot:
            self._free_sequence_slots.append(sequence.sequence_slot)
        sequence.status = SequenceStatus.UNSCHEDULED
        sequence.sequence_slot = sequence.num_mapped_tokens = 0
        sequence.num_computed_tokens = sequence.num_planned_tokens = 0

    def is_in_flight(self, sequence: Sequence) -> bool:
        return sequence.last_step_number > self._num_completed_steps

    def admit_sequences(self) -> list[Sequence]:
        """Allocate blocks to waiting sequences in FIFO order, and return those admitted.

        Each has the status RUNNING or WAITING_FOR_REMOTE_KV.
        """
        if not self.waiting:
            return []
        admitted = []
        # Most sequences are decoding; an inline comparison skips them faster than the property.
        backlog_tokens = sum(
            sequence.num_unplanned_prefill_tokens
            for sequence in self.running
            if sequence.num_planned_tokens < len(sequence.tokens) - 1
            and sequence.status is SequenceStatus.RUNNING
        )
        for sequence in list(self.waiting):
            is_local_prefill = sequence.max_local_prefill_tokens is None
            if is_local_prefill and backlog_tokens >= self._config.max_step_tokens:
                continue
            if self.is_in_flight(sequence) or self.kv_cache_manager.is_waiting_for_prefix(sequence):
                continue
            if not self._try_admit(sequence):
                break
            if sequence.status is not SequenceStatus.WAITING:
                admitted.append(sequence)
            if sequence.status is SequenceStatus.RUNNING:
                backlog_tokens += sequence.num_unplanned_prefill_tokens
        return admitted

    def schedule(self, max_mixed_prefill_tokens: int) -> ScheduledStep | None:
        """Schedule one token for each decoding sequence, then chunks from the remaining budget.

        `max_mixed_prefill_tokens` limits the chunks of a step that also decodes. Return None if
        nothing can run.
        """
        step = ScheduledStep(self._num_completed_steps + len(self._steps_in_flight) + 1)
        self._steps_in_flight.append(step)
        prefilling = []
        for sequence in list(self.running):
            if sequence.num_planned_tokens < len(sequence.tokens) - 1:
                prefilling.append(sequence)
            else:
                self._schedule_decode(step, sequence)
        token_budget = self._config.max_step_tokens - len(step.decode_sequences)
        if step.decode_sequences and self._config.chunked_prefill:
            token_budget = min(token_budget, max_mixed_prefill_tokens)
        for sequence in prefilling:
            if token_budget > 0 and sequence.status is SequenceStatus.RUNNING:
                token_budget -= self._schedule_chunk(step, sequence, token_budget)
        if self._offload_cache:
            for sequence in (*step.prefill_sequences, *step.decode_sequences):
                self._offload_cache.schedule_saves(step.output, step.number, sequence)
        if step.decode_sequences or step.prefill_sequences:
            return step
        self._steps_in_flight.pop()
        if step.blocks_to_release:
            self._steps_in_flight[-1].blocks_to_release += step.blocks_to_release
        return None

    def complete_step(self, step: ScheduledStep) -> None:
        """Mark the tokens of `step` as computed. Append its samples before the next `schedule`."""
        assert step is self._steps_in_flight[0], "steps must complete in scheduling order"
        self._steps_in_flight.popleft()
        self._num_completed_steps = step.number
        output = step.output
        for sequence, chunk in zip(step.prefill_sequences, output.chunks, strict=True):
            if sequence.status is SequenceStatus.RUNNING:
                sequence.num_computed_tokens = chunk.start + len(chunk.tokens)
                self.kv_cache_manager.commit_blocks(sequence)
        for sequence, position in zip(step.decode_sequences, output.decode_positions, strict=True):
            if sequence.status is SequenceStatus.RUNNING:
                sequence.num_computed_tokens = position + 1
                if not sequence.num_computed_tokens % self._block_size:
                    self.kv_cache_manager.commit_blocks(sequence)
        if step.blocks_to_release:
            self.block_pool.release(step.blocks_to_release)

    def evict_idle_sequence(self) -> bool:
        """Remove the youngest idle sequence if another has work left, and return whether it did.

        Call this when nothing can be scheduled: a beam that waits for its siblings may hold the
        blocks that they need.
        """
        runnable = self._get_runnable_sequences()
        idle = [sequence for sequence in runnable if self._is_idle(sequence)]
        has_work = any(
            sequence.num_planned_tokens + 1 < sequence.max_length
            for sequence in (*self.waiting, *runnable)
        )
        if idle and has_work:
            self.remove_sequence(idle[-1])
        return bool(idle) and has_work

    def get_held_blocks(self) -> list[int]:
        """Return one entry for each block reference, as `BlockPool.check_invariants` expects."""
        deferred = [block for step in self._steps_in_flight for block in step.blocks_to_release]
        return deferred + [block for sequence in self.running for block in sequence.blocks]

    def _get_runnable_sequences(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.status is SequenceStatus.RUNNING]

    def _is_idle(self, sequence: Sequence) -> bool:
        is_finished = sequence.num_planned_tokens + 1 >= sequence.max_length
        return is_finished and not sequence.is_pinned and not self.is_in_flight(sequence)

    def _try_admit(self, sequence: Sequence) -> bool:
        """Return False if there is no capacity. One that waits for a prefix stays WAITING."""
        if len(self.running) >= self._config.max_running_sequences:
            return False
        manager = self.kv_cache_manager
        computed_blocks = manager.get_computed_blocks(sequence)
        if manager.is_waiting_for_prefix(sequence, computed_blocks):
            return True
        num_cached_tokens = len(computed_blocks[0]) * self._block_size
        limit = sequence.max_local_prefill_tokens
        needs_remote_kv = limit is not None and len(sequence.tokens) - 1 - num_cached_tokens > limit
        if needs_remote_kv:
            computed_blocks = manager.get_computed_blocks_for_lease(sequence)
        required_blocks = manager.count_required_blocks(sequence, computed_blocks)
        if required_blocks + self._get_watermark_blocks() > self.block_pool.num_available_blocks:
            return False
        manager.allocate_blocks(sequence, computed_blocks)
        sequence.num_cached_tokens = num_cached_tokens
        sequence.num_computed_tokens = sequence.num_planned_tokens = num_cached_tokens
        if needs_remote_kv:
            manager.record_missing_ranges(sequence, computed_blocks)
            sequence.status = SequenceStatus.WAITING_FOR_REMOTE_KV
        else:
            sequence.status = SequenceStatus.RUNNING
        # KV is sent only once, so after a preemption the sequence must be recomputed locally.
        sequence.max_local_prefill_tokens = None
        del self.waiting[sequence]
        self.running[sequence] = None
        return True

    def _get_watermark_blocks(self) -> int:
        """Return the blocks that admission reserves for decode, which keeps preemption rare."""
        num_running = len(self.running)
        needs_guarantee = num_running >= self._config.guaranteed_sequences
        return max(num_running * self._num_groups, needs_guarantee * self._config.guaranteed_blocks)

    def _schedule_decode(self, step: ScheduledStep, sequence: Sequence) -> int:
        """Return the number of tokens scheduled, 0 or 1."""
        position = sequence.num_planned_tokens
        if position + 1 >= sequence.max_length:
            return 0
        if position >= sequence.num_mapped_tokens and not self._allocate_slots(step, sequence):
            return 0
        tokens, output = sequence.tokens, step.output
        output.decode_sequence_slots.append(sequence.sequence_slot)
        output.decode_positions.append(position)
        output.decode_tokens.append(tokens[position] if position < len(tokens) else LAST_SAMPLED)
        step.decode_sequences.append(sequence)
        sequence.num_planned_tokens = position + 1
        sequence.last_step_number = step.number
        return 1

    def _schedule_chunk(self, step: ScheduledStep, sequence: Sequence, token_budget: int) -> int:
        """Return the part of `token_budget` that is consumed."""
        exceeds_budget = sequence.num_unplanned_prefill_tokens > token_budget
        if exceeds_budget and not self._config.chunked_prefill:
            return token_budget  # Keeps younger sequences from overtaking this one.
        if not sequence.sequence_slot and not self._allocate_slots(step, sequence):
            return 0
        num_top_logprobs = sequence.num_prompt_logprobs
        if self._offload_cache and num_top_logprobs is None:
            self._offload_cache.schedule_loads(step.output, step.number, sequence)
        num_tokens = min(sequence.num_unplanned_prefill_tokens, token_budget)
        tokens, start = sequence.tokens, sequence.num_planned_tokens
        end = start + num_tokens
        step.output.chunks.append(
            Chunk(sequence.sequence_slot, start, tokens[start:end], tokens[end], num_top_logprobs)
        )
        step.prefill_sequences.append(sequence)
        sequence.num_planned_tokens = end
        sequence.last_step_number = step.number
        if num_tokens < token_budget:
            num_tokens += self._schedule_decode(step, sequence)
        return num_tokens

    def _allocate_slots(self, step: ScheduledStep, sequence: Sequence) -> bool:
        """Allocate a sequence slot and writable blocks for the next position, or return False."""
        has_slot = sequence.sequence_slot or self._free_sequence_slots
        if sequence.status is not SequenceStatus.RUNNING or not has_slot:
            return False
        pool, index = self.block_pool, sequence.num_planned_tokens // self._block_size
        while (
            len(groups := self._find_unwritable_groups(sequence, index)) > pool.num_available_blocks
        ):
            if not self._try_preempt(step, sequence):
                return False
        for group, block in zip(groups, pool.allocate(len(groups)), strict=True):
            table = sequence.block_tables[group]
            if shared_blocks := table[index : index + 1]:  # Copy on write.
                step.output.block_copies.append((shared_blocks[0], block))
                step.blocks_to_release += shared_blocks
            table[index : index + 1] = [block]
        # An inherited block may be cached with the parent's tokens, which this step overwrites.
        pool.evict_blocks(table[index] for table in sequence.block_tables)
        start_index = count_blocks(sequence.num_mapped_tokens, self._block_size)
        if not sequence.sequence_slot:
            sequence.sequence_slot = self._free_sequence_slots.pop()
            step.new_sequences.append(sequence)
        for group, table in enumerate(sequence.block_tables):
            step.output.block_table_updates.append(
                BlockTableUpdate(group, sequence.sequence_slot, start_index, table[start_index:])
            )
        sequence.num_mapped_tokens = len(sequence.block_tables[0]) * self._block_size
        return True

    def _find_unwritable_groups(self, sequence: Sequence, index: int) -> list[int]:
        """Return the layer groups whose block at `index` is unallocated or shared with a fork."""
        return [
            group
            for group, table in enumerate(sequence.block_tables)
            if index == len(table) or self.block_pool.get_ref_count(table[index]) > 1
        ]

    def _try_preempt(self, step: ScheduledStep, requester: Sequence) -> bool:
        """Free the blocks of an idle sequence, or of one that is younger than `requester`.

        Return False if `requester` must wait for a later step.
        """
        if any(in_flight.blocks_to_release for in_flight in self._steps_in_flight):
            return False
        runnable = self._get_runnable_sequences()
        if idle := [sequence for sequence in runnable if self._is_idle(sequence)]:
            self.remove_sequence(idle[-1])
            return True
        candidates = [
            sequence
            for sequence in runnable[runnable.index(requester) + 1 :]
            if not sequence.is_pinned and sequence.last_step_number < step.number
        ]
        if not candidates:
            return False
        preempted = candidates[-1]
        self.remove_sequence(preempted)
        self.add_sequence(preempted)
        self.waiting.move_to_end(preempted, last=False)
        self.num_preemptions += 1
        return True

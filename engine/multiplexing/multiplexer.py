"""A decode engine and a prefill engine that share one GPU and one block pool.

Their steps are in flight together only on the two halves of one partition pair. Only the prefill
engine changes the partition, and only while it has no step in flight. The decode engine switches
with its next step, and prefill resumes once the older decode steps have completed. Decode therefore
waits only if it starts while prefill has the whole GPU.

Blocks need no further synchronization: as with one engine, a block is cached, forked or freed only
after the steps that access it have completed.
"""

from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from itertools import accumulate, chain

from ...core.layout import KVLayout, count_blocks
from ...scheduler.block_pool import BlockPool
from ...scheduler.config import SchedulerConfig
from ...scheduler.output import SchedulerOutput
from ...scheduler.scheduler import Scheduler
from ..engine import Engine
from ..prefill_budget import MAX_PARTITIONED_PREFILL_TOKENS
from ..runner_protocol import StepRunner
from .partition_policy import UNPARTITIONED, SmPartitionPolicy

# With fewer available blocks, prompts go to the decode engine: only a single scheduler can keep
# FIFO order under memory pressure.
_MIN_AVAILABLE_FRACTION = 1 / 8


class PrefillDecodeMultiplexer:
    """`runners` has the decode engine's runner, then the prefill engine's."""

    def __init__(
        self,
        block_pool: BlockPool,
        layout: KVLayout,
        config: SchedulerConfig,
        runners: tuple[StepRunner, StepRunner],
        policy: SmPartitionPolicy,
        step_timeout_s: float,
    ) -> None:
        self.partition_index = UNPARTITIONED
        self.policy = policy
        self._block_pool = block_pool
        self._layout = layout
        self._config = config
        decode_runner, prefill_runner = runners
        prefill_config = replace(
            config, max_step_tokens=min(config.max_step_tokens, MAX_PARTITIONED_PREFILL_TOKENS)
        )
        self.decode_engine = _DecodeEngine(
            self, Scheduler(block_pool, layout, config), decode_runner, step_timeout_s
        )
        self.prefill_engine = _PrefillEngine(
            self, Scheduler(block_pool, layout, prefill_config), prefill_runner, step_timeout_s
        )

    def select_prefill_engine(self, num_tokens: int) -> Engine:
        """Return the engine that should prefill a prompt of `num_tokens`."""
        decode, prefill = self.decode_engine.scheduler, self.prefill_engine.scheduler
        pool, layout = self._block_pool, self._layout
        required_blocks = count_blocks(num_tokens, layout.block_size_tokens) * len(layout.groups)
        if pool.num_available_blocks - required_blocks < _MIN_AVAILABLE_FRACTION * pool.capacity:
            return self.decode_engine
        chunk_tokens = self.policy.prefill_budget.max_chunk_tokens
        backlog = accumulate(
            sequence.num_unplanned_prefill_tokens
            for sequence in chain(decode.waiting, decode.running)
        )
        if any(backlog_tokens > chunk_tokens for backlog_tokens in backlog):
            return self.decode_engine  # Partitioning would leave that backlog only the decode SMs.
        is_short = num_tokens <= (chunk_tokens if decode.running else self._config.max_step_tokens)
        if is_short and not (prefill.running or prefill.waiting):
            return self.decode_engine
        if self.policy.should_partition(self.partition_index):
            return self.prefill_engine
        return self.decode_engine

    def notify_engines(self) -> None:
        self.decode_engine.notify()
        self.prefill_engine.notify()


class _PartitionedEngine(Engine):
    def __init__(
        self,
        multiplexer: PrefillDecodeMultiplexer,
        scheduler: Scheduler,
        runner: StepRunner,
        step_timeout_s: float,
    ) -> None:
        super().__init__(scheduler, runner, multiplexer.policy.prefill_budget, step_timeout_s)
        # The partition index of each in-flight step, oldest first.
        self.partitions_in_flight: deque[int] = deque()
        self._multiplexer = multiplexer

    def _launch_forward(self, scheduler_output: SchedulerOutput) -> Future[None]:
        partition_index = self._multiplexer.partition_index
        self.partitions_in_flight.append(partition_index)
        return self._launch_thread.submit(
            self._execute_on_partition, partition_index, scheduler_output
        )

    def _execute_on_partition(self, partition_index: int, output: SchedulerOutput) -> None:
        self.runner.switch_partition(partition_index)
        self.runner.execute_model(output)

    def _pop_completed_partition(self) -> int:
        self._multiplexer.notify_engines()
        return self.partitions_in_flight.popleft()


class _DecodeEngine(_PartitionedEngine):
    def _can_launch(self) -> bool:
        return UNPARTITIONED not in self._multiplexer.prefill_engine.partitions_in_flight

    def _get_chunk_tokens(self) -> int:
        return self._multiplexer.policy.get_chunk_tokens(self._multiplexer.partition_index)

    def _record_step(
        self, num_prefill_tokens: int, num_decode_tokens: int, duration_s: float
    ) -> None:
        self._multiplexer.policy.record_decode_step(
            self._pop_completed_partition(), num_prefill_tokens, num_decode_tokens, duration_s
        )


class _PrefillEngine(_PartitionedEngine):
    def _can_launch(self) -> bool:
        """Also switches the multiplexer to the target partition, if no prefill is in flight."""
        multiplexer, target_index = self._multiplexer, self._select_partition()
        if target_index != multiplexer.partition_index:
            if self.partitions_in_flight:
                return False
            multiplexer.partition_index = target_index
            multiplexer.notify_engines()
        decode_partitions = multiplexer.decode_engine.partitions_in_flight
        return all(index == target_index != UNPARTITIONED for index in decode_partitions)

    def _select_partition(self) -> int:
        multiplexer = self._multiplexer
        remaining = [sequence.num_unplanned_prefill_tokens for sequence in self.scheduler.running]
        # A prompt with no unplanned tokens will start decoding during the next step.
        if any(remaining) and (multiplexer.decode_engine.scheduler.running or not all(remaining)):
            return multiplexer.policy.select_partition(multiplexer.partition_index)
        return UNPARTITIONED

    def _record_step(
        self, num_prefill_tokens: int, num_decode_tokens: int, duration_s: float
    ) -> None:
        self._multiplexer.policy.record_prefill_step(
            self._pop_completed_partition(), num_prefill_tokens, duration_s
        )

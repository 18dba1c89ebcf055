"""The engines of one worker process: one, or a decode and a prefill engine on SM partitions."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..core.errors import SettingsError
from ..core.layout import count_blocks
from ..core.settings.roles import WorkerSettings
from ..core.tasks import gather_or_cancel
from ..scheduler.block_pool import BlockPool, CacheListener
from ..scheduler.config import SchedulerConfig
from ..scheduler.scheduler import Scheduler
from .engine import Engine
from .executor import Executor
from .model_runner.factory import RunnerFactory
from .multiplexing.multiplexer import PrefillDecodeMultiplexer
from .multiplexing.partition_policy import SmPartitionPolicy
from .multiplexing.sm_partitions import create_partition_pairs
from .prefill_budget import PrefillBudget


class EngineStats(NamedTuple):
    """The token and preemption counts are cumulative."""

    num_running: int
    num_waiting: int
    num_used_blocks: int
    num_prefilled_tokens: int
    num_generated_tokens: int
    num_preemptions: int
    prefill_tokens_per_s: float


class EngineGroup:
    """Builds engines on one block pool. The constructor warms up their runners, and blocks.

    With `use_sm_partitions`, a second engine prefills long prompts if the GPU can be partitioned.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        executor: Executor,
        runner_factory: RunnerFactory,
        *,
        use_sm_partitions: bool,
    ) -> None:
        layout, config = executor.kv_cache.layout, build_scheduler_config(settings, executor)
        itl_limit_ms, timeout_s = settings.token_gap_limit_ms, settings.step_timeout_s
        prefill_budget = PrefillBudget(itl_limit_ms / 1000 if itl_limit_ms else None)
        self.block_pool = BlockPool(executor.kv_cache.num_blocks, layout.groups)
        self.multiplexer: PrefillDecodeMultiplexer | None = None
        self.engines: list[Engine]
        if pairs := create_partition_pairs(executor.model.device) if use_sm_partitions else []:
            runners = (
                executor.create_runner(runner_factory, [pair.decode for pair in pairs]),
                executor.create_runner(
                    runner_factory, [pair.prefill for pair in pairs], prefill_only=True
                ),
            )
            policy = SmPartitionPolicy(prefill_budget, [pair.decode.sm_fraction for pair in pairs])
            self.multiplexer = PrefillDecodeMultiplexer(
                self.block_pool, layout, config, runners, policy, timeout_s
            )
            self.engines = [self.multiplexer.decode_engine, self.multiplexer.prefill_engine]
        else:
            scheduler = Scheduler(self.block_pool, layout, config)
            runner = executor.create_runner(runner_factory)
            self.engines = [Engine(scheduler, runner, prefill_budget, timeout_s)]
        self.decode_engine = self.engines[0]

    def select_prefill_engine(self, num_tokens: int) -> Engine:
        """Return the engine that should prefill a prompt of `num_tokens`."""
        if self.multiplexer:
            return self.multiplexer.select_prefill_engine(num_tokens)
        return self.decode_engine

    async def run(self) -> None:
        """Run until cancelled. Raises if a step fails or exceeds `step_timeout_s`."""
        await gather_or_cancel(*(engine.run() for engine in self.engines))

    async def wait_until_idle(self) -> None:
        await asyncio.gather(*(engine.wait_until_idle() for engine in self.engines))

    def reset_prefix_cache(self) -> None:
        # One scheduler suffices: the block pool is shared, and offloading implies a single engine.
        self.decode_engine.scheduler.reset_prefix_cache()

    def add_listeners(self, on_cache_change: CacheListener, on_release: Callable[[], None]) -> None:
        """Subscribe to the block pool. `on_cache_change` first receives every cached block hash."""
        for block_hash in self.block_pool.get_cached_block_hashes():
            on_cache_change(block_hash, True)
        self.block_pool.cache_listeners.append(on_cache_change)
        self.block_pool.release_listeners.append(on_release)

    def remove_listeners(
        self, on_cache_change: CacheListener, on_release: Callable[[], None]
    ) -> None:
        self.block_pool.cache_listeners.remove(on_cache_change)
        self.block_pool.release_listeners.remove(on_release)

    def get_stats(self) -> EngineStats:
        num_running = num_waiting = num_prefilled_tokens = 0
        for engine in self.engines:
            num_running += len(engine.scheduler.running)
            num_waiting += len(engine.scheduler.waiting)
            num_prefilled_tokens += engine.num_prefilled_tokens
        return EngineStats(
            num_running,
            num_waiting,
            self.block_pool.num_used_blocks,
            num_prefilled_tokens,
            self.decode_engine.num_generated_tokens,
            self.decode_engine.scheduler.num_preemptions,
            self.decode_engine.prefill_budget.prefill_tokens_per_s,
        )


def build_scheduler_config(settings: WorkerSettings, executor: Executor) -> SchedulerConfig:
    limits, kv_cache = executor.limits, executor.kv_cache
    config = SchedulerConfig(
        limits.max_step_tokens,
        limits.max_running_sequences,
        chunked_prefill=settings.enable_chunked_prefill,
        prefix_caching=settings.enable_prefix_caching,
        spill_blocks=len(kv_cache.host_blocks),
    )
    if config.spill_blocks and not config.prefix_caching:
        raise SettingsError("unified_memory_level 1 needs enable_prefix_caching")
    if settings.buffer_guaranteed_fraction is None:
        return config
    table_length = count_blocks(limits.max_model_len, kv_cache.layout.block_size_tokens)
    blocks_per_sequence = table_length * len(kv_cache.layout.groups)
    requested_blocks = int(settings.buffer_guaranteed_fraction * (kv_cache.num_blocks - 1))
    num_sequences = max(1, requested_blocks // blocks_per_sequence)
    return replace(
        config,
        guaranteed_sequences=num_sequences,
        guaranteed_blocks=num_sequences * blocks_per_sequence,
    )

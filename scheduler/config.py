"""The scheduler's limits and options."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerConfig:
    """Planner profiles store these field names, so they must not change."""

    max_step_tokens: int
    max_running_sequences: int
    chunked_prefill: bool = True
    prefix_caching: bool = True
    # Once `guaranteed_sequences` are running, admission keeps `guaranteed_blocks` available.
    guaranteed_sequences: int = 1
    guaranteed_blocks: int = 0
    # Capacity of the host offload cache; 0 disables offloading.
    spill_blocks: int = 0

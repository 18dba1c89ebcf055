"""Draws the batch shapes that the profiler times."""

import math
import random
from typing import NamedTuple

from ...core.errors import SettingsError
from ...engine.executor import Executor

STEPS_PER_SHAPE = 8


class StepShape(NamedTuple):
    """The batch of `STEPS_PER_SHAPE` consecutive steps.

    If `num_whole_prompts` is 0, a step's prefill tokens are a chunk of one long prompt, and the
    first chunk starts at `chunk_start`. Otherwise they are that many complete prompts.
    """

    num_decode_tokens: int
    decode_context_len: int
    num_prefill_tokens: int
    chunk_start: int = 0
    num_whole_prompts: int = 0


def draw_step_shape(index: int, executor: Executor, max_tokens: int) -> StepShape:
    """Return a decode-only, prefill-only or mixed shape for `index` % 3 = 0, 1 or 2.

    `index` is also the seed. `max_tokens` bounds the sequence lengths and the prefill tokens.
    Decode and prefill may each use a third of the KV cache.
    """
    kv_cache, limits, rng = executor.kv_cache, executor.limits, random.Random(index)
    block_size = kv_cache.layout.block_size_tokens
    kv_budget = (kv_cache.num_blocks - 1) // len(kv_cache.layout.groups) * block_size // 3
    sequence_overhead = 2 * block_size + STEPS_PER_SHAPE
    max_length = min(max_tokens, limits.max_model_len, kv_budget)
    if max_length < 2 * sequence_overhead or limits.max_running_sequences < 2:
        raise SettingsError(
            "this worker is too small to profile; raise buffer_size_gb, max_model_len or "
            "max_running_sequences"
        )

    def draw_size(low: int, high: int) -> int:
        """Skewed toward small, fast steps, with enough large ones to fit the attention terms."""
        return min(high, low + round((high - low) * rng.random() ** 3))

    has_decode, has_prefill = index % 3 != 1, index % 3 != 0
    max_batch_size = min(limits.max_running_sequences - 1, kv_budget // (2 * sequence_overhead))
    batch_size = has_decode * draw_size(1, max_batch_size)
    max_context_len = kv_budget // max(1, batch_size) - sequence_overhead
    context_len = draw_size(64, min(max_length - STEPS_PER_SHAPE, max_context_len))

    max_chunk_tokens = max_length // STEPS_PER_SHAPE - 1
    max_prompts = (limits.max_running_sequences - batch_size) // STEPS_PER_SHAPE
    max_whole_prompt_tokens = min(
        max_tokens, kv_budget // STEPS_PER_SHAPE - block_size, max_prompts * (max_length - 1)
    )
    max_prefill_tokens = min(
        limits.max_step_tokens - batch_size, max(max_chunk_tokens, max_whole_prompt_tokens)
    )
    prefill_tokens = has_prefill * draw_size(8, max_prefill_tokens)
    if prefill_tokens <= max_chunk_tokens:
        chunk_start = draw_size(32, max_length - STEPS_PER_SHAPE * prefill_tokens) - 1
        return StepShape(batch_size, context_len, prefill_tokens, chunk_start)
    num_prompts = math.ceil(prefill_tokens / (max_length - 1))
    prefill_tokens -= prefill_tokens % num_prompts
    return StepShape(batch_size, context_len, prefill_tokens, num_whole_prompts=num_prompts)

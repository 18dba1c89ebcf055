"""Prefill without sampling, for the context role and for a colocated generation worker."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..engine.engine import Engine
from ..engine.sequence_handle import SequenceHandle
from ..proto.codec import encode_logprobs
from ..scheduler.block_hash import compute_root_hash
from ..scheduler.sequence import Sequence
from ..worker.runtime import WorkerRuntime
from ..worker.update_buffer import UpdateBuffer


@contextmanager
def start_prefill(
    runtime: WorkerRuntime,
    engine: Engine,
    tokens: list[int],
    cache_salt: str,
    num_prompt_logprobs: int | None,
) -> Iterator[SequenceHandle]:
    """Add a sequence to `engine` that computes the KV of all `tokens` but the last.

    The sequence is never preempted, and holds its blocks until the `with` block exits. Unless
    `num_prompt_logprobs` is None, it computes prompt logprobs with that many top logprobs each.
    """
    runtime.validate_tokens(tokens, len(tokens))
    sequence = Sequence(
        tokens,
        max_length=len(tokens),
        root_hash=compute_root_hash(runtime.weights_version, cache_salt),
        num_prompt_logprobs=num_prompt_logprobs,
        is_pinned=True,
    )
    handle = SequenceHandle(sequence)
    engine.add_sequence(handle)
    try:
        yield handle
    finally:
        engine.remove_sequence(handle)


async def report_prefill_completion(
    updates: UpdateBuffer, request_id: int, handle: SequenceHandle, *, has_prompt_logprobs: bool
) -> None:
    """Wait until the prompt KV of `handle` is complete, and then notify the router."""
    await handle.wait_until(lambda: handle.is_prefilled)
    updates.pending_update.prefilled.add(
        request_id=request_id,
        cached_tokens=handle.sequence.num_cached_tokens,
        prompt_logprobs=encode_logprobs(handle.prompt_logprobs) if has_prompt_logprobs else None,
    )

"""Streams a sequence's KV into another worker's lease while it is being computed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ..core.errors import TransferError, WireError
from ..core.handshake import KVEndpoint, TransferKey
from ..core.layout import BlockSpan, TokenRange
from ..engine.sequence_handle import SequenceHandle
from ..proto.codec import decode_token_range
from ..proto.v1 import work_pb2
from ..scheduler.block_hash import compute_content_digest
from ..scheduler.output import NULL_BLOCK
from ..scheduler.sequence import SequenceStatus
from ..worker.runtime import WorkerRuntime

_KEEPALIVES_PER_TIMEOUT = 4


async def send_kv(runtime: WorkerRuntime, handle: SequenceHandle, command: work_pb2.Ship) -> None:
    """Send the token ranges that `command.lease` is missing, and wait for the acknowledgement.

    The sequence of `handle` must be pinned, and its blocks must stay allocated until this returns.
    """
    sequence = handle.sequence
    num_groups, num_tokens = len(runtime.kv_layout.groups), len(sequence.tokens)
    missing_ranges = [decode_token_range(message) for message in command.lease.missing]
    for token_range in missing_ranges:
        if token_range.group >= num_groups or token_range.end >= num_tokens:
            raise WireError(
                f"Lease.missing has {token_range}; "
                f"expected group < {num_groups} and end < {num_tokens}"
            )
    content_digest = compute_content_digest(sequence.root_hash, sequence.tokens)
    await runtime.transceiver.send(
        TransferKey(command.lease.transfer_id, content_digest),
        KVEndpoint(command.destination_id, tuple(command.destination_addresses)),
        _stream_computed_spans(runtime, handle, missing_ranges),
    )


async def _stream_computed_spans(
    runtime: WorkerRuntime, handle: SequenceHandle, missing_ranges: list[TokenRange]
) -> AsyncIterator[list[BlockSpan]]:
    """After each prefill chunk, yield the newly computed parts of `missing_ranges`."""
    sequence, num_sent_tokens = handle.sequence, 0

    def has_unsent_tokens() -> bool:
        return handle.is_prefilled or (
            sequence.status is SequenceStatus.RUNNING
            and sequence.num_computed_tokens > num_sent_tokens
        )

    while True:
        # A timeout yields an empty batch, which keeps the receiver alive while the request queues.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(
                runtime.settings.transfer_timeout_s / _KEEPALIVES_PER_TIMEOUT
            ):
                await handle.wait_until(has_unsent_tokens)
        is_last_batch = handle.is_prefilled
        num_computed_tokens = max(num_sent_tokens, sequence.num_computed_tokens)
        new_ranges = (
            TokenRange(group, max(start, num_sent_tokens), min(end, num_computed_tokens))
            for group, start, end in missing_ranges
        )
        spans = [
            runtime.engine.get_block_span(sequence, token_range)
            for token_range in new_ranges
            if token_range.start < token_range.end
        ]
        if any(NULL_BLOCK in span.blocks or not span.blocks for span in spans):
            raise TransferError("the lease requests KV blocks that this worker has already freed")
        yield spans
        if is_last_batch:
            return
        num_sent_tokens = num_computed_tokens

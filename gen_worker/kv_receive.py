"""Leases a sequence's blocks to a KV transfer, and waits for another worker to fill them."""

import secrets

from ..core.handshake import TransferKey
from ..engine.sequence_handle import SequenceHandle
from ..proto.codec import encode_token_range
from ..scheduler.block_hash import compute_content_digest
from ..worker.runtime import WorkerRuntime
from ..worker.update_buffer import UpdateBuffer

_TRANSFER_ID_BYTES = 16


async def receive_kv(
    runtime: WorkerRuntime,
    updates: UpdateBuffer,
    request_id: int,
    choice: int,
    handle: SequenceHandle,
) -> None:
    """Report a lease in `updates`, receive its KV, and make the sequence of `handle` runnable.

    The sequence's status must be WAITING_FOR_REMOTE_KV.
    """
    engine, sequence = runtime.engine, handle.sequence
    key = TransferKey(
        secrets.token_bytes(_TRANSFER_ID_BYTES),
        compute_content_digest(sequence.root_hash, sequence.tokens),
    )
    spans = [engine.get_block_span(sequence, missing) for missing in sequence.missing_ranges]
    receive_future = runtime.transceiver.post_receive(key, spans)
    # The transfer holds its own reference, because the sequence may be removed during a write.
    blocks = engine.retain_blocks(sequence)
    receive_future.add_done_callback(lambda _: engine.release_blocks(blocks))
    try:
        # Every rank must have posted its receive before a sender learns the transfer id.
        await runtime.executor.barrier()
        updates.pending_update.leases.add(
            request_id=request_id,
            choice=choice,
            transfer_id=key.transfer_id,
            missing=map(encode_token_range, sequence.missing_ranges),
        )
        await receive_future
    finally:
        receive_future.cancel()
    engine.finish_kv_receive(handle)

"""A transfer succeeds only if its KV is complete, uncorrupted and computed for the same request."""

import asyncio
from contextlib import contextmanager
from dataclasses import replace

import pytest

from kvbaton.core.errors import TransferError
from kvbaton.core.layout import TokenRange
from kvbaton.proto.v1.transfer_pb2 import IndexRange
from support import kv_faults
from support.kv_workers import (
    FakeKVWorker,
    assert_same_kv,
    make_transfer_key,
    transfer_and_verify,
    yield_batches,
    yield_batches_then_hang,
)
from support.polling import wait_until

PROMPT = TokenRange(0, 0, 40)
CHUNKS = (TokenRange(0, 0, 13), TokenRange(0, 13, 30), TokenRange(0, 30, 40))
ERROR_PATTERN_BY_FAULT = {
    "disconnect": "connection from .* closed",
    "drop": "the KV of heads 0 to 2 is incomplete",
    "duplicate": "already received",
    "truncate": "has 4348 bytes; expected 4352",
    "flip_bit": "checksum mismatch for tokens 13 to 30",
}


@contextmanager
def extend_transfer_timeout(worker):
    """Lift a short `transfer_timeout_s` for the transfers that must not expire."""
    context = worker.transceiver._context
    context.settings = worker.settings.model_copy(update={"transfer_timeout_s": 60})
    yield
    context.settings = worker.settings


async def flush_connection(sender, receiver):
    """Run an empty transfer. When it ends, the receiver has handled all earlier messages."""
    key = make_transfer_key()
    await asyncio.gather(receiver.post_receive(key), sender.send(key, receiver))


async def test_corrupt_frame_fails_both_sides_and_next_transfer_succeeds(worker_pair):
    sender, receiver = worker_pair
    for num_faults, (fault, error_pattern) in enumerate(ERROR_PATTERN_BY_FAULT.items(), start=1):
        key = make_transfer_key()
        receive_task = receiver.post_receive(key, PROMPT)
        with (
            kv_faults.corrupt_frame(fault, sender.transceiver, frame_index=1),
            pytest.raises(TransferError),
        ):
            await sender.send(key, receiver, *CHUNKS)
        with pytest.raises(TransferError, match=error_pattern):
            await receive_task
        assert sender.transceiver.num_failures == receiver.transceiver.num_failures == num_faults
        await transfer_and_verify(sender, receiver, PROMPT)


async def test_modified_header_is_rejected_and_next_transfer_succeeds(worker_pair):
    sender, receiver = worker_pair
    cases = [
        ("checksum", lambda frame: setattr(frame.tokens, "group", 1)),
        ("not expected", lambda frame: setattr(frame.tokens, "group", 7)),
        ("not expected", lambda frame: frame.layers.MergeFrom(IndexRange(start=1, end=3))),
        ("not expected", lambda frame: frame.heads.MergeFrom(IndexRange(start=1, end=3))),
        ("bytes", lambda frame: setattr(frame.tokens, "end", 2**32 - 1)),
        ("bytes", lambda frame: setattr(frame, "dtype", "float16")),
        ("empty", lambda frame: frame.ClearField("layers")),
        ("dtype", lambda frame: setattr(frame, "dtype", "object")),
        ("scales", lambda frame: setattr(frame, "dtype", "float8")),
    ]
    for error_pattern, edit in cases:
        key = make_transfer_key()
        receive_task = receiver.post_receive(key, PROMPT, PROMPT._replace(group=1))
        with kv_faults.edit_frame_header(edit), pytest.raises(TransferError, match=error_pattern):
            await sender.send(key, receiver, PROMPT)
        with pytest.raises(TransferError, match=error_pattern):
            await receive_task
    await transfer_and_verify(sender, receiver, PROMPT)


async def test_unrequested_tokens_are_not_written(worker_pair):
    sender, receiver = worker_pair
    key = make_transfer_key()
    receive_task = receiver.post_receive(key, CHUNKS[0], CHUNKS[2])
    with pytest.raises(TransferError, match="not expected"):
        await sender.send(key, receiver, PROMPT)
    assert isinstance(receive_task.exception(), TransferError)
    assert receiver.count_modified_bytes() == 0


@pytest.mark.parametrize("outcome", ["cancelled", "expired"])
async def test_late_frames_do_not_overwrite_reused_blocks(transport, outcome):
    timeout_s = 1 if outcome == "expired" else 60
    async with (
        FakeKVWorker(transport=transport) as sender,
        FakeKVWorker(transport=transport, transfer_timeout_s=timeout_s, seed=1) as receiver,
    ):
        with extend_transfer_timeout(receiver):
            await transfer_and_verify(sender, receiver, CHUNKS[0])
        key = make_transfer_key()
        receive_task = receiver.post_receive(key, PROMPT)
        with kv_faults.stall_frame() as stalled_event:
            send_task = asyncio.create_task(sender.send(key, receiver, PROMPT))
            await stalled_event.wait()
            if outcome == "cancelled":
                await flush_connection(sender, receiver)
                receive_task.cancel()
            with pytest.raises(TransferError, match=r"receiver cancelled|no progress|expired"):
                await send_task
            assert receive_task.cancelled() or isinstance(receive_task.exception(), TransferError)
            with extend_transfer_timeout(receiver):
                await transfer_and_verify(sender, receiver, PROMPT)
            bytes_received = receiver.transceiver.bytes_received
        with extend_transfer_timeout(receiver):
            await flush_connection(sender, receiver)
        assert_same_kv(sender, receiver, PROMPT)
        assert receiver.transceiver.bytes_received == bytes_received


async def test_used_or_mismatched_key_is_rejected_without_failing_posted_receive(worker_pair):
    sender, receiver = worker_pair
    used_key, valid_key = make_transfer_key(), make_transfer_key()
    await asyncio.gather(receiver.post_receive(used_key), sender.send(used_key, receiver))
    receive_task = receiver.post_receive(valid_key, PROMPT)

    with pytest.raises(TransferError, match="unknown, used or expired"):
        await sender.send(used_key, receiver, PROMPT)
    with pytest.raises(TransferError, match="other tokens, cache_salt or weights"):
        await sender.send(replace(valid_key, content_digest=b"other"), receiver, PROMPT)

    assert (receiver.count_modified_bytes(), receiver.transceiver.num_failures) == (0, 2)
    await asyncio.gather(receive_task, sender.send(valid_key, receiver, PROMPT))
    assert_same_kv(sender, receiver, PROMPT)


async def test_second_sender_cannot_open_same_transfer(sender, receiver):
    key = make_transfer_key()
    receive_task = receiver.post_receive(key, PROMPT)
    with kv_faults.stall_frame(sender.transceiver) as stalled_event:
        send_task = sender.start_send(key, receiver, yield_batches(sender.get_spans(PROMPT)))
        await stalled_event.wait()
        await flush_connection(sender, receiver)
        async with FakeKVWorker(seed=2) as other_worker:
            for second_sender in (sender, other_worker.randomize_kv()):
                with pytest.raises(TransferError, match="already"):
                    await second_sender.send(key, receiver, PROMPT)
    await asyncio.gather(receive_task, send_task)
    assert_same_kv(sender, receiver, PROMPT)


async def test_restarted_receiver_rejects_kv_for_previous_instance(worker_pair, transport):
    sender, old_receiver = worker_pair
    await transfer_and_verify(sender, old_receiver, PROMPT)
    await old_receiver.transceiver.close()
    await wait_until(lambda: not sender.transceiver.transports)
    port = int(old_receiver.endpoint.rank_addresses[0].rpartition(":")[2])
    async with FakeKVWorker(transport=transport, transfer_port=port) as new_receiver:
        key = make_transfer_key()
        receive_task = new_receiver.post_receive(key, PROMPT)
        cancelled_task = sender.start_send(key, old_receiver, yield_batches_then_hang())
        await asyncio.sleep(0)
        cancelled_task.cancel()
        await asyncio.wait([cancelled_task])
        with pytest.raises(TransferError, match="FAILED_PRECONDITION: instance id differs"):
            await sender.send(key, old_receiver, PROMPT)
        assert new_receiver.count_modified_bytes() == 0
        await asyncio.gather(receive_task, sender.send(key, new_receiver, PROMPT))
        assert_same_kv(sender, new_receiver, PROMPT)


async def test_concurrent_transfers_with_random_delays_do_not_mix_kv(transport):
    options = {"transport": transport, "max_tokens": 600}
    async with FakeKVWorker(**options) as sender, FakeKVWorker(seed=1, **options) as receiver:

        async def transfer_tokens(start):
            key = make_transfer_key()
            chunks = TokenRange(0, start, start + 5), TokenRange(0, start + 5, start + 12)
            await asyncio.gather(
                receiver.post_receive(key, *chunks), sender.send(key, receiver, *chunks)
            )
            assert_same_kv(sender, receiver, *chunks)

        sender.randomize_kv()
        with kv_faults.delay_frames(0.02):
            await asyncio.gather(*map(transfer_tokens, range(0, 600, 12)))

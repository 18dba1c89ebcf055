"""However a transfer ends, both sides are notified at once and stop accessing the blocks."""

import asyncio
import threading
from contextlib import contextmanager
from unittest import mock

import pytest

from kvbaton.core.errors import TransferError
from kvbaton.core.layout import TokenRange
from kvbaton.kernels.torch_backend.backend import TorchBackend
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
FIRST_HALF = TokenRange(0, 0, 20)
SINGLE_TOKENS = [TokenRange(0, position, position + 1) for position in range(96)]


@contextmanager
def block_kernel(kernel_name):
    """Block the copier's thread in a backend method. Yields an event that is set on entry."""
    entered_event, resume_event = threading.Event(), threading.Event()
    kernel = getattr(TorchBackend, kernel_name)

    def wait_and_run(*arguments):
        entered_event.set()
        resume_event.wait(30)
        return kernel(*arguments)

    with mock.patch.object(TorchBackend, kernel_name, wait_and_run):
        try:
            yield entered_event
        finally:
            resume_event.set()


async def start_partial_transfer(sender, receiver):
    """Return the send and receive tasks of a transfer that hangs after half of its tokens."""
    key, initial_bytes = make_transfer_key(), receiver.transceiver.bytes_received
    receive_task = receiver.post_receive(key, PROMPT)
    span_batches = yield_batches_then_hang(sender.get_spans(FIRST_HALF))
    send_task = sender.start_send(key, receiver, span_batches)
    await wait_until(lambda: receiver.transceiver.bytes_received > initial_bytes)
    return send_task, receive_task


async def test_cancelling_either_side_notifies_peer(worker_pair):
    send_task, receive_task = await start_partial_transfer(*worker_pair)
    send_task.cancel()
    with pytest.raises(TransferError, match="the sender aborted"):
        await receive_task
    send_task, receive_task = await start_partial_transfer(*worker_pair)
    receive_task.cancel()
    with pytest.raises(TransferError, match="the receiver cancelled"):
        await send_task
    await transfer_and_verify(*worker_pair, PROMPT)


@pytest.mark.parametrize("closed_index", [0, 1], ids=["sender", "receiver"])
async def test_closing_either_transceiver_fails_both_sides_and_disconnects(
    worker_pair, closed_index
):
    send_task, receive_task = await start_partial_transfer(*worker_pair)
    await worker_pair[closed_index].transceiver.close()
    for task in (send_task, receive_task):
        with pytest.raises(TransferError, match=r"shutting down|connection from .* closed"):
            await task
    await wait_until(lambda: not any(worker.transceiver.transports for worker in worker_pair))


async def test_closed_transceiver_rejects_new_transfers(sender, receiver):
    await sender.transceiver.close()
    for transfer in (
        sender.send(make_transfer_key(), receiver, PROMPT),
        sender.post_receive(make_transfer_key(), PROMPT),
    ):
        with pytest.raises(TransferError, match="shutting down"):
            await transfer


async def test_send_cancelled_before_connecting_still_notifies_receiver(sender, receiver):
    key = make_transfer_key()
    receive_task = receiver.post_receive(key, PROMPT)
    send_task = sender.start_send(key, receiver, yield_batches_then_hang())
    await asyncio.sleep(0)
    send_task.cancel()
    with pytest.raises(TransferError, match="the sender aborted"):
        await receive_task


async def test_receive_cancelled_before_starting_writes_nothing(sender, receiver):
    key = make_transfer_key()
    receiver.post_receive(key, PROMPT).cancel()
    with pytest.raises(TransferError, match="unknown, used or expired"):
        await sender.send(key, receiver, PROMPT)
    assert receiver.count_modified_bytes() == 0


@pytest.mark.parametrize("kernel_name", ["gather_kv", "scatter_kv"])
async def test_cancelled_task_waits_for_copy_in_progress(sender, receiver, kernel_name):
    key = make_transfer_key()
    receive_task = receiver.post_receive(key, PROMPT)
    with block_kernel(kernel_name) as entered_event:
        send_task = sender.start_send(key, receiver, yield_batches(sender.get_spans(PROMPT)))
        cancelled_task, peer_task = (
            (send_task, receive_task) if kernel_name == "gather_kv" else (receive_task, send_task)
        )
        await wait_until(entered_event.is_set)
        for _ in range(3):
            cancelled_task.cancel()
            await asyncio.sleep(0.01)
        assert not cancelled_task.done()
    with pytest.raises(TransferError):
        await peer_task
    assert cancelled_task.cancelled()


async def test_cancellation_at_any_time_leaks_no_staging_buffer(worker_pair):
    sender, receiver = worker_pair
    token_ranges = SINGLE_TOKENS[:8]
    await transfer_and_verify(sender, receiver)
    for attempt in range(60):
        key = make_transfer_key()
        receive_task = receiver.post_receive(key, *token_ranges)
        send_task = sender.start_send(key, receiver, yield_batches(sender.get_spans(*token_ranges)))
        await asyncio.sleep(attempt / 10_000)
        (send_task if attempt % 2 else receive_task).cancel()
        await asyncio.gather(send_task, receive_task, return_exceptions=True)
    await transfer_and_verify(sender, receiver, PROMPT)
    (connection,) = sender.transceiver._send_connections
    await wait_until(lambda: len(connection._free_buffers) == len(connection._transport.buffers))
    assert not connection.results
    assert not receiver.transceiver._receivers


async def test_receive_times_out_without_sender():
    async with FakeKVWorker(transfer_timeout_s=0.05) as receiver:
        with pytest.raises(TransferError, match=r"no progress for 0.05 s \(transfer_timeout_s\)"):
            await receiver.post_receive(make_transfer_key(), PROMPT)
        assert receiver.transceiver.num_failures == 1


async def test_keepalives_reset_receive_timeout(sender):
    async def yield_keepalives_then_spans():
        for _ in range(50):
            yield []
            await asyncio.sleep(0.05)
        yield sender.get_spans(PROMPT)

    async with FakeKVWorker(transfer_timeout_s=2) as receiver:
        key = make_transfer_key()
        receive_task = receiver.post_receive(key, PROMPT)
        send_task = sender.start_send(key, receiver, yield_keepalives_then_spans())
        await asyncio.gather(receive_task, send_task)
        assert_same_kv(sender, receiver, PROMPT)


async def test_rejection_is_raised_while_prefill_is_running(sender, receiver):
    with pytest.raises(TransferError, match="unknown"):
        await sender.start_send(make_transfer_key(), receiver, yield_batches_then_hang())


async def test_prefill_error_propagates_and_notifies_receiver(sender, receiver):
    async def yield_spans_then_raise():
        yield sender.get_spans(FIRST_HALF)
        raise ZeroDivisionError

    key = make_transfer_key()
    receive_task = receiver.post_receive(key, PROMPT)
    with pytest.raises(ZeroDivisionError):
        await sender.start_send(key, receiver, yield_spans_then_raise())
    with pytest.raises(TransferError, match="the sender aborted"):
        await receive_task


@pytest.mark.parametrize("kernel_name", ["gather_kv", "scatter_kv"])
async def test_kernel_error_fails_only_its_transfer(sender, receiver, kernel_name):
    with (
        mock.patch.object(TorchBackend, kernel_name, side_effect=MemoryError("out of memory")),
        pytest.raises(TransferError, match="out of memory"),
    ):
        await transfer_and_verify(sender, receiver, PROMPT)
    await transfer_and_verify(sender, receiver, PROMPT)


async def test_stalled_receiver_applies_backpressure_until_sender_times_out(worker_pair):
    sender, receiver = worker_pair
    await transfer_and_verify(sender, receiver)
    context = sender.transceiver._context
    context.settings = sender.settings.model_copy(update={"transfer_timeout_s": 0.5})
    key = make_transfer_key()
    receive_task = receiver.post_receive(key, *SINGLE_TOKENS)
    with block_kernel("scatter_kv"):
        with pytest.raises(TransferError, match="no progress"):
            await sender.send(key, receiver, *SINGLE_TOKENS)
        token_bytes = sender.read_bytes(SINGLE_TOKENS[0])[0].numel()
        assert sender.transceiver.bytes_sent <= 8 * token_bytes
    with pytest.raises(TransferError):
        await receive_task


async def test_long_transfer_does_not_block_short_one_on_same_connection(worker_pair):
    sender, receiver = worker_pair
    long_key, short_key, short_range = make_transfer_key(), make_transfer_key(), TokenRange(1, 0, 8)
    receive_tasks = [
        receiver.post_receive(long_key, *SINGLE_TOKENS),
        receiver.post_receive(short_key, short_range),
    ]
    long_batches = yield_batches(sender.get_spans(*SINGLE_TOKENS))
    long_send_task = sender.start_send(long_key, receiver, long_batches)
    await sender.send(short_key, receiver, short_range)
    assert not long_send_task.done()
    assert len(sender.transceiver._send_connections) == 1
    await asyncio.gather(long_send_task, *receive_tasks)


async def test_receiver_waits_for_commit_of_every_sending_rank(receiver):
    async with FakeKVWorker(num_ranks=2) as sender:
        key, spans = make_transfer_key(), sender.randomize_kv().get_spans(PROMPT)
        receive_task = receiver.post_receive(key, PROMPT)
        await sender.transceivers[0].send(key, receiver.endpoint, yield_batches(spans))
        assert not receive_task.done()
        await sender.transceivers[1].send(key, receiver.endpoint, yield_batches(spans))
        await receive_task

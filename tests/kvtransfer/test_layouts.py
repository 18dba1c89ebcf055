"""Transfers between workers with different block sizes, dtypes and tensor-parallel sizes."""

import asyncio
from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.core.layout import TokenRange, get_rank_kv_heads
from kvbaton.kernels.dtypes import DTYPES
from kvbaton.kvtransfer.frames import KVRegion, split_region
from kvbaton.kvtransfer.sender import route_heads
from kvbaton.kvtransfer.transports import grpc_stream, nixl_read, shared_memory, tcp
from support.kv_workers import (
    LAYOUT,
    FakeKVWorker,
    assert_same_kv,
    make_transfer_key,
    transfer_and_verify,
)

# (block size, dtype, number of ranks)
worker_configs = st.tuples(
    st.sampled_from([1, 3, 4, 16, 24, 256]),
    st.sampled_from(list(DTYPES)),
    st.sampled_from([1, 2, 4]),
)


@st.composite
def chunked_ranges(draw):
    """The receiver's missing range in each group, and the same tokens as shuffled chunks."""
    missing_ranges, chunks = [], []
    for group in (0, 1):
        boundaries = sorted(draw(st.sets(st.integers(0, 96), max_size=5)))
        if len(boundaries) > 1:
            missing_ranges.append(TokenRange(group, boundaries[0], boundaries[-1]))
            chunks += [TokenRange(group, start, end) for start, end in pairwise(boundaries)]
    return missing_ranges, draw(st.permutations(chunks))


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(worker_configs, worker_configs, st.sampled_from([1, 2, 4, 8]), chunked_ranges())
def test_transfer_preserves_kv_between_any_layouts(
    sender_config, receiver_config, num_kv_heads, ranges
):
    missing_ranges, chunks = ranges

    def create_worker(block_size, dtype, num_ranks, seed):
        layout = replace(
            LAYOUT, num_kv_heads=num_kv_heads, block_size_tokens=block_size, dtype=dtype
        )
        return FakeKVWorker(layout, num_ranks=num_ranks, seed=seed)

    async def run_transfer():
        async with (
            create_worker(*sender_config, seed=0) as sender,
            create_worker(*receiver_config, seed=1) as receiver,
        ):
            key = make_transfer_key()
            receive_tasks = receiver.post_receive_on_all_ranks(key, *missing_ranges)
            await asyncio.gather(sender.randomize_kv().send(key, receiver, *chunks), *receive_tasks)
        return sender, receiver

    sender, receiver = asyncio.run(run_transfer())

    sent_dtype, stored_dtype = DTYPES[sender.layout.dtype], DTYPES[receiver.layout.dtype]
    tolerance = {}
    # float8 is requantized even between equal dtypes, because the workers' scales differ.
    if sent_dtype != stored_dtype or sent_dtype.itemsize == 1:
        tolerance = {"rtol": torch.finfo(stored_dtype).eps, "atol": torch.finfo(stored_dtype).tiny}
    assert_same_kv(sender, receiver, *missing_ranges, **tolerance)
    num_tokens = sum(end - start for _, start, end in missing_ranges)
    num_layers, num_heads = len(LAYOUT.groups[0].layers), sum(map(len, receiver.heads_by_rank))
    num_values = num_tokens * num_layers * 2 * num_heads * LAYOUT.head_dim
    expected_bytes = num_values * sent_dtype.itemsize
    assert sum(transceiver.bytes_sent for transceiver in sender.transceivers) == expected_bytes
    assert (
        sum(transceiver.bytes_received for transceiver in receiver.transceivers) == expected_bytes
    )
    assert receiver.count_modified_bytes() <= num_values * stored_dtype.itemsize


async def test_float8_with_equal_scales_is_transferred_exactly():
    layout = replace(LAYOUT, dtype="float8")
    async with (
        FakeKVWorker(layout) as sender,
        FakeKVWorker(replace(layout, block_size_tokens=7)) as receiver,
    ):
        await transfer_and_verify(sender, receiver, TokenRange(0, 5, 90), TokenRange(1, 66, 90))


async def test_transfer_larger_than_all_staging_buffers_succeeds(transport, monkeypatch):
    for module in (grpc_stream, nixl_read, shared_memory, tcp):
        monkeypatch.setattr(module, "HOST_BUFFER_BYTES", 4 << 20)
    layout = replace(LAYOUT, num_kv_heads=8, head_dim=256, groups=LAYOUT.groups[:1])
    options = {"transport": transport, "max_tokens": 1300}
    async with (
        FakeKVWorker(layout, **options) as sender,
        FakeKVWorker(layout, seed=1, **options) as receiver,
    ):
        await transfer_and_verify(sender, receiver, TokenRange(0, 3, 1299))
        assert sender.transceiver.transports == {receiver.peer_info.instance_id: transport}
        assert receiver.transceiver.transports == {sender.peer_info.instance_id: transport}


@pytest.mark.parametrize("num_kv_heads", [1, 2, 4, 8, 16])
def test_each_receiving_rank_gets_each_head_from_exactly_one_sender(num_kv_heads):
    for num_senders, num_receivers in product([1, 2, 4, 8], repeat=2):
        received_heads = [[] for _ in range(num_receivers)]
        for rank in range(num_senders):
            for receiver, heads in route_heads(num_kv_heads, rank, num_senders, num_receivers):
                assert set(heads) <= set(get_rank_kv_heads(num_kv_heads, rank, num_senders))
                received_heads[receiver] += heads
        assert received_heads == [
            list(get_rank_kv_heads(num_kv_heads, rank, num_receivers))
            for rank in range(num_receivers)
        ]


@settings(max_examples=100, derandomize=True, database=None)
@given(st.integers(0, 40), st.integers(1, 40), st.integers(1, 9), st.integers(10, 900))
def test_split_region_respects_frame_size_and_covers_region_once(
    start, num_tokens, num_layers, max_frame_bytes
):
    bytes_per_layer_token = 10
    region = KVRegion(TokenRange(1, start, start + num_tokens), range(num_layers), range(2))
    frames = [
        list(product(frame.layers, range(frame.tokens.start, frame.tokens.end)))
        for frame in split_region(region, bytes_per_layer_token, max_frame_bytes)
    ]
    assert all(0 < bytes_per_layer_token * len(entries) <= max_frame_bytes for entries in frames)
    covered_entries = sorted(entry for entries in frames for entry in entries)
    assert covered_entries == list(product(range(num_layers), range(start, start + num_tokens)))

"""Transfers from another process, which is killed during the last one."""

import asyncio
import gc
import importlib.util
import json
import os
import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from kvbaton.core.errors import TransferError
from kvbaton.core.handshake import TransferKey
from kvbaton.core.layout import TokenRange
from support import kv_faults
from support.kv_workers import (
    LAYOUT,
    FakeKVWorker,
    assert_same_kv,
    make_transfer_key,
    transfer_and_verify,
)
from support.polling import wait_until

TEST_DIRECTORY = Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class TransportCase(NamedTuple):
    requested_transport: str
    expected_transport: str
    # Fields that differ from LAYOUT.
    sender_layout: dict
    receiver_layout: dict


async def transfer_then_kill_sender(cases, token_ranges, **options):
    async with AsyncExitStack() as stack:
        receivers, sender_configs = [], []
        for case in cases:
            worker_options = {"transport": case.requested_transport, **options}
            layout = replace(LAYOUT, **case.receiver_layout)
            receiver = FakeKVWorker(layout, seed=1, **worker_options)
            receivers.append(await stack.enter_async_context(receiver))
            sender_configs.append(
                {
                    "layout": case.sender_layout,
                    "options": worker_options,
                    "instance_id": receiver.peer_info.instance_id,
                    "address": receiver.endpoint.rank_addresses[0],
                    "token_ranges": token_ranges,
                }
            )
        committed_tasks, uncommitted_tasks = (
            [receiver.post_receive(key, *token_ranges) for receiver in receivers]
            for key in (TransferKey(b"committed", b""), TransferKey(b"uncommitted", b""))
        )
        python_path = f"{TEST_DIRECTORY.parent}{os.pathsep}{TEST_DIRECTORY.parents[1]}"
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            TEST_DIRECTORY / "remote_sender.py",
            json.dumps(sender_configs),
            env={**os.environ, "PYTHONPATH": python_path},
        )
        stack.push_async_callback(process.wait)
        stack.callback(lambda: process.returncode is None and process.kill())

        await asyncio.gather(*committed_tasks)
        for receiver, case in zip(receivers, cases, strict=True):
            # The same seed reproduces the remote sender's KV in this process.
            layout = replace(LAYOUT, **case.sender_layout)
            sender_replica = FakeKVWorker(layout, **options | {"device": "cpu"}).randomize_kv()
            is_converted = layout.dtype != receiver.layout.dtype
            tolerance = {"rtol": 1e-2, "atol": 1e-4} if is_converted else {}
            assert_same_kv(sender_replica, receiver, *token_ranges, **tolerance)
            assert list(receiver.transceiver.transports.values()) == [case.expected_transport], case
        await wait_until(lambda: all(map(has_open_transfer, receivers)))

        process.kill()
        for receive_task in uncommitted_tasks:
            with pytest.raises(TransferError, match="closed"):
                await asyncio.wait_for(receive_task, 30)
        await wait_until(
            lambda: not any(receiver.transceiver._receive_connections for receiver in receivers)
        )


def has_open_transfer(receiver):
    connections = receiver.transceiver._receive_connections
    return bool(connections) and all(connection._open_transfers for connection in connections)


def get_memfd_mappings():
    """After a sender dies, only this process's mappings can keep its memfds allocated."""
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in mappings if "memfd:kvbaton" in line}


async def test_killed_sender_fails_transfers_immediately_and_leaks_no_shared_memory():
    forced_transports = ["tcp", "grpc"]
    if importlib.util.find_spec("nixl"):
        forced_transports.append("nixl")
    cases = [
        TransportCase("auto", "shm", {}, {}),
        *(TransportCase(name, name, {}, {}) for name in forced_transports),
    ]
    initial_mappings = get_memfd_mappings()
    await transfer_then_kill_sender(cases, [TokenRange(0, 3, 90), TokenRange(1, 67, 90)])
    await wait_until(lambda: get_memfd_mappings() <= initial_mappings)


@pytest.mark.gpu
async def test_gpu_transfer_works_on_every_transport_and_survives_killed_sender():
    layout = {"num_kv_heads": 8, "head_dim": 128, "dtype": "bfloat16", "block_size_tokens": 16}
    cases = [
        TransportCase("auto", "cuda_ipc", layout, layout | {"block_size_tokens": 24}),
        TransportCase("auto", "cuda_ipc", layout | {"dtype": "float8"}, layout),
        *(TransportCase(name, name, layout, layout) for name in ("shm", "tcp", "grpc")),
    ]
    token_ranges = [TokenRange(0, 3, 4999), TokenRange(1, 4976, 4999)]
    await transfer_then_kill_sender(
        cases, token_ranges, device="cuda:0", max_tokens=5000, transfer_timeout_s=120
    )
    assert torch.ones(4, device="cuda:0").sum() == 4


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cuda:0", "cuda:0"), ("cuda:0", "cpu"), ("cpu", "cuda:0")])
async def test_gpu_transfer_falls_back_to_shm_and_detects_bit_flip(devices):
    """A process cannot open its own CUDA IPC handle, and a CPU cache cannot use one."""
    prompt = TokenRange(0, 5, 90)
    async with (
        FakeKVWorker(device=devices[0]) as sender,
        FakeKVWorker(device=devices[1], seed=1) as receiver,
    ):
        await transfer_and_verify(sender, receiver, prompt)
        assert list(sender.transceiver.transports.values()) == ["shm"]
        key = make_transfer_key()
        receive_task = receiver.post_receive(key, prompt)
        with kv_faults.corrupt_frame("flip_bit"), pytest.raises(TransferError, match="checksum"):
            await sender.send(key, receiver, prompt)
        assert isinstance(receive_task.exception(), TransferError)

"""Injects faults into the KV frames that this process sends, on any transport.

Each injector is a context manager, and also affects connections that are already open. It applies
to `transceiver` or, by default, to every KVTransceiver in the process.
"""

import asyncio
import random
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from kvbaton.kvtransfer.frames import encode_transfer_key
from kvbaton.kvtransfer.send_connection import SendConnection
from kvbaton.proto.v1.transfer_pb2 import CarryRequest
from support.polling import wait_until

_pack_frame = SendConnection.pack_frame


@dataclass
class InjectionRecord:
    num_frames: int = 0
    num_injected: int = 0


def _make_keepalive(key):
    return CarryRequest(ticket=encode_transfer_key(key))


async def _disconnect_mid_frame(connection, key, region, blocks):
    half_region = region._replace(layers=region.layers[: max(1, len(region.layers) // 2)])
    connection.enqueue_request(await _pack_frame(connection, key, half_region, blocks))
    await wait_until(lambda: connection._send_queue.empty() and not connection._in_flight_buffers)
    connection.close("the test closed the connection")
    return _make_keepalive(key)


async def _drop_frame(connection, key, region, blocks):
    return _make_keepalive(key)


async def _duplicate_frame(connection, *arguments):
    connection.enqueue_request(await _pack_frame(connection, *arguments))
    return await _pack_frame(connection, *arguments)


async def _truncate_payload(connection, *arguments):
    request = await _pack_frame(connection, *arguments)
    request.frame.payload_bytes -= 4
    return request


async def _flip_payload_bit(connection, *arguments):
    request = await _pack_frame(connection, *arguments)
    byte = connection._transport.buffers[request.frame.slot, request.frame.payload_bytes // 2]
    with torch.inference_mode():
        byte.bitwise_xor_(1).item()  # item() synchronizes a GPU.
    return request


FAULTS = {
    "disconnect": _disconnect_mid_frame,
    "drop": _drop_frame,
    "duplicate": _duplicate_frame,
    "truncate": _truncate_payload,
    "flip_bit": _flip_payload_bit,
}


@contextmanager
def _patch_pack_frame(replacement, transceiver, first_frame_index=0, max_injections=None):
    record = InjectionRecord()

    async def pack_frame(connection, *arguments):
        if transceiver is not None and connection.context is not transceiver._context:
            return await _pack_frame(connection, *arguments)
        record.num_frames += 1
        if record.num_frames <= first_frame_index or record.num_injected == max_injections:
            return await _pack_frame(connection, *arguments)
        record.num_injected += 1
        return await replacement(connection, *arguments)

    with mock.patch.object(SendConnection, "pack_frame", pack_frame):
        yield record


def corrupt_frame(fault, transceiver=None, *, frame_index=0):
    """Apply `FAULTS[fault]` to one frame, counted from now. Yields an InjectionRecord."""
    return _patch_pack_frame(FAULTS[fault], transceiver, frame_index, max_injections=1)


def corrupt_all_frames(fault, transceiver=None):
    return _patch_pack_frame(FAULTS[fault], transceiver)


def edit_frame_header(edit, transceiver=None):
    """Call `edit` on the next Frame message, after its checksum was computed."""

    async def pack_and_edit(connection, *arguments):
        request = await _pack_frame(connection, *arguments)
        edit(request.frame)
        return request

    return _patch_pack_frame(pack_and_edit, transceiver, max_injections=1)


def delay_frames(max_delay_s, transceiver=None, seed=0):
    """Delay every frame by a random time of up to `max_delay_s`."""
    rng = random.Random(seed)

    async def delay_and_pack(connection, *arguments):
        await asyncio.sleep(rng.uniform(0, max_delay_s))
        return await _pack_frame(connection, *arguments)

    return _patch_pack_frame(delay_and_pack, transceiver)


@contextmanager
def stall_frame(transceiver=None, *, frame_index=0):
    """Hold one packed frame, and block its transfer, until the `with` block exits.

    Yields an event that is set once the frame is held. On exit the frame is sent, even if its
    transfer has ended in the meantime.
    """
    stalled_event, release_event, held_requests = asyncio.Event(), asyncio.Event(), []

    async def pack_and_hold(connection, key, *arguments):
        held_requests.append((connection, await _pack_frame(connection, key, *arguments)))
        stalled_event.set()
        await release_event.wait()
        return _make_keepalive(key)

    with _patch_pack_frame(pack_and_hold, transceiver, frame_index, max_injections=1):
        try:
            yield stalled_event
        finally:
            for connection, request in held_requests:
                connection.enqueue_request(request)
            release_event.set()

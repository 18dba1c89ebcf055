"""Protocol conformance: a sender written only from docs/transfer.md, without kvtransfer's code."""

import struct

import numpy as np
import pytest
import torch
import xxhash

from kvbaton.core.layout import TokenRange
from kvbaton.proto.codec import encode_peer_info
from kvbaton.proto.rpc import build_token_metadata, open_channel
from kvbaton.proto.v1.transfer_pb2 import CarryRequest, CarryResponse
from support.kv_workers import CLUSTER_TOKEN, make_transfer_key


@pytest.mark.parametrize("split_axis", [0, 2], ids=["layers", "heads"])
async def test_receiver_accepts_sender_written_from_specification(sender, receiver, split_axis):
    key, tokens = make_transfer_key(), TokenRange(1, 5, 12)
    receive_task = receiver.post_receive(key, tokens)
    values = np.random.default_rng(0).normal(size=(2, 2, 2, 7, 8)).astype("<f2")

    async with open_channel(receiver.endpoint.rank_addresses[0], sender.settings) as channel:
        carry = channel.stream_stream("/kvbaton.proto.v1.TransferService/Carry")
        call = carry(metadata=build_token_metadata(CLUSTER_TOKEN))

        async def write_request(payload=None, **fields):
            await call.write(CarryRequest(**fields).SerializeToString())
            if payload:
                await call.write(payload)

        async def read_response():
            return CarryResponse.FromString(await call.read())

        instance_id = (await read_response()).hello.instance_id
        await write_request(
            greeting={"hello": encode_peer_info(sender.peer_info), "destination_id": instance_id}
        )
        await write_request(
            offer={"transport": "grpc", "checksum": "xxh3_64", "num_slots": 2, "slot_bytes": 512}
        )
        await write_request(b"?" * 32, probe={"expected": b"?" * 32})
        assert [(await read_response()).answer.refusal for _ in range(3)] == ["", "", ""]

        await write_request(ticket=vars(key), open={"heads": {"end": 2}})
        for index in (1, 0):
            payload = values.take([index], split_axis).tobytes()
            layers = (index, index + 1) if split_axis == 0 else (0, 2)
            heads = (index, index + 1) if split_axis == 2 else (0, 2)
            checksum_input = struct.pack(
                "<Q7I", xxhash.xxh3_64_intdigest(payload), *tokens, *layers, *heads
            )
            checksum_input += b"float16" + key.transfer_id + key.content_digest
            frame = {
                "tokens": tokens._asdict(),
                "layers": {"start": layers[0], "end": layers[1]},
                "heads": {"start": heads[0], "end": heads[1]},
                "dtype": "float16",
                "slot": index,
                "payload_bytes": len(payload),
                "checksum": xxhash.xxh3_64_intdigest(checksum_input),
            }
            await write_request(payload, ticket=vars(key), frame=frame)
        await write_request(ticket=vars(key), commit={})
        await receive_task
        merged_responses = CarryResponse()
        while not merged_responses.outcomes:
            merged_responses.MergeFrom(await read_response())

    assert merged_responses.released_slots == [1, 0]
    assert merged_responses.outcomes[0].HasField("committed")
    stored_values = receiver.read_bytes(tokens)[0].contiguous().view(torch.float32)
    assert np.array_equal(stored_values.numpy(), values)

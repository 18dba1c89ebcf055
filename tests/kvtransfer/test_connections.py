"""Authentication, the handshake, transport negotiation and malformed messages."""

import asyncio
import fcntl
import os
import random
import re
import shutil
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from enum import IntEnum
from unittest import mock

import grpc
import pytest

from kvbaton.core.errors import TransferError
from kvbaton.core.handshake import WeightsVersion
from kvbaton.core.layout import TokenRange
from kvbaton.kvtransfer.frames import encode_transfer_key
from kvbaton.kvtransfer.handshake import initiate_handshake, negotiate_transport
from kvbaton.kvtransfer.stream import SERVICE_NAME, open_client_stream
from kvbaton.kvtransfer.transports import nixl_read, shared_memory, tcp
from kvbaton.proto.rpc import open_channel, open_server
from kvbaton.proto.v1.transfer_pb2 import (
    Answer,
    CarryRequest,
    CarryResponse,
    Frame,
    MemoryFile,
    NixlMemory,
    Offer,
)
from support.kv_workers import (
    CLUSTER_TOKEN,
    LAYOUT,
    FakeKVWorker,
    get_listening_addresses,
    make_transfer_key,
    transfer_and_verify,
)

PROMPT = TokenRange(0, 0, 40)
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class SetupStage(IntEnum):
    CONNECTED = 0
    HANDSHAKE_DONE = 1
    TRANSPORT_NEGOTIATED = 2


@asynccontextmanager
async def open_raw_stream(sender, receiver, stage):
    """Yield the message stream of a connection whose setup has reached `stage`."""
    (address,) = receiver.endpoint.rank_addresses
    context = sender.transceiver._context
    async with open_channel(address, sender.settings) as channel, AsyncExitStack() as exit_stack:
        stream = open_client_stream(channel, CLUSTER_TOKEN)
        if stage >= SetupStage.HANDSHAKE_DONE:
            await initiate_handshake(context, stream, receiver.peer_info.instance_id)
        if stage >= SetupStage.TRANSPORT_NEGOTIATED:
            await negotiate_transport(context, stream, address, exit_stack)
        yield stream


async def write_and_get_error(stream, *messages):
    for message in messages:
        await stream.write(message)
    with pytest.raises(grpc.aio.AioRpcError) as exc_info:
        while True:
            await stream.read()
    return exc_info.value


def serialize_frame(**fields):
    request = CarryRequest(ticket=encode_transfer_key(make_transfer_key()), frame=Frame(**fields))
    return request.SerializeToString()


async def get_negotiated_transport(sender, receiver):
    await transfer_and_verify(sender, receiver, PROMPT)
    return sender.transceiver.transports[receiver.peer_info.instance_id]


@pytest.mark.parametrize(
    ("error_pattern", "changed_fields"),
    [
        ("num_kv_heads", {"layout": replace(LAYOUT, num_kv_heads=4)}),
        ("model config rope", {"model_config": {"rope": "2"}}),
        ("weights fingerprint", {"weights": WeightsVersion("other", "float32")}),
        ("wire version", {"wire_version": 2}),
        ("required_features", {"required_features": frozenset({"unknown_feature"})}),
        ("Hello.weights is missing", {"weights": None}),
    ],
)
async def test_incompatible_peer_is_rejected_until_it_matches(
    sender, receiver, error_pattern, changed_fields
):
    compatible_info = sender.peer_info
    sender.peer_info = replace(compatible_info, **changed_fields)
    with pytest.raises(TransferError, match=f"FAILED_PRECONDITION.*{error_pattern}"):
        await sender.send(make_transfer_key(), receiver, PROMPT)
    sender.peer_info = replace(compatible_info, offered_features=frozenset({"future_feature"}))
    await transfer_and_verify(sender, receiver, PROMPT)


async def test_sender_without_cluster_token_is_rejected(worker_pair, transport):
    sender, receiver = worker_pair
    key = make_transfer_key()
    receive_task = receiver.post_receive(key, PROMPT)
    async with FakeKVWorker(transport=transport, token="") as unauthenticated_sender:
        with pytest.raises(TransferError, match="UNAUTHENTICATED"):
            await unauthenticated_sender.randomize_kv().send(key, receiver, PROMPT)
    assert receiver.count_modified_bytes() == 0
    await asyncio.gather(receive_task, sender.send(key, receiver, PROMPT))


async def test_tcp_socket_without_cluster_token_is_closed(receiver):
    connect, unauthenticated_sockets = tcp.TcpSender.connect, []

    async def connect_after_unauthenticated_socket(transport, address, answer):
        reader, writer = await asyncio.open_connection("127.0.0.1", answer.tcp_port)
        unauthenticated_sockets.append((reader, writer))
        writer.write(tcp.compute_signature("wrong token", answer.tcp_challenge, 0))
        await connect(transport, address, answer)

    async with (
        FakeKVWorker(transport="tcp") as sender,
        open_raw_stream(sender, receiver, SetupStage.HANDSHAKE_DONE) as stream,
        AsyncExitStack() as exit_stack,
    ):
        context = sender.transceiver._context
        with mock.patch.object(tcp.TcpSender, "connect", connect_after_unauthenticated_socket):
            await negotiate_transport(context, stream, "127.0.0.1:1", exit_stack)
        reader, writer = unauthenticated_sockets[0]
        assert await reader.read() == b""
        writer.close()


async def test_unparsable_message_gets_invalid_argument_at_every_stage(worker_pair):
    for stage in SetupStage:
        async with open_raw_stream(*worker_pair, stage) as stream:
            error = await write_and_get_error(stream, b"\xff\xff\xff")
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "cannot parse 3 bytes as kvbaton.proto.v1.CarryRequest" in error.details()
    await transfer_and_verify(*worker_pair, PROMPT)


async def test_fuzzed_messages_raise_only_typed_errors_and_write_no_kv(receiver, caplog):
    rng = random.Random(0)
    async with FakeKVWorker(transport="grpc") as sender:
        for attempt in range(90):
            mutated_frame = bytearray(serialize_frame(payload_bytes=8, dtype="float32"))
            mutated_frame[rng.randrange(len(mutated_frame))] = rng.randrange(256)
            message = rng.choice([bytes(mutated_frame), rng.randbytes(rng.randrange(30))])
            async with open_raw_stream(sender, receiver, SetupStage(attempt % 3)) as stream:
                await write_and_get_error(stream, message, b"", b"\xff")
        # Only the exception types that the transceiver handles increment this counter.
        assert receiver.transceiver.num_failures >= 90
        assert "Unexpected" not in caplog.text  # gRPC's log line for an unhandled exception.
        assert receiver.count_modified_bytes() == 0
        await transfer_and_verify(sender, receiver, PROMPT)


async def test_frame_outside_staging_buffers_closes_connection(worker_pair):
    for fields in ({"slot": 64, "payload_bytes": 8}, {"payload_bytes": 2**40}):
        async with open_raw_stream(*worker_pair, SetupStage.TRANSPORT_NEGOTIATED) as stream:
            error = await write_and_get_error(stream, serialize_frame(**fields))
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "slot" in error.details()
    await transfer_and_verify(*worker_pair, PROMPT)


@requires_linux
async def test_invalid_offer_is_rejected(sender, receiver, tmp_path):
    def make_shm_fields(descriptor, name="x"):
        memory_file = MemoryFile(pid=os.getpid(), descriptor=descriptor, name=name)
        return {"transport": "shm", "memory_file": memory_file}

    unsealed_memfd = shared_memory.create_memfd("kvbaton-x")
    os.ftruncate(unsealed_memfd, 64)
    with (tmp_path / "file").open("wb") as regular_file, os.fdopen(unsealed_memfd):
        cases = [
            ("accepts only cuda_ipc, shm", {"transport": "unknown"}),
            ("checksum xxh3_64", {"checksum": "none"}),
            ("num_slots=0", {"num_slots": 0}),
            (f"slot_bytes={2**40}", {"slot_bytes": 2**40}),
            ("not on a GPU", {"transport": "cuda_ipc", "checksum": "weighted_sum_64"}),
            ("not visible", make_shm_fields(regular_file.fileno())),
            ("not visible", make_shm_fields(unsealed_memfd, "y")),
            ("lacks F_SEAL_SHRINK", make_shm_fields(unsealed_memfd)),
            ("RDMA|NIXL", {"transport": "nixl", "nixl_memory": NixlMemory(agent_metadata=b"?")}),
        ]
        valid_offer = {"transport": "grpc", "checksum": "xxh3_64", "num_slots": 1, "slot_bytes": 64}
        async with open_raw_stream(sender, receiver, SetupStage.HANDSHAKE_DONE) as stream:
            for error_pattern, fields in cases:
                request = CarryRequest(offer=Offer(**valid_offer | fields))
                await stream.write(request.SerializeToString())
                rejection_reason = CarryResponse.FromString(await stream.read()).answer.refusal
                assert re.search(error_pattern, rejection_reason), rejection_reason


@pytest.mark.parametrize("first_response", [b"\xff\xff", b"", None])
async def test_sending_to_non_worker_server_raises_transfer_error(sender, receiver, first_response):
    async def serve_call(_requests, call):
        await call.write(first_response)
        await call.read()
        await call.write(CarryResponse(answer=Answer()).SerializeToString())

    server, port = open_server(receiver.settings, 0, CLUSTER_TOKEN)
    methods = {}
    if first_response is not None:
        methods["Carry"] = grpc.stream_stream_rpc_method_handler(serve_call)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, methods)])
    await server.start()
    receiver.endpoint = replace(receiver.endpoint, rank_addresses=(f"127.0.0.1:{port}",))
    with pytest.raises(TransferError, match=r"CarryResponse|wire version|UNIMPLEMENTED"):
        await sender.send(make_transfer_key(), receiver, PROMPT)
    await server.stop(1)


async def test_addresses_in_wrong_rank_order_are_rejected(sender):
    async with FakeKVWorker(num_ranks=2) as receiver:
        reversed_addresses = receiver.endpoint.rank_addresses[::-1]
        receiver.endpoint = replace(receiver.endpoint, rank_addresses=reversed_addresses)
        with pytest.raises(TransferError, match="this rank holds heads"):
            await transfer_and_verify(sender, receiver, PROMPT)
        assert receiver.count_modified_bytes() == 0


@requires_linux
async def test_auto_selects_first_transport_that_passes_probe(receiver):
    def map_private_memory(context, descriptor, *shape):
        return context.allocate_host_buffers(*shape).zero_()

    # Each patch breaks the previously selected transport, and stays in effect.
    cases = [
        ("shm", mock.patch.object(nixl_read, "_has_rdma", lambda: False)),
        ("tcp", mock.patch.object(shared_memory, "_map_buffers", map_private_memory)),
        ("grpc", mock.patch.object(socket, "create_connection", side_effect=TimeoutError)),
    ]
    async with AsyncExitStack() as stack:
        for expected_transport, patch in cases:
            stack.enter_context(patch)
            sender = await stack.enter_async_context(FakeKVWorker())
            assert await get_negotiated_transport(sender, receiver) == expected_transport


@requires_linux
async def test_shm_works_on_python_built_without_memfd_support(sender, receiver, monkeypatch):
    for module in (os, fcntl):
        for name in dir(module):
            if "memfd" in name or "MFD_" in name or "SEAL" in name:
                monkeypatch.delattr(module, name)
    assert await get_negotiated_transport(sender, receiver) == "shm"


@pytest.mark.parametrize(
    ("sender_transport", "receiver_transport"),
    [("grpc", "auto"), ("auto", "grpc")],
    ids=["sender", "receiver"],
)
async def test_either_side_can_force_transport(sender_transport, receiver_transport):
    async with (
        FakeKVWorker(transport=sender_transport) as sender,
        FakeKVWorker(transport=receiver_transport) as receiver,
    ):
        assert await get_negotiated_transport(sender, receiver) == "grpc"


@pytest.mark.parametrize(
    ("sender_transport", "receiver_transport", "cause"),
    [("cuda_ipc", "auto", "not on a GPU"), ("tcp", "grpc", "tcp: the receiver accepts only grpc")],
)
async def test_unusable_forced_transport_reports_cause(sender_transport, receiver_transport, cause):
    async with (
        FakeKVWorker(transport=sender_transport) as sender,
        FakeKVWorker(transport=receiver_transport) as receiver,
    ):
        with pytest.raises(TransferError, match=f"{cause}.*set transport to auto"):
            await sender.send(make_transfer_key(), receiver, PROMPT)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_cluster_tls_disables_plaintext_transports(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    arguments = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    await asyncio.to_thread(subprocess.run, [*command.split(), *arguments], check=True)
    tls_settings = {"cluster_tls_cert": cert, "cluster_tls_key": key, "cluster_tls_ca": cert}
    async with FakeKVWorker(**tls_settings) as receiver:
        async with FakeKVWorker(transport="grpc", **tls_settings) as sender:
            await transfer_and_verify(sender, receiver, PROMPT)
        cases = [
            ("'tcp' is unencrypted", {"transport": "tcp", **tls_settings}),
            ("'nixl' is unencrypted", {"transport": "nixl", **tls_settings}),
            ("UNAVAILABLE", {}),
        ]
        for error_pattern, settings in cases:
            async with FakeKVWorker(**settings) as sender:
                with pytest.raises(TransferError, match=error_pattern):
                    await sender.send(make_transfer_key(), receiver, PROMPT)


async def test_listeners_bind_only_configured_host(transport):
    initial_addresses = get_listening_addresses()
    async with (
        FakeKVWorker(transport=transport) as sender,
        FakeKVWorker(transport=transport) as receiver,
    ):
        await transfer_and_verify(sender, receiver, PROMPT)
        new_addresses = get_listening_addresses() - initial_addresses
        assert {host.removeprefix("::ffff:") for host, _ in new_addresses} == {"127.0.0.1"}
    assert get_listening_addresses() <= initial_addresses

"""Routers and workers accept only compatible peers, and name the mismatch when they reject one."""

import asyncio
import contextlib
import json

import grpc
import pytest
import pytest_asyncio
from safetensors.numpy import load_file, save_file

from kvbaton.core.cluster_token import get_cluster_token
from kvbaton.core.errors import IncompatiblePeerError
from kvbaton.proto.codec import encode_peer_info
from kvbaton.proto.rpc import build_token_metadata, get_control_method_path
from kvbaton.proto.v1 import control_pb2
from support.checkpoints import copy_checkpoint, get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.decoding import make_random_prompt
from support.deployments import send_and_verify
from support.polling import wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")

# Far below start_timeout_s, which is how long a worker retries an unreachable router.
REJECTION_TIMEOUT_S = 30
UNKNOWN_FIELD = b"\xc2\x3e\x03new"
GARBAGE = b"\xff\xfe not protobuf"


def add_unknown_fields(hello):
    hello.MergeFromString(UNKNOWN_FIELD)
    hello.kv_layout.MergeFromString(UNKNOWN_FIELD)
    hello.offered_features.append("new_feature")
    hello.build = "99.0"


INVALID_HANDSHAKES = {
    "missing value": (
        lambda hello: hello.weights.ClearField("version"),
        "Weights.version is missing",
    ),
    "missing version": (
        lambda hello: hello.ClearField("wire_version"),
        "Hello.wire_version is missing",
    ),
    "unknown feature": (
        lambda hello: hello.required_features.append("new_feature"),
        "requires .'new_feature",
    ),
    "other version": (
        lambda hello: setattr(hello, "wire_version", 2),
        "wire version differs: .* 2 .* 1",
    ),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster():
    async with LocalCluster(get_tiny_checkpoint()) as cluster:
        yield cluster


async def assert_serving(cluster):
    workers = cluster.router.dispatcher.registry.workers
    await wait_until(lambda: len(workers) == 2)
    await send_and_verify(cluster, (make_random_prompt(20), make_greedy_config(2)))


async def assert_worker_fails_handshake(worker, pattern):
    with pytest.raises(IncompatiblePeerError, match=pattern) as raised:
        await asyncio.wait_for(worker.task, REJECTION_TIMEOUT_S)
    return raised.value


def encode_registration(cluster, mutate):
    message = cluster.gen[0].runtime.build_registration("gen")
    message.hello.instance_id = "mock"
    mutate(message.hello)
    return control_pb2.JoinRequest(introduction=message).SerializeToString()


async def send_to_router(cluster, first_message):
    """Send `first_message` as a mock worker, and return the router's response."""
    async with grpc.aio.insecure_channel(cluster.control_address) as channel:
        join = channel.stream_stream(get_control_method_path("Join"))
        call = join(metadata=build_token_metadata(get_cluster_token()), timeout=REJECTION_TIMEOUT_S)
        await call.write(first_message)
        return control_pb2.JoinResponse.FromString(await call.read())


@contextlib.asynccontextmanager
async def start_mock_router(response, package="kvbaton.proto.v1"):
    """Respond to each registration with `response`. Yield the address and the later messages."""
    later_messages = []

    async def join(_requests, call):
        await call.read()
        await call.write(response)
        while isinstance(data := await call.read(), bytes):
            later_messages.append(control_pb2.JoinRequest.FromString(data))

    methods = {"Join": grpc.stream_stream_rpc_method_handler(join)}
    handler = grpc.method_handlers_generic_handler(f"{package}.ControlService", methods)
    server = grpc.aio.server(handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}", later_messages
    finally:
        await server.stop(None)


def encode_router_handshake(cluster, mutate):
    hello = encode_peer_info(cluster.router.dispatcher.registry.peer_info)
    mutate(hello)
    return control_pb2.JoinResponse(hello=hello).SerializeToString()


async def test_router_accepts_unknown_optional_fields_and_features(cluster):
    response = await send_to_router(cluster, encode_registration(cluster, add_unknown_fields))
    assert response.hello.wire_version == 1
    await assert_serving(cluster)


async def test_worker_accepts_unknown_optional_fields_and_features(cluster):
    handshake = encode_router_handshake(cluster, add_unknown_fields)
    async with start_mock_router(handshake) as (address, later_messages):
        worker = cluster.start_worker("gen", router_address=address)
        await wait_until(lambda: later_messages or worker.task.done())
        await worker.kill()
    assert later_messages[0].HasField("report")


@pytest.mark.parametrize("fault", [*INVALID_HANDSHAKES, "no weights", "garbage"])
async def test_router_rejects_an_invalid_handshake_and_keeps_serving(cluster, fault):
    worker_only_faults = {
        "no weights": (lambda hello: hello.ClearField("weights"), "Hello.weights is missing")
    }
    mutate, reason = (INVALID_HANDSHAKES | worker_only_faults).get(fault, (None, "wire version 1"))
    with pytest.raises(grpc.aio.AioRpcError, match=reason) as raised:
        await send_to_router(cluster, encode_registration(cluster, mutate) if mutate else GARBAGE)
    assert raised.value.code() is grpc.StatusCode.FAILED_PRECONDITION
    await assert_serving(cluster)


@pytest.mark.parametrize("fault", INVALID_HANDSHAKES)
async def test_worker_rejects_an_invalid_handshake(cluster, fault):
    mutate, reason = INVALID_HANDSHAKES[fault]
    handshake = encode_router_handshake(cluster, mutate)
    async with start_mock_router(handshake) as (address, later_messages):
        worker = cluster.start_worker("gen", router_address=address)
        await assert_worker_fails_handshake(worker, reason)
    assert later_messages == []


@pytest.mark.parametrize(
    ("response", "package"),
    [
        (b"", "kvbaton.proto.v2"),
        *((data, "kvbaton.proto.v1") for data in (GARBAGE, b"", b"\x12\x00")),
    ],
    ids=["another major version", "garbage", "an empty message", "commands"],
)
async def test_worker_exits_if_a_grpc_peer_sends_no_handshake(cluster, response, package):
    async with start_mock_router(response, package) as (address, _):
        worker = cluster.start_worker("ctx", router_address=address)
        await assert_worker_fails_handshake(worker, "wire version 1")


@pytest.mark.parametrize("closes_connection", [True, False], ids=["closes", "stays_open"])
@pytest.mark.parametrize(
    "response",
    [b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n", b"SSH-2.0-mock\r\n", GARBAGE * 9],
    ids=["http", "banner", "garbage"],
)
async def test_worker_exits_if_the_peer_uses_another_protocol(cluster, response, closes_connection):
    async def handle_connection(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.read(1024)
            writer.write(response)
            if not closes_connection:
                await reader.read()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        worker = cluster.start_worker("gen", router_address=address)
        await assert_worker_fails_handshake(worker, "wire version 1")


@pytest.mark.parametrize("port", ["http_port", "grpc_port"])
async def test_worker_exits_if_pointed_at_a_public_port(cluster, port):
    address = f"127.0.0.1:{getattr(cluster.router, port)}"
    worker = cluster.start_worker("gen", router_address=address)
    await assert_worker_fails_handshake(worker, "wire version 1")


def flip_one_weight_bit(tmp_path):
    model_directory = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    tensors = load_file(model_directory / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"].view("uint32")[77, 33] ^= 1
    save_file(tensors, model_directory / "model.safetensors")
    return {"model": str(model_directory)}


def swap_two_tokens(tmp_path):
    path = copy_checkpoint(get_tiny_checkpoint(), tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["X"], vocabulary["Y"] = vocabulary["Y"], vocabulary["X"]
    path.write_text(json.dumps(tokenizer))
    return {"model": str(path.parent)}


MISMATCHES = {
    "dtype": lambda _: {"dtype": "bfloat16"},
    "num_kv_heads": lambda _: {"model": str(get_tiny_checkpoint(num_key_value_heads=4))},
    "rope": lambda _: {"model": str(get_tiny_checkpoint(rope_theta=10001.0))},
    "tokenizer": swap_two_tokens,
    "weights": flip_one_weight_bit,
}


@pytest.mark.parametrize("role", ["ctx", "gen"])
@pytest.mark.parametrize("name", MISMATCHES)
async def test_mismatched_worker_is_rejected_and_the_cluster_keeps_serving(
    cluster, tmp_path, name, role
):
    worker = cluster.start_worker(role, **MISMATCHES[name](tmp_path))
    pattern = f"{name}.* differs: the worker has .+ but the cluster has .+; "
    error = await assert_worker_fails_handshake(worker, pattern)
    assert cluster.router.dispatcher.get_status().refusals[-1].reason in str(error)
    await assert_serving(cluster)


async def test_worker_with_a_copy_of_the_checkpoint_joins_and_sends_kv(tmp_path):
    async with LocalCluster(get_tiny_checkpoint(), ctx=0) as cluster:
        ctx = await cluster.add_worker(
            "ctx", model=str(copy_checkpoint(get_tiny_checkpoint(), tmp_path))
        )
        await assert_serving(cluster)
        assert ctx.runtime.transceiver.bytes_sent > 0


async def test_kv_transfer_between_different_kv_dtypes_keeps_the_tokens():
    prompt = make_random_prompt(40)
    async with LocalCluster(get_tiny_checkpoint(), ctx=0, kv_cache_dtype="float16") as cluster:
        expected = await cluster.generate_tokens(prompt, 8, cache_salt="aggregated")
        ctx = await cluster.add_worker("ctx", kv_cache_dtype="float32")
        assert await cluster.generate_tokens(prompt, 8) == expected
        assert ctx.runtime.transceiver.bytes_sent > 0
        assert ctx.runtime.transceiver.num_failures == 0

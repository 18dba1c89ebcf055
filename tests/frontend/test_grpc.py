"""The gRPC server at the wire level: status codes, trailers, health and reflection."""

import asyncio

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvbaton import SamplingConfig
from kvbaton.core.errors import InvalidRequestError, OverloadedError
from kvbaton.proto.v1 import inference_pb2 as pb
from kvbaton.proto.v1 import sampling_pb2
from support.checkpoints import VOCAB_SIZE
from support.frontend import start_frontend

SERVICE = "kvbaton.proto.v1.InferenceService"
FIELD_999 = b"\xb8\x3e\x01"
USER_MESSAGE = {"role": "user", "content": "Hi"}


@pytest.fixture
async def channel(frontend):
    async with grpc.aio.insecure_channel(frontend.grpc_address) as grpc_channel:
        yield grpc_channel


async def get_rpc_error(channel, data):
    with pytest.raises(grpc.RpcError) as exc_info:
        await channel.unary_unary(f"/{SERVICE}/Generate")(data)
    return exc_info.value


@pytest.mark.parametrize(
    ("fields", "expected_field"),
    [
        ({}, "prompt"),
        ({"token_ids": {"ids": [-1]}}, "prompt"),
        ({"token_ids": {"ids": [VOCAB_SIZE]}}, "prompt"),
        ({"text": "X", "sampling": {"temperature": float("nan")}}, "temperature"),
        ({"text": "X", "sampling": {"logit_bias": {VOCAB_SIZE: 1}}}, "logit_bias"),
        ({"text": "X", "sampling": {"stop_token_ids": [-1]}}, "stop_token_ids"),
        ({"text": "X", "sampling": {"regex": "é" * 20_000 + "("}}, "regex"),
        (
            {"text": "X", "sampling": sampling_pb2.SamplingConfig.FromString(FIELD_999)},
            "SamplingConfig field 999",
        ),
        ({"chat": {}}, "messages"),
        ({"chat": {"messages": [pb.ChatMessage.FromString(FIELD_999)]}}, "ChatMessage field 999"),
        (
            {"chat": {"messages": [USER_MESSAGE], "tools": [{"name": "f", "parameters": "{"}]}},
            "parameters",
        ),
        ({"chat": {"messages": [USER_MESSAGE], "required_tool": "f"}}, "tool_choice"),
    ],
)
async def test_invalid_request_returns_invalid_argument_with_field_name(
    channel, fields, expected_field
):
    error = await get_rpc_error(channel, pb.GenerateRequest(**fields).SerializeToString())
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert error.details().startswith(expected_field)


@pytest.mark.parametrize("data", [b"\xff\xff", b"\x0a\x01\xff", b"\x0a\x01X" + FIELD_999])
async def test_malformed_message_returns_invalid_argument(channel, data):
    assert (await get_rpc_error(channel, data)).code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_overload_sets_retry_pushback_trailer(frontend, channel):
    frontend.dispatcher.submit_error = OverloadedError("full", 1.5)
    error = await get_rpc_error(channel, pb.GenerateRequest(text="X").SerializeToString())
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert error.trailing_metadata()["grpc-retry-pushback-ms"] == "1500"


async def test_oversized_request_is_reported_as_invalid_not_overloaded():
    async with start_frontend(max_request_mb=1) as frontend:
        with pytest.raises(InvalidRequestError, match="1048576"):
            await frontend.client.generate("X" * 2_000_000)


async def test_burst_beyond_default_pending_call_limit_succeeds(frontend):
    calls = [frontend.client.generate("X", SamplingConfig(max_tokens=1)) for _ in range(1500)]
    assert {reply.text for reply in await asyncio.gather(*calls)} == {"H"}


async def test_health_reflects_dispatcher_state(frontend, channel):
    health, response_type = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
    watch = health.Watch(health_pb2.HealthCheckRequest(service=SERVICE))
    statuses = {True: response_type.SERVING, False: response_type.NOT_SERVING}
    for frontend.dispatcher.is_healthy, status in statuses.items():
        assert (await health.Check(health_pb2.HealthCheckRequest())).status == status
        assert (await watch.read()).status == status
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        await health.Check(health_pb2.HealthCheckRequest(service="other"))


async def test_reflection_lists_and_describes_inference_service(channel):
    request_type = reflection_pb2.ServerReflectionRequest
    requests = [request_type(list_services=""), request_type(file_containing_symbol=SERVICE)]
    call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(requests))
    listing, descriptors = [response async for response in call]
    assert SERVICE in [service.name for service in listing.list_services_response.service]
    assert b"GenerateStream" in descriptors.file_descriptor_response.file_descriptor_proto[0]

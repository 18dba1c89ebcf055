"""The public gRPC server: the inference, health and reflection services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ...core.chat import Prompt
from ...core.errors import InvalidRequestError, KvbatonError, OverloadedError, WireError
from ...core.reply import Output, Reply
from ...core.sampling import SamplingConfig
from ...core.settings.frontend import FrontendSettings
from ...proto import codec, public_codec, rpc
from ...proto.v1 import inference_pb2
from ..frontend.backend import GenerationBackend
from ..frontend.output_processor import OutputProcessor
from ..frontend.pipeline import MAX_ERROR_CHARS, RequestContext, RequestPipeline
from ..frontend.preprocessing_executor import FORMAT_S_PER_ENTRY
from ..text.output import ChoiceOutput

_INFERENCE_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
_HEALTH_SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_HEALTH_POLL_INTERVAL_S = 0.25
# By default gRPC cancels calls once 1,000 are pending. The router's own queue should reject them
# instead, because it returns a retry hint.
_MAX_PENDING_CALLS = 1 << 16

RpcContext = grpc.aio.ServicerContext[Any, Any]


def create_grpc_server(
    settings: FrontendSettings, pipeline: RequestPipeline
) -> tuple[grpc.aio.Server, int]:
    """Return a server that is bound but not started, and its port."""
    options = dict(rpc.build_server_options(settings)) | {
        "grpc.max_receive_message_length": settings.max_request_mb << 20,
        "grpc.max_send_message_length": -1,
        "grpc.server.max_pending_requests": _MAX_PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_CALLS,
        # Longer than for cluster peers: a client may be paused in a debugger or on a slow network.
        **dict.fromkeys(
            ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms"),
            max(10_000, round(settings.client_timeout_s * 1000)),
        ),
    }
    servicer = _InferenceServicer(pipeline, settings.client_timeout_s)
    # The handlers exchange raw bytes, so that large messages can be (de)serialized in a thread.
    methods: dict[str, Any] = {
        "Generate": grpc.unary_unary_rpc_method_handler(servicer.generate),
        "GenerateStream": grpc.unary_stream_rpc_method_handler(servicer.generate_stream),
        "GetModelInfo": grpc.unary_unary_rpc_method_handler(servicer.get_model_info),
    }
    handlers = [grpc.method_handlers_generic_handler(_INFERENCE_SERVICE, methods)]
    server = grpc.aio.server(handlers=handlers, options=list(options.items()))
    health_pb2_grpc.add_HealthServicer_to_server(_HealthServicer(pipeline.backend), server)
    service_names = [_INFERENCE_SERVICE, _HEALTH_SERVICE, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(service_names, server)
    port = rpc.bind_server(
        server, settings.host, settings.grpc_port, settings.tls_cert, settings.tls_key
    )
    return server, port


class _InferenceServicer:
    def __init__(self, pipeline: RequestPipeline, client_timeout_s: float) -> None:
        self._pipeline = pipeline
        self._client_timeout_s = client_timeout_s

    async def generate(self, data: bytes, rpc_context: RpcContext) -> bytes:
        async with _convert_errors_to_status(rpc_context):
            with self._pipeline.open_request("grpc", _get_metadata(rpc_context)) as context:
                processor = await self._submit_request(context, data)
                outputs = await processor.read_final_outputs()
                return await self._serialize_first_response(processor, outputs)

    async def generate_stream(self, data: bytes, rpc_context: RpcContext) -> None:
        async with _convert_errors_to_status(rpc_context):
            with self._pipeline.open_request("grpc", _get_metadata(rpc_context)) as context:
                processor = await self._submit_request(context, data)
                await self._stream_responses(processor, rpc_context)

    async def get_model_info(self, _data: bytes, rpc_context: RpcContext) -> bytes:
        async with _convert_errors_to_status(rpc_context):
            self._pipeline.authenticator.authenticate(_get_metadata(rpc_context))
            model_info = self._pipeline.get_model_info()
            return public_codec.encode_model_info(model_info).SerializeToString()

    async def _submit_request(self, context: RequestContext, data: bytes) -> OutputProcessor:
        prompt, sampling = await self._pipeline.parse_request(context, data, _parse_request)
        inputs = await self._pipeline.process_inputs(context, [prompt], sampling)
        return (await self._pipeline.submit_inputs(context, inputs))[0]

    async def _stream_responses(self, processor: OutputProcessor, rpc_context: RpcContext) -> None:
        response = await self._serialize_first_response(processor, await processor.read_outputs())
        loop = asyncio.get_running_loop()
        # The timeout is armed only during a write. Rescheduling it is cheaper than one per token.
        async with asyncio.timeout(None) as write_timeout:
            while True:
                write_timeout.reschedule(loop.time() + self._client_timeout_s)
                try:
                    await rpc_context.write(response)
                except (grpc.aio.InternalError, asyncio.InvalidStateError):
                    raise ConnectionResetError from None
                write_timeout.reschedule(None)
                if not processor.num_unfinished_choices:
                    return
                response = _serialize_response(processor, await processor.read_outputs())

    async def _serialize_first_response(
        self, processor: OutputProcessor, outputs: list[ChoiceOutput]
    ) -> bytes:
        return await self._pipeline.executor.run(
            processor.num_response_entries * FORMAT_S_PER_ENTRY,
            lambda: _serialize_response(processor, outputs, include_prompt=True),
        )


class _HealthServicer(health_pb2_grpc.HealthServicer):
    def __init__(self, backend: GenerationBackend) -> None:
        self._backend = backend

    async def Check(self, request: Any, context: Any) -> Any:
        response = self._build_response(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            details = f"the only service is {_INFERENCE_SERVICE}"
            await context.abort(grpc.StatusCode.NOT_FOUND, details)
        return response

    async def Watch(self, request: Any, context: Any) -> Any:
        previous_response = None
        while True:
            if (response := self._build_response(request.service)) != previous_response:
                yield (previous_response := response)
            await asyncio.sleep(_HEALTH_POLL_INTERVAL_S)

    def _build_response(self, service: str) -> health_pb2.HealthCheckResponse:
        if service not in ("", _INFERENCE_SERVICE):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        status = "SERVING" if self._backend.is_healthy else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)


def _parse_request(data: bytes) -> tuple[Prompt, SamplingConfig]:
    try:
        return public_codec.decode_request(codec.parse_message(inference_pb2.GenerateRequest, data))
    except WireError as error:
        raise InvalidRequestError("request", str(error)) from None


def _serialize_response(
    processor: OutputProcessor, outputs: list[ChoiceOutput], include_prompt: bool = False
) -> bytes:
    reply = Reply([])
    for output in outputs:
        content, reasoning, tool_calls = output.flatten_deltas()
        reply.outputs.append(
            Output(
                output.index,
                content,
                output.token_ids,
                output.weight_versions,
                output.logprobs,
                output.cumulative_logprob,
                reasoning,
                tool_calls,
                output.finish_reason,
            )
        )
    if include_prompt:
        reply.prompt_token_ids = processor.request.prompt
        reply.prompt_logprobs = processor.prompt_logprobs
    if not processor.num_unfinished_choices:
        reply.usage, reply.times = processor.usage, processor.stage_times
    return public_codec.encode_reply(reply).SerializeToString()


def _get_metadata(rpc_context: RpcContext) -> dict[str, str]:
    metadata: Any = rpc_context.invocation_metadata() or ()
    return {name: value for name, value in metadata if isinstance(value, str)}


@contextlib.asynccontextmanager
async def _convert_errors_to_status(rpc_context: RpcContext) -> AsyncIterator[None]:
    try:
        yield
    except KvbatonError as error:
        if isinstance(error, OverloadedError):
            retry_after_ms = str(round(error.retry_after_s * 1000))
            rpc_context.set_trailing_metadata(((public_codec.RETRY_AFTER_HEADER, retry_after_ms),))
        code = public_codec.ERROR_TO_STATUS_CODE.get(type(error), grpc.StatusCode.INTERNAL)
        # Status details are sent in a trailer, whose size clients limit.
        details = str(error).encode()[:MAX_ERROR_CHARS].decode(errors="ignore")
        await rpc_context.abort(code, details)
    except (ConnectionError, TimeoutError):
        rpc_context.set_code(grpc.StatusCode.CANCELLED)
        rpc_context.set_details("the client stopped reading")

"""Converts between the public service's messages and core types, for the router and the client."""

import json
from dataclasses import asdict
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from ..core import errors
from ..core.chat import Chat, Prompt, Tool
from ..core.reply import ModelInfo, Output, Reply, ToolCall, Usage
from ..core.request import StageTimes
from ..core.sampling import SamplingConfig
from ..core.user_json import parse_json_object
from . import codec
from .v1 import inference_pb2 as pb
from .v1 import sampling_pb2

RETRY_AFTER_HEADER = "grpc-retry-pushback-ms"
ERROR_TO_STATUS_CODE: dict[type[errors.KvbatonError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}


def encode_request(prompt: Prompt, sampling: SamplingConfig) -> pb.GenerateRequest:
    options = codec.encode_sampling(sampling)
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt, sampling=options)
    if isinstance(prompt, Chat):
        return pb.GenerateRequest(chat=_encode_chat(prompt), sampling=options)
    return pb.GenerateRequest(token_ids=sampling_pb2.TokenIds(ids=prompt), sampling=options)


def decode_request(message: pb.GenerateRequest) -> tuple[Prompt, SamplingConfig]:
    """Raises InvalidRequestError."""
    _validate_known_fields(message)
    sampling = codec.decode_sampling(message.sampling)
    if message.HasField("chat"):
        return _decode_chat(message.chat), sampling
    if message.HasField("token_ids"):
        return message.token_ids.ids[:], sampling
    return message.text, sampling


def encode_reply(reply: Reply) -> pb.GenerateResponse:
    message = pb.GenerateResponse(prompt_token_ids=reply.prompt_token_ids)
    for output in reply.outputs:
        _encode_output(output, message)
    if reply.prompt_logprobs is not None:
        message.prompt_logprobs.CopyFrom(codec.encode_logprobs(reply.prompt_logprobs))
    if reply.usage and reply.times:
        message.usage.CopyFrom(pb.Usage(**vars(reply.usage)))
        message.times.CopyFrom(pb.StageSeconds(**vars(reply.times)))
    return message


def decode_reply(message: pb.GenerateResponse) -> Reply:
    reply = Reply([_decode_output(part) for part in message.outputs], message.prompt_token_ids[:])
    if message.HasField("prompt_logprobs"):
        reply.prompt_logprobs = codec.decode_logprobs(message.prompt_logprobs)
    if message.HasField("usage"):
        usage, times = message.usage, message.times
        reply.usage = Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
        reply.times = StageTimes(times.queue_s, times.prefill_s, times.transfer_s, times.decode_s)
    return reply


def encode_model_info(info: ModelInfo) -> pb.GetModelInfoResponse:
    return pb.GetModelInfoResponse(**vars(info))


def decode_model_info(message: pb.GetModelInfoResponse) -> ModelInfo:
    return ModelInfo(
        model=message.model,
        max_model_len=message.max_model_len or None,
        vocab_size=message.vocab_size,
        eos_token_ids=tuple(message.eos_token_ids),
        has_chat_template=message.has_chat_template,
        supports_tools=message.supports_tools,
        build=message.build,
    )


def _validate_known_fields(message: Message) -> None:
    if unknown := UnknownFieldSet(message):
        raise errors.InvalidRequestError(
            f"{message.DESCRIPTOR.name} field {unknown[0].field_number}",
            "is not known to this server; remove it or upgrade the server",
        )
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for child in value if field.is_repeated else [value]:
                _validate_known_fields(child)


def _encode_chat(chat: Chat) -> pb.Chat:
    message = pb.Chat(
        parallel_tool_calls=chat.parallel_tool_calls,
        reasoning_effort=chat.reasoning_effort,
        chat_template_kwargs=json.dumps(chat.chat_template_kwargs),
    )
    if isinstance(chat.tool_choice, Tool):
        message.required_tool = chat.tool_choice.function.name
    else:
        message.tool_choice = chat.tool_choice
    for chat_message in chat.messages:
        calls = [
            pb.ToolCall(id=call.id, **call.function.model_dump())
            for call in chat_message.tool_calls
        ]
        message.messages.add(**chat_message.model_dump() | {"tool_calls": calls})
    for tool in chat.tools:
        fields = tool.function.model_dump(exclude_none=True)
        if "parameters" in fields:
            fields["parameters"] = json.dumps(fields["parameters"])
        message.tools.add(**fields)
    return message


def _decode_chat(message: pb.Chat) -> Chat:
    fields = _get_present_fields(message, "chat_template_kwargs")
    fields["tools"] = [
        {"function": _get_present_fields(tool, "parameters")} for tool in message.tools
    ]
    fields["messages"] = [
        _get_present_fields(chat_message)
        | {"tool_calls": [_decode_message_tool_call(call) for call in chat_message.tool_calls]}
        for chat_message in message.messages
    ]
    if "required_tool" in fields:
        fields["tool_choice"] = {"function": {"name": fields.pop("required_tool")}}
    return Chat.parse(fields)


def _decode_message_tool_call(call: pb.ToolCall) -> dict[str, Any]:
    return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


def _get_present_fields(message: Message, json_field: str = "") -> dict[str, Any]:
    """Return the fields that are set in `message`, with `json_field` parsed as a JSON object."""
    return {
        field.name: parse_json_object(value, field.name) if field.name == json_field else value
        for field, value in message.ListFields()
    }


def _encode_output(output: Output, response: pb.GenerateResponse) -> None:
    message = response.outputs.add(
        index=output.index,
        text=output.text,
        token_ids=output.token_ids,
        weight_versions=output.weight_versions,
    )
    if output.cumulative_logprob is not None:
        message.logprobs.CopyFrom(codec.encode_logprobs(output.logprobs))
        message.cumulative_logprob = output.cumulative_logprob
    if output.reasoning:
        message.reasoning = output.reasoning
    for call in output.tool_calls:
        message.tool_calls.add(**asdict(call))
    if output.finish_reason:
        message.finish_reason = codec.FINISH_REASON_TO_WIRE[output.finish_reason]


def _decode_output(message: pb.Output) -> Output:
    has_logprobs = message.HasField("cumulative_logprob")
    finish_reason = None
    if message.finish_reason:
        # A newer server may send a reason that this client does not know.
        finish_reason = codec.FINISH_REASON_FROM_WIRE.get(message.finish_reason, "stop")
    return Output(
        index=message.index,
        text=message.text,
        token_ids=message.token_ids[:],
        weight_versions=message.weight_versions[:],
        logprobs=codec.decode_logprobs(message.logprobs) if has_logprobs else [],
        cumulative_logprob=message.cumulative_logprob if has_logprobs else None,
        reasoning=message.reasoning,
        tool_calls=tuple(
            ToolCall(call.index, call.id, call.name, call.arguments) for call in message.tool_calls
        ),
        finish_reason=finish_reason,
    )

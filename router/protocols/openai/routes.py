"""Assembles the OpenAI protocol's routes."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from ...frontend.output_processor import OutputProcessor
from ...frontend.pipeline import RequestPipeline
from ...http.body_writer import HttpBodyWriter
from ...http.errors import UnknownModelError
from ...http.protocol import GenerationRoute, HttpProtocol, MetadataRoute
from .errors import OpenAIErrorFormat
from .logprobs import LogprobFormatter
from .requests import OpenAIRequest, parse_chat_request, parse_completion_request
from .response_writer import ResponseWriter


def create_openai_protocol(pipeline: RequestPipeline) -> HttpProtocol:
    model_name, created = pipeline.model_name, int(time.time())
    logprob_formatter = LogprobFormatter(pipeline.vocabulary)

    async def write_response(
        request: OpenAIRequest, processors: list[OutputProcessor], body_writer: HttpBodyWriter
    ) -> None:
        await ResponseWriter(request, processors, pipeline, logprob_formatter, body_writer).write()

    def build_model_card() -> dict[str, Any]:
        return {
            "id": model_name,
            "object": "model",
            "created": created,
            "owned_by": "kvbaton",
            "max_model_len": pipeline.backend.max_model_len,
        }

    def list_models(_path_variables: Mapping[str, str]) -> dict[str, Any]:
        return {"object": "list", "data": [build_model_card()]}

    def get_model(path_variables: Mapping[str, str]) -> dict[str, Any]:
        if path_variables["name"] != model_name:
            raise UnknownModelError(model_name)
        return build_model_card()

    parse_completion = partial(parse_completion_request, model_name)
    parse_chat = partial(parse_chat_request, model_name)
    return HttpProtocol(
        generation_routes=[
            GenerationRoute("/v1/completions", parse_completion, write_response),
            GenerationRoute("/v1/chat/completions", parse_chat, write_response),
        ],
        metadata_routes=[
            MetadataRoute("/v1/models", list_models),
            MetadataRoute("/v1/models/{name:.+}", get_model),
        ],
        error_format=OpenAIErrorFormat(),
    )

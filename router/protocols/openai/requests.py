"""Parses OpenAI request bodies. Each field is applied, known to have no effect, or rejected."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, StrictBool

from ....core.chat import Chat, Prompt, RequestModel, trim_unknown_fields
from ....core.errors import InvalidRequestError
from ....core.sampling import SamplingConfig
from ....core.user_json import parse_json_object
from ...http.errors import UnknownModelError
from ...http.protocol import ParsedRequest, map_error_fields

MAX_PROMPTS = 2048
MAX_TOTAL_CHOICES = 8192
MAX_ECHOED_ENTRIES = 1 << 25
DEFAULT_COMPLETION_MAX_TOKENS = 16

_IGNORED_FIELDS = (
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
)
# Unimplemented OpenAI and vLLM options, each accepted only with the value that is a no-op.
_NO_OP_VALUES = {
    "store": False,
    "suffix": "",
    "modalities": ["text"],
    "verbosity": "medium",
    "use_beam_search": False,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "add_generation_prompt": True,
    "continue_final_message": False,
}


class StreamOptions(RequestModel):
    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False
    include_obfuscation: Literal[False] = False


class ResponseOptions(RequestModel):
    """Options that affect the response but not the generated tokens."""

    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: StrictBool = False
    echo: StrictBool = False


class _JsonSchemaFormat(RequestModel):
    name: str = ""
    description: str = ""
    strict: bool = True
    body: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchemaFormat | None = None


class _ResponseFormatField(RequestModel):
    """A wrapper, so that validation errors have the path `response_format.*`."""

    response_format: _ResponseFormat = _ResponseFormat()


@dataclass(frozen=True)
class OpenAIRequest(ParsedRequest):
    options: ResponseOptions
    # Whether the client sent `prompt_logprobs`. `echo` with `logprobs` also sets that sampling
    # option, but returns the values in `logprobs`.
    return_prompt_logprobs: bool

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompts[0], Chat)

    def validate_response_size(self, num_prompt_tokens: int) -> None:
        """Bound the router's memory: each choice repeats its prompt at no cost to workers."""
        sampling, options = self.sampling, self.options
        if not (options.echo or options.return_token_ids or sampling.prompt_logprobs is not None):
            return
        num_copies = 1 if self.is_chat else sampling.num_return_sequences
        num_entries = num_prompt_tokens * num_copies * (1 + (sampling.prompt_logprobs or 0))
        if num_entries > MAX_ECHOED_ENTRIES:
            raise InvalidRequestError(
                "prompt",
                f"the response would exceed the limit of {MAX_ECHOED_ENTRIES} echoed prompt "
                "tokens and top logprobs; send fewer prompts, or lower n or logprobs",
            )


def parse_completion_request(model_name: str, data: bytes) -> OpenAIRequest:
    body = _RequestBody(data, model_name)
    prompts = _parse_prompts(body.fields.pop("prompt", None))
    if type(body.fields.get("logprobs", 0)) is not int:
        raise InvalidRequestError("logprobs", "must be the number of top logprobs, 0 or more")
    return_prompt_logprobs = "prompt_logprobs" in body.fields
    if body.options.echo and "logprobs" in body.fields:
        body.set_aliased_field("prompt_logprobs", body.fields["logprobs"], alias="logprobs")
    sampling = body.parse_sampling()
    if len(prompts) * sampling.num_return_sequences > MAX_TOTAL_CHOICES:
        problem = f"times the number of prompts exceeds the limit of {MAX_TOTAL_CHOICES}"
        raise InvalidRequestError("n", problem)
    return OpenAIRequest(
        prompts=prompts,
        sampling=sampling,
        default_max_tokens=DEFAULT_COMPLETION_MAX_TOKENS,
        field_aliases=body.field_aliases,
        options=body.options,
        return_prompt_logprobs=return_prompt_logprobs,
    )


def parse_chat_request(model_name: str, data: bytes) -> OpenAIRequest:
    body = _RequestBody(data, model_name)
    chat = body.pop_model(Chat)
    if body.options.echo:
        problem = "is supported only by /v1/completions; use prompt_logprobs"
        raise InvalidRequestError("echo", problem)
    return_logprobs = body.fields.pop("logprobs", False)
    num_top_logprobs = body.fields.pop("top_logprobs", 0)
    if type(return_logprobs) is not bool:
        raise InvalidRequestError("logprobs", "must be a boolean; set the count in top_logprobs")
    if return_logprobs:
        body.set_aliased_field("logprobs", num_top_logprobs, alias="top_logprobs")
    elif num_top_logprobs:
        raise InvalidRequestError("top_logprobs", "requires logprobs to be true")
    body.resolve_alias("max_tokens", alias="max_completion_tokens")
    body.field_aliases["prompt"] = "messages"
    return OpenAIRequest(
        prompts=[chat],
        sampling=body.parse_sampling(),
        default_max_tokens=None,
        field_aliases=body.field_aliases,
        options=body.options,
        return_prompt_logprobs="prompt_logprobs" in body.fields,
    )


class _RequestBody:
    """Each parsing step pops its own `fields`; the remainder must belong to SamplingConfig."""

    def __init__(self, data: bytes, model_name: str) -> None:
        self.fields = {
            name: value
            for name, value in parse_json_object(data, "body").items()
            if value is not None and name not in _IGNORED_FIELDS
        }
        self.field_aliases: dict[str, str] = {}
        if self.fields.pop("model", model_name) not in (model_name, ""):
            raise UnknownModelError(model_name)
        for name, no_op_value in _NO_OP_VALUES.items():
            if self.fields.pop(name, no_op_value) != no_op_value:
                raise InvalidRequestError(name, f"only {json.dumps(no_op_value)} is supported")
        self.options = self.pop_model(ResponseOptions)

    def pop_model[ModelT: RequestModel](self, model_class: type[ModelT]) -> ModelT:
        """Remove the fields of `model_class`, and parse them."""
        names = [name for name in model_class.model_fields if name in self.fields]
        return model_class.parse({name: self.fields.pop(name) for name in names})

    def resolve_alias(self, name: str, *, alias: str) -> None:
        if alias in self.fields:
            self.set_aliased_field(name, self.fields.pop(alias), alias=alias)

    def set_aliased_field(self, name: str, value: object, *, alias: str) -> None:
        """Set the field `name`, which the client sent as `alias`, unless the two conflict."""
        if self.fields.setdefault(name, value) != value:
            raise InvalidRequestError(alias, f"conflicts with {name}; send only one of them")
        self.field_aliases[name] = alias

    def parse_sampling(self) -> SamplingConfig:
        fields = self.fields
        self.resolve_alias("num_return_sequences", alias="n")
        num_choices = fields.get("num_return_sequences", 1)
        if fields.pop("best_of", num_choices) != num_choices:
            raise InvalidRequestError("best_of", "must equal n; for beam search, use beam_width")
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        if isinstance(fields.get("json_schema"), dict):
            fields["json_schema"] = json.dumps(fields["json_schema"], ensure_ascii=False)
        if fields.get("top_k") == -1:
            fields["top_k"] = 0
        if fields.get("early_stopping") == "never":
            fields["early_stopping"] = 2
        self._convert_response_format()
        with map_error_fields(self.field_aliases):
            return SamplingConfig.parse(
                trim_unknown_fields(fields, SamplingConfig.model_fields.keys())
            )

    def _convert_response_format(self) -> None:
        response_format = self.pop_model(_ResponseFormatField).response_format
        if (response_format.type == "json_schema") != (response_format.json_schema is not None):
            problem = 'json_schema must be set if and only if type is "json_schema"'
            raise InvalidRequestError("response_format", problem)
        if response_format.json_schema:
            schema = json.dumps(response_format.json_schema.body, ensure_ascii=False)
            self.set_aliased_field("json_schema", schema, alias="response_format")
        elif response_format.type == "json_object":
            self.set_aliased_field("json_object", True, alias="response_format")


def _parse_prompts(value: Any) -> list[Prompt]:
    is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
    prompts = value if is_batch else [value]
    if len(prompts) > MAX_PROMPTS:
        raise InvalidRequestError("prompt", f"exceeds the limit of {MAX_PROMPTS} prompts")
    for prompt in prompts:
        is_token_ids = isinstance(prompt, list) and all(type(item) is int for item in prompt)
        if not (is_token_ids or isinstance(prompt, str)):
            problem = "must be a string, a list of token ids, or a list of either"
            raise InvalidRequestError("prompt", problem)
    return prompts

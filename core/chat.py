"""Chat messages and tools in OpenAI's schema, shared by the gRPC, HTTP and Python APIs."""

from collections.abc import Container, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from .errors import InvalidRequestError
from .sampling import convert_validation_error

MAX_MESSAGES = 16384
MAX_TOOLS = 512
TOOL_NAME_PATTERN = r"[A-Za-z0-9_.-]{1,128}"

ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME_PATTERN}$")]


def trim_unknown_fields(fields: dict[str, Any], known: Container[str]) -> dict[str, Any]:
    """Drop all but the first of the `fields` that are not in `known`.

    Only one is reported, but pydantic would build an error for each, which is slow for millions.
    """
    unknown = next((name for name in fields if name not in known), None)
    return {name: value for name, value in fields.items() if name in known or name == unknown}


class RequestModel(BaseModel):
    """Base of request schemas: unknown fields are rejected, and null fields count as unset."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Like the constructor, but an invalid value raises InvalidRequestError."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise convert_validation_error(error) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if not isinstance(fields, Mapping):
            return fields
        non_null = {name: value for name, value in fields.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return trim_unknown_fields(non_null, known)


class Function(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionCall(RequestModel):
    name: str
    arguments: str = "{}"
    # The `openai` package adds this field to assistant messages, which clients resend.
    parsed_arguments: Any = Field(default=None, exclude=True)


class MessageToolCall(RequestModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = Field(default=0, exclude=True)


class Message(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[MessageToolCall, ...] = Field(
        default=(), max_length=MAX_TOOLS, fail_fast=True
    )
    tool_call_id: str | None = None
    # The `openai` package adds these fields to assistant messages, which clients resend.
    annotations: tuple[()] = Field(default=(), exclude=True)
    parsed: Any = Field(default=None, exclude=True)

    @field_validator("content", mode="before")
    @classmethod
    def _join_content_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        if not all(_is_text_part(part) for part in content):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
        return "\n".join(part["text"] for part in content)


class Chat(RequestModel):
    """A conversation, with the tools that the model may call and the chat template's options."""

    messages: tuple[Message, ...] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: tuple[Tool, ...] = Field(default=(), max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _validate_tool_choice(cls, choice: object) -> object:
        if isinstance(choice, Tool | Mapping) or choice in ("auto", "none", "required"):
            return choice
        raise ValueError('must be "auto", "none", "required" or {"function": {"name": ...}}')

    @property
    def offered_tools(self) -> tuple[Tool, ...]:
        """The tools that are rendered into the prompt."""
        return () if self.tool_choice == "none" else self.tools

    @property
    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.offered_tools]
        if isinstance(self.tool_choice, Tool):
            required_name = self.tool_choice.function.name
            return [function for function in functions if function.name == required_name]
        return functions

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)

    @model_validator(mode="after")
    def _validate_tools(self) -> Self:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequestError("tools", "two tools have the same name")
        if self.must_call and not self.callable_functions:
            raise InvalidRequestError("tool_choice", "requires a tool that is not in tools")
        return self


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


Prompt = str | list[int] | Chat

"""Renders a checkpoint's chat template with the same results as transformers."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...core.chat import Chat, Message
from ...core.errors import CheckpointError, InvalidRequestError
from ...core.user_json import parse_json_object
from ...models.hub import read_json

# Set by `render`, so `chat_template_kwargs` cannot override them.
_RESERVED_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


class ChatTemplate:
    """A compiled Jinja template. `special_tokens` maps variables such as `bos_token` to text."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        environment = _create_environment()
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the chat template is not valid Jinja: {error}") from None
        variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        self._option_names = variables - {*_RESERVED_VARIABLES, *special_tokens}

    def render(self, chat: Chat) -> str:
        """Return the prompt, or raise InvalidRequestError if the template cannot express `chat`."""
        variables = self._special_tokens | self._resolve_options(chat)
        messages = [self._convert_message(message) for message in chat.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in chat.offered_tools] or None
        try:
            prompt = self._template.render(
                variables,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=True,
            )
        except Exception as error:  # Template code can raise anything on unexpected messages.
            problem = f"rejected by the model's chat template: {error}"
            raise InvalidRequestError("messages", problem) from None
        _validate_system_messages(chat, prompt)
        return prompt

    def _resolve_options(self, chat: Chat) -> dict[str, Any]:
        options = dict(chat.chat_template_kwargs)
        if unknown_names := sorted(options.keys() - self._option_names):
            problem = f"the model's chat template has no option {unknown_names[0]!r}"
            raise InvalidRequestError("chat_template_kwargs", problem)
        effort_options = self._convert_reasoning_effort(chat.reasoning_effort)
        if any(options.get(name, value) != value for name, value in effort_options.items()):
            raise InvalidRequestError("reasoning_effort", "conflicts with chat_template_kwargs")
        return options | effort_options

    def _convert_reasoning_effort(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        if effort == "none" and "enable_thinking" in self._option_names:
            return {"enable_thinking": False}
        if effort != "none" and "reasoning_effort" in self._option_names:
            return {"reasoning_effort": effort}
        problem = f"the model's chat template does not support {effort!r}; omit the field"
        raise InvalidRequestError("reasoning_effort", problem)

    def _convert_message(self, message: Message) -> dict[str, Any]:
        fields = message.model_dump(mode="json", exclude_none=True)
        if message.role == "developer" and "developer" not in self.source:
            fields["role"] = "system"
        if message.reasoning_content is not None:
            fields["thinking"] = message.reasoning_content
        # Templates test for the presence of `tool_calls`, and expect arguments as objects.
        if not message.tool_calls:
            del fields["tool_calls"]
        elif "tool_calls" not in self.source:
            problem = "the model's chat template does not support tool_calls"
            raise InvalidRequestError("messages", problem)
        for call in fields.get("tool_calls", ()):
            arguments = call["function"]["arguments"] or "{}"
            call["function"]["arguments"] = parse_json_object(
                arguments, "tool_calls.function.arguments"
            )
        return fields


def load_chat_template(model_directory: Path) -> ChatTemplate | None:
    tokenizer_config = read_json(model_directory / "tokenizer_config.json", required=False)
    source = tokenizer_config.get("chat_template")
    if (path := model_directory / "chat_template.jinja").exists():
        source = path.read_text(encoding="utf-8-sig")
    elif isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        return None
    special_tokens_map = read_json(model_directory / "special_tokens_map.json", required=False)
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (special_tokens_map | tokenizer_config).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return ChatTemplate(source, special_tokens)


def _validate_system_messages(chat: Chat, prompt: str) -> None:
    """Reject `chat` if the template silently dropped a system message after the first message."""
    offset = 0
    for index, message in enumerate(chat.messages):
        if index and message.role in ("system", "developer"):
            offset = prompt.find(message.content.strip(), offset)
            if offset < 0:
                problem = "the model's chat template supports a system message only at index 0"
                raise InvalidRequestError(f"messages.{index}", problem)


class _GenerationTag(jinja2.ext.Extension):
    """Renders the body of `{% generation %}`, which transformers uses for training masks."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _create_environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's built-in filter escapes HTML and sorts keys.
    environment.filters["tojson"] = _dump_json
    environment.globals["raise_exception"] = _raise_template_error
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _dump_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

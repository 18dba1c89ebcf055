"""gpt-oss's harmony format: each message has a header that names its channel and recipient."""

import re
from collections.abc import Mapping
from typing import Literal

from ....core.chat import TOOL_NAME_PATTERN, Chat, Message, Tool
from ....core.errors import InvalidRequestError
from ..grammar import ANY_TEXT, format_literal, format_token
from ..output import Delta, ReasoningDelta
from .base import OutputParser, RenderedChat
from .tool_calls import ToolCallEmitter

HARMONY_TOKENS = tuple(
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call")
)
_RECIPIENT = re.compile(rf"\bto=(?:functions\.)?({TOOL_NAME_PATTERN})")


class HarmonyFormat:
    supports_tools = True

    def __init__(self, added_token_ids: Mapping[str, int]) -> None:
        token_ids = [added_token_ids[token] for token in HARMONY_TOKENS]
        start_id, channel_id, constrain_id, message_id, end_id, *stop_token_ids = token_ids
        self.stop_token_ids = tuple(stop_token_ids)
        self._start_id, self._channel_id, self._constrain_id = start_id, channel_id, constrain_id
        self._message_id, self._end_id = message_id, end_id

    def adapt_chat(self, chat: Chat) -> Chat:
        messages = tuple(map(_adapt_message, chat.messages))
        tools = tuple(map(_adapt_tool, chat.tools))
        return chat.model_copy(update={"messages": messages, "tools": tools})

    def create_parser(self, rendered: RenderedChat) -> OutputParser:
        header_token_ids = (self._start_id, self._end_id, self._channel_id, self._constrain_id)
        function_names = {function.name for function in rendered.chat.callable_functions}
        return _HarmonyParser(header_token_ids, self._message_id, ToolCallEmitter(function_names))

    def build_grammar_rules(self, rendered: RenderedChat) -> dict[str, str]:
        channel, message = format_token(self._channel_id), format_token(self._message_id)
        alternatives = [
            f"{channel} {format_literal(f'commentary to=functions.{function.name} ')} "
            f'{format_token(self._constrain_id)} "json" {message} arguments_{index}'
            for index, function in enumerate(rendered.chat.callable_functions)
        ]
        if not rendered.chat.must_call:
            content = "answer" if rendered.has_structured_output else f"{ANY_TEXT}?"
            alternatives.append(f'{channel} "final" {message} {content}')
        return {
            "start": "analysis? reply",
            "analysis": f'{channel} "analysis" {message} {ANY_TEXT}? '
            f'{format_token(self._end_id)} {format_token(self._start_id)} "assistant"',
            "reply": " | ".join(alternatives),
        }


class _HarmonyParser:
    """Starts in the header state, because the prompt ends inside the first message's header."""

    def __init__(
        self, header_token_ids: tuple[int, ...], message_token_id: int, tool_calls: ToolCallEmitter
    ) -> None:
        self.tool_calls = tool_calls
        self._header_token_ids = header_token_ids
        self._message_token_id = message_token_id
        self._state: Literal["header", "reasoning", "arguments", "content"] = "header"
        self._header_parts: list[str] = []
        self._has_header_token = False

    def feed(self, token_id: int, text: str, deltas: list[Delta]) -> str:
        if token_id in self._header_token_ids:
            self._state, self._has_header_token = "header", True
            self._header_parts.append(" ")
        elif self._state == "content":
            return text
        elif self._state == "reasoning":
            if deltas and isinstance(delta := deltas[-1], ReasoningDelta):
                delta.text += text
            elif text:
                deltas.append(ReasoningDelta(text))
        elif self._state == "arguments":
            self.tool_calls.append_arguments(text, deltas)
        elif token_id == self._message_token_id:
            self._parse_header(deltas)
        else:
            self._header_parts.append(text)
        return ""

    def flush(self, deltas: list[Delta]) -> str:
        # Output without any header token is plain content.
        return "" if self._has_header_token else "".join(self._header_parts)

    def _parse_header(self, deltas: list[Delta]) -> None:
        header, self._header_parts = "".join(self._header_parts), []
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] in self.tool_calls.function_names:
            self._state = "arguments"
            self.tool_calls.start_call(recipient[1], deltas)
        else:
            # A message to an unknown tool is not addressed to the user, so it is not content.
            self._state = "reasoning" if recipient or "analysis" in header.split() else "content"


def _adapt_message(message: Message) -> Message:
    if len(message.tool_calls) > 1:
        raise InvalidRequestError("messages", "this model supports only one tool call per message")
    if message.tool_calls and message.content and message.reasoning_content:
        # The template renders either field as the analysis before the call, but rejects both.
        analysis = f"{message.reasoning_content}\n{message.content}"
        return message.model_copy(update={"content": "", "reasoning_content": analysis})
    return message


def _adapt_tool(tool: Tool) -> Tool:
    # The template requires a description, which is optional in OpenAI's API.
    description = tool.function.description or ""
    return Tool(function=tool.function.model_copy(update={"description": description}))

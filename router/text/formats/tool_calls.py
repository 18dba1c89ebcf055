"""Emits tool call deltas, and parses `{"name": ..., "arguments": {...}}` incrementally."""

import json
import re
import secrets
from collections.abc import Collection

from ....core.chat import TOOL_NAME_PATTERN
from ....core.errors import InvalidRequestError
from ....core.reply import ToolCall
from ....core.user_json import parse_json_object
from ..output import Delta

# Everything that precedes the arguments object in a call whose name comes first.
_CALL_PREFIX = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
    rf'"name"\s*:\s*"({TOOL_NAME_PATTERN})"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)


class ToolCallEmitter:
    """Assigns indices and ids to the tool calls of one choice, and appends their deltas."""

    def __init__(self, function_names: Collection[str]) -> None:
        self.function_names = function_names
        self.num_calls = 0

    def start_call(self, name: str, deltas: list[Delta]) -> None:
        deltas.append(ToolCall(self.num_calls, f"call_{secrets.token_hex(12)}", name))
        self.num_calls += 1

    def append_arguments(self, arguments: str, deltas: list[Delta]) -> None:
        if deltas and isinstance(call := deltas[-1], ToolCall):
            call.arguments += arguments
        else:
            deltas.append(ToolCall(self.num_calls - 1, "", "", arguments))


class JsonToolCallParser:
    """Parses one JSON object that may be a tool call.

    Arguments are streamed if the name precedes them; otherwise the object is buffered until it is
    complete. Text that is not a call to a known function is available as `unparsed_text`.
    """

    def __init__(self, tool_calls: ToolCallEmitter) -> None:
        self.is_finished = False
        self.is_tool_call = False
        self._tool_calls = tool_calls
        self._buffer: list[str] = []
        self._depth = 0
        self._in_string = self._in_escape = self._in_arguments = self._prefix_checked = False

    @property
    def unparsed_text(self) -> str:
        return "" if self.is_tool_call else "".join(self._buffer)

    def feed(self, text: str, deltas: list[Delta]) -> str:
        """Consume `text`, and return the part of it that follows the object."""
        for offset, character in enumerate(text):
            if not self._depth and character != "{" and not character.isspace():
                self.is_finished = True
                return text[offset:]
            self._consume_character(character, deltas)
            if self.is_finished:
                return text[offset + 1 :]
        return ""

    def _consume_character(self, character: str, deltas: list[Delta]) -> None:
        depth_change = self._scan_character(character)
        self._depth += depth_change
        if self._depth == 2 and not self._prefix_checked:
            self._match_call_prefix(character, deltas)
        if self._in_arguments:
            self._tool_calls.append_arguments(character, deltas)
            self._in_arguments = self._depth > 1
        else:
            self._buffer.append(character)
        if depth_change < 0 and not self._depth:
            self.is_finished = True
            if not self.is_tool_call:
                self._parse_buffered_object(deltas)

    def _scan_character(self, character: str) -> int:
        """Update the string and escape state, and return the change in nesting depth."""
        if self._in_escape:
            self._in_escape = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._in_escape = character == "\\"
        else:
            return (character in "{[") - (character in "}]")
        return 0

    def _match_call_prefix(self, bracket: str, deltas: list[Delta]) -> None:
        self._prefix_checked = True
        match = _CALL_PREFIX.fullmatch("".join(self._buffer))
        if bracket == "{" and match and match[1] in self._tool_calls.function_names:
            self.is_tool_call = self._in_arguments = True
            self._tool_calls.start_call(match[1], deltas)

    def _parse_buffered_object(self, deltas: list[Delta]) -> None:
        try:
            call = parse_json_object("".join(self._buffer), "call")
        except InvalidRequestError:
            return
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if isinstance(name, str) and name in self._tool_calls.function_names:
            self.is_tool_call = True
            self._tool_calls.start_call(name, deltas)
            serialized = arguments if isinstance(arguments, str) else json.dumps(arguments)
            self._tool_calls.append_arguments(serialized, deltas)

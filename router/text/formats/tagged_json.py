"""The format of Qwen and Llama 3: reasoning in <think> tags, and tool calls as JSON objects."""

from collections.abc import Mapping

from ....core.chat import Chat
from ..grammar import ANY_TEXT, format_literal, format_token
from ..output import Delta, ReasoningDelta
from .base import OutputParser, RenderedChat
from .tool_calls import JsonToolCallParser, ToolCallEmitter

_NO_TOKEN = -1


class TaggedJsonFormat:
    """Qwen wraps each call in <tool_call> tags. Llama 3 emits a bare call as its whole message."""

    stop_token_ids: tuple[int, ...] = ()

    def __init__(self, template_source: str, added_token_ids: Mapping[str, int]) -> None:
        def find_tag_ids(start_tag: str, end_tag: str) -> tuple[int, int]:
            if end_tag in template_source and {start_tag, end_tag} <= added_token_ids.keys():
                return added_token_ids[start_tag], added_token_ids[end_tag]
            return _NO_TOKEN, _NO_TOKEN

        self.think_start_id, self.think_end_id = find_tag_ids("<think>", "</think>")
        self.call_start_id, self.call_end_id = find_tag_ids("<tool_call>", "</tool_call>")
        self.has_bare_calls = "ipython" in template_source and "<|python_tag|>" in added_token_ids
        if self.has_bare_calls:
            self.call_start_id = added_token_ids["<|python_tag|>"]
        # Qwen3-Coder uses the same tags around XML.
        has_xml_calls = "<function=" in template_source
        self.supports_tools = self.call_start_id != _NO_TOKEN and not has_xml_calls

    def adapt_chat(self, chat: Chat) -> Chat:
        return chat

    def create_parser(self, rendered: RenderedChat) -> OutputParser | None:
        if self.think_start_id == _NO_TOKEN and not rendered.chat.offered_tools:
            return None
        return _TaggedJsonParser(self, rendered)

    def build_grammar_rules(self, rendered: RenderedChat) -> dict[str, str]:
        rules = {
            "start": f"{self._build_reasoning_expression(rendered)} reply",
            "reply": self._build_reply_expression(rendered),
        }
        key = "parameters" if self.has_bare_calls else "arguments"
        if call_objects := [
            format_literal(f'{{"name": "{function.name}", "{key}": ') + f' arguments_{index} "}}"'
            for index, function in enumerate(rendered.chat.callable_functions)
        ]:
            rules |= {"object": " | ".join(call_objects)} | self._build_call_rules(rendered)
        return rules

    def _build_reasoning_expression(self, rendered: RenderedChat) -> str:
        if self.think_start_id == _NO_TOKEN or _ends_with_tag(rendered.prompt, "</think>"):
            return ""
        body = rf'{ANY_TEXT}? {format_token(self.think_end_id)} "\n\n"'
        if _ends_with_tag(rendered.prompt, "<think>"):
            return body
        return f"({format_token(self.think_start_id)} {body})?"

    def _build_reply_expression(self, rendered: RenderedChat) -> str:
        if rendered.chat.must_call:
            return "calls"
        if rendered.has_structured_output:
            return "answer | calls" if rendered.chat.offered_tools else "answer"
        return r"/[^{\s](?s:.)*/ | calls" if self.has_bare_calls else f"{ANY_TEXT}? calls?"

    def _build_call_rules(self, rendered: RenderedChat) -> dict[str, str]:
        start_tag = format_token(self.call_start_id)
        if self.has_bare_calls:
            # Only the tag distinguishes a call from structured content, which may also be JSON.
            return {"calls": f"{start_tag}{'' if rendered.has_structured_output else '?'} object"}
        return {
            "call": rf'{start_tag} "\n" object "\n" {format_token(self.call_end_id)}',
            "calls": r'call ("\n" call)*' if rendered.chat.may_call_several else "call",
        }


class _TaggedJsonParser:
    def __init__(self, chat_format: TaggedJsonFormat, rendered: RenderedChat) -> None:
        function_names = {function.name for function in rendered.chat.callable_functions}
        self.tool_calls = ToolCallEmitter(function_names)
        self._format = chat_format
        self._allows_bare_calls = (
            chat_format.has_bare_calls
            and bool(function_names)
            and not rendered.has_structured_output
        )
        has_reasoning = chat_format.think_start_id != _NO_TOKEN
        self._in_reasoning = has_reasoning and _ends_with_tag(rendered.prompt, "<think>")
        self._before_content = True
        self._call_parser: JsonToolCallParser | None = None
        # Newlines adjacent to a tag are dropped, so trailing ones are buffered until more text.
        self._after_tag = self._in_reasoning
        self._pending_newlines = ""

    def feed(self, token_id: int, text: str, deltas: list[Delta]) -> str:
        chat_format = self._format
        if self._in_reasoning:
            if token_id == chat_format.think_end_id:
                self._in_reasoning = False
                self._handle_tag()
            elif reasoning := self._trim_newlines(text):
                if deltas and isinstance(delta := deltas[-1], ReasoningDelta):
                    delta.text += reasoning
                else:
                    deltas.append(ReasoningDelta(reasoning))
            return ""
        if token_id == chat_format.think_start_id and self._before_content:
            self._in_reasoning = True
            self._handle_tag()
            return ""
        is_call_tag = token_id in (chat_format.call_start_id, chat_format.call_end_id)
        if is_call_tag and self.tool_calls.function_names:
            unparsed_text = self._finish_call()
            if token_id == chat_format.call_start_id:
                self._call_parser = JsonToolCallParser(self.tool_calls)
            self._handle_tag()
            return unparsed_text
        return self._trim_newlines(self._extract_tool_calls(text, deltas))

    def flush(self, deltas: list[Delta]) -> str:
        text = self._pending_newlines + self._finish_call()
        if self._in_reasoning and text:
            deltas.append(ReasoningDelta(text))
            return ""
        return text

    def _extract_tool_calls(self, text: str, deltas: list[Delta]) -> str:
        """Append the tool calls in `text` to `deltas`, and return the remaining content."""
        if self._call_parser is None:
            if self._before_content and self._format.has_bare_calls and self.tool_calls.num_calls:
                text = text.lstrip("; \n")
            may_start_call = self._before_content and self._allows_bare_calls
            if not (may_start_call and text.lstrip().startswith("{")):
                self._before_content = self._before_content and not text.strip()
                return text
            self._call_parser = JsonToolCallParser(self.tool_calls)
        remainder = self._call_parser.feed(text, deltas)
        if not self._call_parser.is_finished:
            return ""
        self._before_content = self._call_parser.is_tool_call and self._format.has_bare_calls
        return self._finish_call() + self._extract_tool_calls(remainder, deltas)

    def _finish_call(self) -> str:
        """Discard the call parser, and return its text if that was not a tool call."""
        call_parser, self._call_parser = self._call_parser, None
        return call_parser.unparsed_text if call_parser else ""

    def _handle_tag(self) -> None:
        self._after_tag, self._pending_newlines = True, ""

    def _trim_newlines(self, text: str) -> str:
        if not (self._after_tag or self._pending_newlines or "\n" in text):
            return text
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        body = text.rstrip("\n")
        if not body:
            self._pending_newlines += text
            return ""
        newlines, self._pending_newlines = self._pending_newlines, text[len(body) :]
        return newlines + body


def _ends_with_tag(prompt: str, tag: str) -> bool:
    return prompt[-32:].rstrip().endswith(tag)

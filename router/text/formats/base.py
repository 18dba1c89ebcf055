"""The interfaces that a chat format implements."""

from dataclasses import dataclass
from typing import Protocol

from ....core.chat import Chat
from ..output import Delta
from .tool_calls import ToolCallEmitter


@dataclass(frozen=True)
class RenderedChat:
    chat: Chat
    prompt: str
    # Whether a structured output option constrains the content.
    has_structured_output: bool


class OutputParser(Protocol):
    """A streaming parser for one choice.

    Both methods append reasoning and tool calls to `deltas`, and return the content that follows
    them, which the caller checks for stop strings.
    """

    tool_calls: ToolCallEmitter

    def feed(self, token_id: int, text: str, deltas: list[Delta]) -> str:
        """Consume one token and its decoded `text`."""

    def flush(self, deltas: list[Delta]) -> str:
        """Release buffered text at the end of the choice."""


class ChatFormat(Protocol):
    supports_tools: bool
    # Tokens that end a turn, in addition to the checkpoint's EOS tokens.
    stop_token_ids: tuple[int, ...]

    def adapt_chat(self, chat: Chat) -> Chat:
        """Return `chat` in the form that the template requires, or raise InvalidRequestError."""

    def create_parser(self, rendered: RenderedChat) -> OutputParser | None:
        """Return None if all generated text is content."""

    def build_grammar_rules(self, rendered: RenderedChat) -> dict[str, str]:
        """Return Lark rules by name, including `start`.

        They may refer to two kinds of rule that the caller defines: `answer` for structured
        output, and `arguments_N` for the Nth of `Chat.callable_functions`.
        """

"""Incremental detokenization."""

import codecs
from collections.abc import Sequence

from .vocabulary import Vocabulary


class Detokenizer:
    """Buffers incomplete UTF-8 sequences across tokens. Invalid bytes decode to U+FFFD.

    Args:
        starts_text: Whether the first token starts a text instead of continuing one. If so, the
            prefix space of a SentencePiece tokenizer is stripped.

    Attributes:
        has_state: If False, `decode_token` would return `token_texts[token_id]` unless that is
            None, so a per-token loop can skip the call.
    """

    __slots__ = ("_pending_bytes", "_strip_prefix_space", "_vocabulary", "has_state", "token_texts")

    def __init__(self, vocabulary: Vocabulary, *, starts_text: bool) -> None:
        self._vocabulary = vocabulary
        self.token_texts = vocabulary.token_texts
        self._pending_bytes = b""
        self._strip_prefix_space = starts_text and vocabulary.adds_prefix_space
        self.has_state = self._strip_prefix_space

    def decode_token(self, token_id: int) -> str:
        text = self.token_texts[token_id]
        if text is None or (text and self._pending_bytes):
            data = self._pending_bytes + self._vocabulary.token_bytes[token_id]
            text, num_consumed = codecs.utf_8_decode(data, "replace", False)
            self._pending_bytes = data[num_consumed:]
            self.has_state = self._strip_prefix_space or bool(self._pending_bytes)
        if self._strip_prefix_space and text:
            self._strip_prefix_space = False
            self.has_state = bool(self._pending_bytes)
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        pending_bytes, self._pending_bytes = self._pending_bytes, b""
        return pending_bytes.decode(errors="replace")


def decode_tokens(vocabulary: Vocabulary, token_ids: Sequence[int]) -> str:
    """Decode a complete text, skipping special tokens."""
    detokenizer = Detokenizer(vocabulary, starts_text=True)
    return "".join(map(detokenizer.decode_token, token_ids)) + detokenizer.flush()

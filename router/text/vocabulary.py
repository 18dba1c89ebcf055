"""Tokenization, and the per-token tables that detokenization reads."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from ...core.errors import CheckpointError
from ...models.tokenizer import build_grammar_tokenizer

_CHUNK_CHARS = 1 << 16
# Upper bound on the tokens that splitting a text at a chunk boundary can add.
_CHUNK_SLACK_TOKENS = 64


class Vocabulary:
    """A thread-safe tokenizer wrapper.

    Args:
        size: The model's vocabulary size, which may be padded beyond the tokenizer's.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> None:
        self.size = size
        self._tokenizer = tokenizer
        try:
            self.grammar_tokenizer = build_grammar_tokenizer(
                tokenizer, size, eos_token_ids, slices=[]
            )
        except ValueError as error:
            raise CheckpointError(f"unsupported tokenizer type: {error}") from None
        added_tokens = tokenizer.get_added_tokens_decoder()
        self.added_token_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        self.special_token_ids = frozenset(
            token_id for token_id, token in added_tokens.items() if token.special
        )
        self.token_bytes = [self._get_token_bytes(token_id) for token_id in range(size)]
        # The output text of each token; None if its bytes are not valid UTF-8 by themselves.
        self.token_texts = [
            "" if token_id in self.special_token_ids else _try_decode_utf8(data)
            for token_id, data in enumerate(self.token_bytes)
        ]
        self._bos_token_ids = self.encode("", add_special_tokens=True)[:1]
        # SentencePiece prepends a space when it encodes a text, and strips it when it decodes.
        probe_bytes = b"".join(self.token_bytes[token_id] for token_id in self.encode("a"))
        self.adds_prefix_space = probe_bytes == b" a"

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # Unlike `Tokenizer.encode`, the batch call releases the GIL.
        encodings = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encodings[0].ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode `text` with the tokenizer's BOS token, unless `text` already starts with it."""
        token_ids = self.encode(text, add_special_tokens=True)
        return token_ids[1:] if token_ids[:2] == self._bos_token_ids * 2 else token_ids

    def encode_word_variants(self, word: str) -> set[tuple[int, ...]]:
        """Return the token sequences of `word` with and without a leading space."""
        # The newline absorbs SentencePiece's prefix space, which would hide the second variant.
        prefix = "\n" if self.adds_prefix_space else ""
        num_prefix_tokens = len(self.encode(prefix))
        variants = {word, word.removeprefix(" "), " " + word.removeprefix(" ")} - {""}
        return {tuple(self.encode(prefix + text)[num_prefix_tokens:]) for text in variants} - {()}

    def exceeds_token_limit(self, text: str, max_tokens: int) -> bool:
        """Return True if a lower bound on the token count of `text` exceeds `max_tokens`.

        Long texts are counted in chunks, so that an oversized one is never tokenized in full.
        False does not imply that `text` fits.
        """
        if len(text) <= max(_CHUNK_CHARS, 4 * max_tokens):
            return False
        num_tokens = 0
        for start in range(0, len(text), _CHUNK_CHARS):
            num_tokens += len(self.encode(text[start : start + _CHUNK_CHARS])) - _CHUNK_SLACK_TOKENS
            if num_tokens > max_tokens:
                return True
        return False

    def _get_token_bytes(self, token_id: int) -> bytes:
        if self._tokenizer.id_to_token(token_id) is None:
            return b""
        # llguidance reserves the byte 0xFF as its special token prefix, and decodes it as empty.
        return self.grammar_tokenizer.decode_bytes([token_id]) or b"\xff"


def _try_decode_utf8(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None

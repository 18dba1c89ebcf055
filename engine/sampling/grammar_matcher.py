"""Grammar-constrained decoding with llguidance."""

from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from ...core.errors import InvalidRequestError


class GrammarMatcher:
    """One sequence's parser state. A matcher error raises InvalidRequestError."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._raise_if_failed()

    @classmethod
    def compile(cls, serialized_grammar: str, tokenizer: LLTokenizer) -> Self:
        """Slow for a large schema, but releases the GIL."""
        return cls(LLMatcher(tokenizer, serialized_grammar, log_level=0))

    @property
    def is_terminated(self) -> bool:
        """Whether only EOS may follow."""
        return self._matcher.is_stopped()

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy())

    def accept_token(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def compute_bitmask(self) -> NDArray[np.int32]:
        """Return a set bit for each token that may come next."""
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._raise_if_failed()
        return bitmask

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequestError("grammar", f"cannot be enforced: {reason}")

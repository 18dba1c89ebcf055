"""Converts penalties, biases, bans and grammars into edits and masks for the next logits.

All state is a function of the sequence's tokens, so another worker can rebuild it by replay.
"""

import copy
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from ...core.errors import InvalidRequestError
from ...core.request import TokenizedRequest
from .grammar_matcher import GrammarMatcher
from .metadata import SamplingMetadata, SparseLogitEdits

# The rows of `_LogitEditTable.values`.
_BIAS, _REPETITION_PENALTY, _OFFSET = range(3)


class NoAllowedTokenError(InvalidRequestError):
    def __init__(self) -> None:
        problem = "bad_words, min_tokens or no_repeat_ngram_size bans every token that it allows"
        super().__init__("grammar", problem)


def needs_logits_processor(request: TokenizedRequest) -> bool:
    sampling = request.sampling
    return bool(
        request.grammar
        or request.banned_sequences
        or sampling.logit_bias
        or sampling.min_tokens
        or sampling.no_repeat_ngram_size
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
        or sampling.top_p_decay != 1
    )


class _LogitEditTable:
    """One column of edits for each token. It is updated incrementally, and read without a copy."""

    def __init__(self) -> None:
        # Both map a token to its column. Copies share the first, which may be vocabulary-sized.
        self._frozen_columns: dict[int, int] = {}
        self._new_columns: dict[int, int] = {}
        self._token_ids = np.empty(0, np.int32)
        self.values = np.empty((3, 0), np.float32)

    def __len__(self) -> int:
        return len(self._frozen_columns) + len(self._new_columns)

    def freeze_columns(self) -> None:
        """Move the current token-to-column entries into the map that copies share."""
        self._frozen_columns, self._new_columns = self._frozen_columns | self._new_columns, {}

    def copy(self) -> "_LogitEditTable":
        clone = _LogitEditTable()
        clone._frozen_columns, clone._new_columns = self._frozen_columns, self._new_columns.copy()
        clone._token_ids, clone.values = self._token_ids.copy(), self.values.copy()
        return clone

    def ensure_column(self, token: int) -> int:
        """Return the column of `token`, adding an identity edit if needed. May replace `values`."""
        if (column := self._new_columns.get(token, self._frozen_columns.get(token))) is None:
            column = self._new_columns[token] = len(self)
            if column == len(self._token_ids):
                growth = max(column // 8, 64)
                self._token_ids = np.pad(self._token_ids, (0, growth))
                self.values = np.pad(self.values, ((0, 0), (0, growth)))
                self.values[_REPETITION_PENALTY, column:] = 1
            self._token_ids[column] = token
        return column

    def ensure_columns(self, tokens: Iterable[int]) -> list[int]:
        return [self.ensure_column(token) for token in tokens]

    def build_edits(self, banned_tokens: Iterable[int]) -> SparseLogitEdits:
        """`banned_tokens` applies to the result only, not to the table."""
        banned_columns = self.ensure_columns(banned_tokens)
        num_columns = len(self)
        bias, repetition_penalty, offsets = self.values[:, :num_columns]
        if banned_columns:
            bias = bias.copy()
            bias[banned_columns] = -np.inf
        return SparseLogitEdits(self._token_ids[:num_columns], bias, repetition_penalty, offsets)


class LogitsProcessor:
    """One sequence's state. Build one for the prompt, and copy it for each choice or beam."""

    def __init__(self, request: TokenizedRequest, grammar: GrammarMatcher | None) -> None:
        sampling = self._sampling = request.sampling
        self.top_p = sampling.top_p
        self._grammar = grammar
        self._tokens = array("i", request.prompt)
        self._min_length = len(request.prompt) + sampling.min_tokens
        self._token_counts: Counter[int] = Counter()
        table = self._table = _LogitEditTable()
        bias_columns = table.ensure_columns(sampling.logit_bias)
        table.values[_BIAS, bias_columns] = list(sampling.logit_bias.values())
        # Multi-token banned sequences, keyed by their second-to-last token.
        self._banned_sequences: dict[int, list[array[int]]] = defaultdict(list)
        for banned in request.banned_sequences:
            if len(banned) > 1:
                self._banned_sequences[banned[-2]].append(array("i", banned))
            else:
                column = table.ensure_column(banned[0])
                table.values[_BIAS, column] = -np.inf
        if sampling.repetition_penalty != 1:
            prompt_columns = table.ensure_columns(set(request.prompt))
            table.values[_REPETITION_PENALTY, prompt_columns] = sampling.repetition_penalty
        if sampling.prompt_ignore_length is not None:
            for token, count in Counter(request.prompt[sampling.prompt_ignore_length :]).items():
                self._update_penalties(token, count)
        table.freeze_columns()

    @property
    def is_grammar_terminated(self) -> bool:
        return self._grammar is not None and self._grammar.is_terminated

    def copy(self) -> "LogitsProcessor":
        clone = copy.copy(self)
        clone._grammar = self._grammar.copy() if self._grammar else None
        clone._tokens = self._tokens[:]
        clone._token_counts = self._token_counts.copy()
        clone._table = self._table.copy()
        return clone

    def accept_token(self, token: int) -> None:
        sampling = self._sampling
        self._tokens.append(token)
        self._update_penalties(token, 1)
        if self._grammar:
            self._grammar.accept_token(token)
        if token == sampling.top_p_reset_ids:
            self.top_p = sampling.top_p
        elif sampling.top_p_decay != 1:
            self.top_p = max(self.top_p * sampling.top_p_decay, sampling.top_p_min)

    def apply(self, batch_index: int, metadata: SamplingMetadata) -> None:
        """Add the next token's edits and mask to `metadata`, or raise NoAllowedTokenError."""
        edits = self._table.build_edits(self._get_banned_tokens())
        if self._grammar:
            mask = self._grammar.compute_bitmask()
            if len(banned := edits.token_ids[edits.bias == -np.inf]):
                num_allowed = np.bitwise_count(mask.view(np.uint32)).sum()
                if num_allowed == (mask[banned >> 5] >> (banned & 31) & 1).sum():
                    raise NoAllowedTokenError
            metadata.masks[batch_index] = mask
        if len(edits.token_ids):
            metadata.edits[batch_index] = edits

    def _update_penalties(self, token: int, count: int) -> None:
        sampling = self._sampling
        presence, frequency = sampling.presence_penalty, sampling.frequency_penalty
        if presence or frequency or sampling.repetition_penalty != 1:
            self._token_counts[token] += count
            column = self._table.ensure_column(token)
            self._table.values[_REPETITION_PENALTY, column] = sampling.repetition_penalty
            self._table.values[_OFFSET, column] = -presence - frequency * self._token_counts[token]

    def _get_banned_tokens(self) -> list[int]:
        """Return the tokens that are banned at the next position only."""
        tokens, ngram_size = self._tokens, self._sampling.no_repeat_ngram_size
        banned_tokens = [
            banned[-1]
            for banned in self._banned_sequences.get(tokens[-1], ())
            if tokens[1 - len(banned) :] == banned[:-1]
        ]
        if len(tokens) < self._min_length:
            banned_tokens += self._sampling.stop_token_ids
        if 0 < ngram_size <= len(tokens):
            banned_tokens += self._find_ngram_completions(ngram_size)
        return banned_tokens

    def _find_ngram_completions(self, ngram_size: int) -> list[int]:
        """Return the tokens that have followed the last `ngram_size - 1` tokens before."""
        tokens = np.frombuffer(self._tokens, np.int32)
        positions = np.arange(ngram_size - 1, len(tokens))
        for distance in range(1, ngram_size):
            positions = positions[tokens[positions - distance] == tokens[-distance]]
            if not len(positions):
                break
        completions: list[int] = np.unique(tokens[positions]).tolist()
        return completions

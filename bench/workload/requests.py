"""Benchmark requests as plain data. Synthetic prompts are generated at send time to save memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .settings import MIN_TOKEN_ID

# Each word is a single token in common vocabularies.
_WORDS = (
    "the of and to in is that for it as was with be by on not he this are or his from at which but "
    "have an had they you were their one all we can her has there been if more when will would who "
    "so no out up into time only new some could them other than then now its"
)


class BenchmarkRequest(NamedTuple):
    """One request, with either a dataset's `prompt` or the `segments` of a synthetic prompt.

    Attributes:
        max_tokens: The output length; 0 until the schedule has assigned one.
        prompt: Text, token ids or chat messages.
        segments: (segment id, length) pairs. Equal ids generate equal tokens.
        think_time_s: The delay after the same user's previous response.
        epoch: The pass over the dataset. Different epochs share no cached prefix.
    """

    max_tokens: int
    prompt: Any = None
    segments: Sequence[Sequence[int]] = ()
    think_time_s: float = 0.0
    epoch: int = 0


class VirtualUser(NamedTuple):
    """Sends `requests` sequentially. `start_s` is the arrival time, or None in a closed loop."""

    start_s: float | None
    requests: list[BenchmarkRequest]


class Conversation(NamedTuple):
    """The turns of one dataset entry. Only the entries of a trace have a `timestamp_s`."""

    requests: list[BenchmarkRequest]
    timestamp_s: float | None = None


def generate_prompt_ids(
    request: BenchmarkRequest, seed: Sequence[int], vocab_size: int
) -> list[int]:
    token_ids: list[int] = []
    for segment_id, length in request.segments:
        rng = np.random.default_rng([segment_id, request.epoch, *seed])
        token_ids += rng.integers(MIN_TOKEN_ID, vocab_size, length).tolist()
    return token_ids


def convert_ids_to_words(token_ids: list[int]) -> str:
    """Return text of about one token per id, for servers that do not accept token ids."""
    words = _WORDS.split()
    return " ".join([words[token_id % len(words)] for token_id in token_ids])

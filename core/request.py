"""A tokenized request, and the per-token and per-request values that it produces."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .sampling import SamplingConfig

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenizedRequest:
    """A validated, tokenized request.

    In `sampling` the model's defaults are filled in, `seed` and `max_tokens` are set,
    `stop_token_ids` includes EOS unless it is ignored, and `embedding_bias` is folded into
    `logit_bias`. Workers read `banned_sequences` and `grammar` (llguidance's serialized form), not
    the text fields that they were compiled from.
    """

    prompt: list[int]
    sampling: SamplingConfig
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    grammar: str = ""


class TokenLogprob(NamedTuple):
    """`top` holds the top (token id, logprob) pairs in descending order, without -inf entries."""

    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass
class StageTimes:
    """The time that a request spent in each stage, measured by the router."""

    queue_s: float = 0.0
    prefill_s: float = 0.0
    transfer_s: float = 0.0
    decode_s: float = 0.0

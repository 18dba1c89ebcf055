"""What a model runner returns for one step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..core.request import TokenLogprob


class BeamCandidate(NamedTuple):
    """A possible next token of a beam. `score` includes the logit edits; `logprob` is raw."""

    token: int
    score: float
    logprob: float


@dataclass
class ModelRunnerOutput:
    """The results of one step.

    `tokens`, `logprobs` and `beam_candidates` are indexed by batch index, which is a decode token's
    index in the scheduler output. `tokens[i]` is empty if the logits contained NaN or allowed no
    token, and `logprobs[i]` has one entry for each of `tokens[i]`. `beam_candidates[i]` has finite
    scores only, in descending order.

    `prompt_logprobs` is keyed by chunk index. `failed_chunks` has the indices of the chunks whose
    last hidden state is not finite.
    """

    tokens: list[list[int]] = field(default_factory=list)
    logprobs: dict[int, list[TokenLogprob]] = field(default_factory=dict)
    beam_candidates: dict[int, list[BeamCandidate]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprob]] = field(default_factory=dict)
    failed_chunks: list[int] = field(default_factory=list)


# Fills part of a step's output from host arrays, once the step's device-to-host copies are done.
OutputCallback = Callable[[ModelRunnerOutput], None]


class PendingOutput(Protocol):
    def get_output(self) -> ModelRunnerOutput:
        """Block until the step completes; its KV is then visible to other streams. Thread-safe."""

"""Result types of the Python API. A streamed reply is a series of deltas of the same types."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from .request import StageTimes, TokenLogprob

OutputFinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class ToolCall:
    """In a stream, the first delta has `id` and `name`; later deltas append to `arguments`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(slots=True)
class Output:
    """One choice or beam. An EOS or stop token is the last of `token_ids`, and has no text."""

    index: int
    text: str = ""
    token_ids: Sequence[int] = ()
    # For each token, the version of the weights that sampled it.
    weight_versions: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()
    cumulative_logprob: float | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: OutputFinishReason | None = None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(slots=True)
class Reply:
    """In a stream, the first delta has the prompt fields, and the last has `usage` and `times`."""

    outputs: list[Output]
    prompt_token_ids: list[int] = field(default_factory=list)
    # One entry for each prompt token but the first.
    prompt_logprobs: list[TokenLogprob] | None = None
    usage: Usage | None = None
    times: StageTimes | None = None

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return "".join(output.text for output in self.outputs if output.index == 0)


@dataclass(frozen=True)
class ModelInfo:
    model: str
    # None until a worker has joined.
    max_model_len: int | None
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    has_chat_template: bool
    supports_tools: bool
    build: str


def _join_tool_calls(deltas: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    by_index: dict[int, list[ToolCall]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return tuple(
        replace(call_deltas[0], arguments="".join(delta.arguments for delta in call_deltas))
        for call_deltas in by_index.values()
    )


def join_outputs(deltas: Sequence[Output]) -> Output:
    """Concatenate the streamed `deltas` of one choice."""
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        weight_versions=[version for delta in deltas for version in delta.weight_versions],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=_join_tool_calls(call for delta in deltas for call in delta.tool_calls),
    )

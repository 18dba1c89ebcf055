"""The output of one choice as an ordered list of deltas, which each protocol serializes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from ...core.reply import OutputFinishReason, ToolCall
from ...core.request import TokenLogprob


@dataclass(slots=True)
class ReasoningDelta:
    text: str


# A `str` is a fragment of the content; it has no wrapper because nearly every token produces one.
Delta = str | ReasoningDelta | ToolCall


@dataclass(slots=True)
class ChoiceOutput:
    """What one choice generated since its previous output.

    Attributes:
        deltas: Content, reasoning and tool call fragments, in generation order. Adjacent deltas
            may have the same type. Content that is withheld as a possible stop string prefix
            appears where it is released.
        weight_versions: The weights version that sampled each of `token_ids`.
        cumulative_logprob: The sum over the whole choice; None unless logprobs were requested.
        stop_string: The stop string that ended the choice, if any. It is not in `deltas`.
    """

    index: int
    deltas: list[Delta]
    token_ids: list[int]
    weight_versions: list[int]
    logprobs: Sequence[TokenLogprob] = ()
    cumulative_logprob: float | None = None
    finish_reason: OutputFinishReason | None = None
    stop_string: str | None = None

    def flatten_deltas(self) -> tuple[str, str, tuple[ToolCall, ...]]:
        """Return the content, the reasoning and the tool calls, for formats that have no order."""
        content = reasoning = ""
        tool_calls: tuple[ToolCall, ...] = ()
        for delta in self.deltas:
            # Comparing types is several times cheaper than an `isinstance` call that fails.
            if type(delta) is str:
                content += delta
            elif type(delta) is ReasoningDelta:
                reasoning += delta.text
            elif type(delta) is ToolCall:
                if tool_calls and tool_calls[-1].index == delta.index:
                    tool_calls = (*tool_calls[:-1], _merge_tool_call((tool_calls[-1], delta)))
                else:
                    tool_calls += (delta,)
        return content, reasoning, tool_calls


def merge_choice_outputs(outputs: Sequence[ChoiceOutput]) -> ChoiceOutput:
    """Concatenate the consecutive `outputs` of one choice."""
    return replace(
        outputs[-1],
        deltas=list(_coalesce_deltas([delta for output in outputs for delta in output.deltas])),
        token_ids=[token_id for output in outputs for token_id in output.token_ids],
        weight_versions=[version for output in outputs for version in output.weight_versions],
        logprobs=[logprob for output in outputs for logprob in output.logprobs],
    )


def _coalesce_deltas(deltas: list[Any]) -> Iterator[Delta]:
    """Merge each run of content, of reasoning or of one tool call's fragments into one delta."""
    for delta_type, run in groupby(deltas, type):
        if delta_type is str:
            yield "".join(run)
        elif delta_type is ReasoningDelta:
            yield ReasoningDelta("".join([delta.text for delta in run]))
        else:
            for _, fragments in groupby(run, attrgetter("index")):
                yield _merge_tool_call(list(fragments))


def _merge_tool_call(fragments: Sequence[ToolCall]) -> ToolCall:
    return replace(fragments[0], arguments="".join([call.arguments for call in fragments]))

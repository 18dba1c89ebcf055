"""Converts the tokens of one choice to outputs, independently of how they are batched."""

from collections.abc import Container

from ...core.reply import OutputFinishReason
from ...core.sampling import MAX_VOCAB_SIZE
from ..dispatch.token_stream import ChoiceState
from .detokenizer import Detokenizer
from .formats.base import OutputParser
from .output import ChoiceOutput, Delta
from .stop_strings import StopChecker


class ChoiceProcessor:
    """Detokenizes a choice, parses reasoning and tool calls, and applies stop strings.

    Args:
        parser: None if all generated text is content.
        stop_checker: None without stop strings. They apply to content only.
        stop_token_ids: Tokens that are reported but contribute no text.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        parser: OutputParser | None,
        stop_checker: StopChecker | None,
        stop_token_ids: Container[int],
        *,
        return_logprobs: bool,
    ) -> None:
        self.num_processed_tokens = 0
        self._detokenizer = detokenizer
        self._parser = parser
        self._stop_checker = stop_checker
        self._stop_token_ids = stop_token_ids
        self._cumulative_logprob = 0.0 if return_logprobs else None

    def process_tokens(self, choice: ChoiceState, max_tokens: int) -> ChoiceOutput:
        """Process up to `max_tokens` new tokens, ending at one that completes a stop string."""
        start = end = self.num_processed_tokens
        token_ids = choice.token_ids[start : start + max_tokens]
        detokenizer, parser, stop_checker = self._detokenizer, self._parser, self._stop_checker
        deltas: list[Delta] = []
        finish_reason: OutputFinishReason | None = None
        for token_id in token_ids:
            end += 1
            if token_id in self._stop_token_ids:
                continue
            text = detokenizer.token_texts[token_id]
            if text is None or detokenizer.has_state:
                text = detokenizer.decode_token(token_id)
            if parser:
                text = parser.feed(token_id, text, deltas)
            if stop_checker:
                text = stop_checker.feed(text)
            if text:
                deltas.append(text)
            if stop_checker and stop_checker.matched_string:
                del token_ids[end - start :]
                finish_reason = "stop"
                break
        else:
            if choice.finish_reason and end == len(choice.token_ids):
                self._flush_buffered_text(deltas)
                finish_reason = choice.finish_reason
        self.num_processed_tokens = end
        output = ChoiceOutput(choice.index, deltas, token_ids, choice.weight_versions[start:end])
        if finish_reason:
            self._set_finish_reason(output, finish_reason)
        if self._cumulative_logprob is not None:
            output.logprobs = choice.pop_logprobs(end - start)
            for entry in output.logprobs:
                self._cumulative_logprob += entry.logprob
            output.cumulative_logprob = self._cumulative_logprob
        return output

    def _flush_buffered_text(self, deltas: list[Delta]) -> None:
        text = self._detokenizer.flush()
        if self._parser:
            # No added token has the id MAX_VOCAB_SIZE, so this is parsed as plain text.
            text = self._parser.feed(MAX_VOCAB_SIZE, text, deltas) + self._parser.flush(deltas)
        if self._stop_checker:
            text = self._stop_checker.feed(text) + self._stop_checker.buffered_text
        if text:
            deltas.append(text)

    def _set_finish_reason(self, output: ChoiceOutput, reason: OutputFinishReason) -> None:
        if self._stop_checker and self._stop_checker.matched_string:
            output.stop_string, reason = self._stop_checker.matched_string, "stop"
        has_tool_calls = self._parser and self._parser.tool_calls.num_calls
        output.finish_reason = "tool_calls" if has_tool_calls and reason == "stop" else reason

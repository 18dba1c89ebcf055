"""Serializes choices as JSON text. This runs per token, so it builds no intermediate dicts."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as quote_json

from ....core.reply import ToolCall
from ...frontend.output_processor import OutputProcessor
from ...text.detokenizer import Detokenizer, decode_tokens
from ...text.output import ChoiceOutput
from ...text.vocabulary import Vocabulary
from .logprobs import LogprobFormatter, format_logprob
from .requests import OpenAIRequest


class ChoiceFormatter(ABC):
    """Formats the choices of `request.prompts[prompt_index]`.

    Create it after the first read from `processor`, when prompt logprobs are available.
    """

    def __init__(
        self,
        request: OpenAIRequest,
        prompt_index: int,
        processor: OutputProcessor,
        logprob_formatter: LogprobFormatter,
    ) -> None:
        num_choices = request.sampling.num_return_sequences
        self._index_offset = prompt_index * num_choices
        self._logprob_formatter = logprob_formatter
        self._unstarted_choices = set(range(num_choices))
        self._is_streaming = request.options.stream
        self._return_token_ids = request.options.return_token_ids
        self.prompt_fields = self._format_prompt_fields(request, processor)

    def format_choice(self, output: ChoiceOutput) -> str:
        """Return one element of `choices`, for a streamed or a complete `output`."""
        is_first = output.index in self._unstarted_choices
        if is_first:
            self._unstarted_choices.remove(output.index)
        fields = self._format_deltas(output, is_first)
        if output.cumulative_logprob is None:
            fields += ',"logprobs":null'
        else:
            fields += (
                f',"logprobs":{self._format_logprobs(output, is_first)}'
                f',"cumulative_logprob":{format_logprob(output.cumulative_logprob)}'
            )
        if self._return_token_ids:
            fields += f',"token_ids":{output.token_ids},"weight_versions":{output.weight_versions}'
        finish_reason = f'"{output.finish_reason}"' if output.finish_reason else "null"
        index = self._index_offset + output.index
        return f'{{"index":{index},{fields},"finish_reason":{finish_reason}}}'

    def _format_prompt_fields(self, request: OpenAIRequest, processor: OutputProcessor) -> str:
        token_ids = processor.request.prompt
        fields = f',"prompt_token_ids":{token_ids}' if self._return_token_ids else ""
        if request.return_prompt_logprobs:
            logprobs = processor.prompt_logprobs or ()
            entries = self._logprob_formatter.format_entries(token_ids[1:], logprobs)
            fields += f',"prompt_logprobs":[null{"," if entries else ""}{entries}]'
        return fields

    @abstractmethod
    def _format_deltas(self, output: ChoiceOutput, is_first: bool) -> str: ...

    @abstractmethod
    def _format_logprobs(self, output: ChoiceOutput, is_first: bool) -> str: ...


class ChatChoiceFormatter(ChoiceFormatter):
    def _format_deltas(self, output: ChoiceOutput, is_first: bool) -> str:
        content, reasoning, tool_calls = output.flatten_deltas()
        if content:
            fields = f'"content":{quote_json(content)}'
        else:
            fields = '"content":null' if tool_calls else '"content":""'
        if is_first:
            fields = '"role":"assistant",' + fields
        if reasoning:
            fields += f',"reasoning_content":{quote_json(reasoning)}'
        if tool_calls:
            call_objects = [_convert_tool_call(call, self._is_streaming) for call in tool_calls]
            fields += f',"tool_calls":{json.dumps(call_objects)}'
        return f'"delta":{{{fields}}}' if self._is_streaming else f'"message":{{{fields}}}'

    def _format_logprobs(self, output: ChoiceOutput, is_first: bool) -> str:
        entries = self._logprob_formatter.format_entries(output.token_ids, output.logprobs)
        return f'{{"content":[{entries}]}}'


class CompletionChoiceFormatter(ChoiceFormatter):
    def __init__(
        self,
        request: OpenAIRequest,
        prompt_index: int,
        processor: OutputProcessor,
        logprob_formatter: LogprobFormatter,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__(request, prompt_index, processor, logprob_formatter)
        prompt, echo = request.prompts[prompt_index], request.options.echo
        token_ids, sampling = processor.request.prompt, processor.request.sampling
        self._echo_text = ""
        self._echo_columns: list[str] = []
        if echo:
            self._echo_text = (
                prompt if isinstance(prompt, str) else decode_tokens(vocabulary, token_ids)
            )
        if sampling.logprobs is None:
            return
        self._offset_trackers = [
            _TextOffsetTracker(
                Detokenizer(vocabulary, starts_text=processor.starts_text), len(self._echo_text)
            )
            for _ in range(sampling.num_return_sequences)
        ]
        if echo:
            offsets = _compute_prompt_offsets(self._echo_text, token_ids, vocabulary)
            logprobs = [None, *(processor.prompt_logprobs or ())]
            self._echo_columns = logprob_formatter.format_columns(token_ids, logprobs, offsets)

    def _format_deltas(self, output: ChoiceOutput, is_first: bool) -> str:
        # Only chat prompts have an output parser, so every delta is content.
        text = "".join(output.deltas)  # type: ignore[arg-type]
        if is_first:
            return f'"text":{quote_json(self._echo_text + text)}{self.prompt_fields}'
        return f'"text":{quote_json(text)}'

    def _format_logprobs(self, output: ChoiceOutput, is_first: bool) -> str:
        offsets = map(self._offset_trackers[output.index].consume_token, output.token_ids)
        columns = self._logprob_formatter.format_columns(output.token_ids, output.logprobs, offsets)
        if is_first and self._echo_columns:
            columns = [
                f"{echoed},{generated}" if generated else echoed
                for echoed, generated in zip(self._echo_columns, columns, strict=True)
            ]
        tokens, token_logprobs, top_logprobs, text_offsets = columns
        return (
            f'{{"tokens":[{tokens}],"token_logprobs":[{token_logprobs}],'
            f'"top_logprobs":[{top_logprobs}],"text_offset":[{text_offsets}]}}'
        )


class _TextOffsetTracker:
    def __init__(self, detokenizer: Detokenizer, start_offset: int) -> None:
        self._detokenizer = detokenizer
        self.next_offset = start_offset

    def consume_token(self, token_id: int) -> int:
        """Return the character offset at which the token starts."""
        offset = self.next_offset
        self.next_offset += len(self._detokenizer.decode_token(token_id))
        return offset


def _compute_prompt_offsets(
    text: str, token_ids: list[int], vocabulary: Vocabulary
) -> Iterator[int]:
    tracker = _TextOffsetTracker(Detokenizer(vocabulary, starts_text=True), 0)
    for token_id in token_ids:
        yield min(tracker.consume_token(token_id), len(text))
        if token_id in vocabulary.special_token_ids:
            # A special token has a length only if it occurs literally in `text`.
            token_text = vocabulary.token_bytes[token_id].decode()
            if text.startswith(token_text, tracker.next_offset):
                tracker.next_offset += len(token_text)


def _convert_tool_call(call: ToolCall, is_streaming: bool) -> dict[str, object]:
    index_field = {"index": call.index} if is_streaming else {}
    if not call.id:
        return {**index_field, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**index_field, "id": call.id, "type": "function", "function": function}

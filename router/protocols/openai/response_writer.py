"""Writes a completion or chat response, as one JSON document or as server-sent events."""

import json
import secrets
import time
from functools import partial

from ....core.tasks import gather_or_cancel
from ...frontend.output_processor import OutputProcessor
from ...frontend.pipeline import RequestPipeline
from ...frontend.preprocessing_executor import FORMAT_S_PER_ENTRY
from ...http.body_writer import HttpBodyWriter
from ...text.output import ChoiceOutput
from .choices import ChatChoiceFormatter, ChoiceFormatter, CompletionChoiceFormatter
from .logprobs import LogprobFormatter
from .requests import OpenAIRequest


class ResponseWriter:
    """Writes the response to `request`. `processors` is parallel to `request.prompts`."""

    def __init__(
        self,
        request: OpenAIRequest,
        processors: list[OutputProcessor],
        pipeline: RequestPipeline,
        logprob_formatter: LogprobFormatter,
        body_writer: HttpBodyWriter,
    ) -> None:
        self._request = request
        self._processors = processors
        self._pipeline = pipeline
        self._logprob_formatter = logprob_formatter
        self._body_writer = body_writer
        id_prefix, object_type = "cmpl", "text_completion"
        if request.is_chat:
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if request.options.stream else "chat.completion"
        # The start of the document or of each event, up to the first element of `choices`.
        self._json_prefix = (
            f'{{"id":"{id_prefix}-{secrets.token_hex(12)}","object":"{object_type}",'
            f'"created":{int(time.time())},"model":{json.dumps(pipeline.model_name)},"choices":['
        )

    async def write(self) -> None:
        if self._request.options.stream:
            await self._write_events()
        else:
            await self._write_document()

    async def _write_document(self) -> None:
        outputs_by_prompt = await gather_or_cancel(
            *[processor.read_final_outputs() for processor in self._processors]
        )
        fragments = await self._pipeline.executor.run(
            sum(map(self._estimate_format_cost_s, self._processors)),
            partial(self._format_document, outputs_by_prompt),
        )
        await self._body_writer.write_json(fragments)

    def _format_document(self, outputs_by_prompt: list[list[ChoiceOutput]]) -> list[str]:
        fragments = [self._json_prefix]
        for prompt_index, outputs in enumerate(outputs_by_prompt):
            formatter = self._create_formatter(prompt_index)
            fragments += [formatter.format_choice(output) + "," for output in outputs]
        prompt_fields = self._get_top_level_prompt_fields(formatter)
        suffix = f"]{prompt_fields}{self._format_usage()}{self._format_timings()}}}"
        fragments[-1] = fragments[-1].removesuffix(",") + suffix
        # A single choice is sent in one write.
        return ["".join(fragments)] if len(fragments) == 2 else fragments

    async def _write_events(self) -> None:
        # Even a single prompt gets its own task, which is cheaper to resume for every token than
        # the handler's deep coroutine stack.
        await gather_or_cancel(*map(self._stream_choices, range(len(self._processors))))
        final_events = "data: [DONE]\n\n"
        if self._request.options.stream_options.include_usage:
            usage_chunk = f"{self._json_prefix}]{self._format_usage()}{self._format_timings()}}}"
            final_events = f"data: {usage_chunk}\n\n{final_events}"
        await self._body_writer.write(final_events)

    async def _stream_choices(self, prompt_index: int) -> None:
        processor, body_writer = self._processors[prompt_index], self._body_writer
        options = self._request.options.stream_options
        has_continuous_usage = options.continuous_usage_stats
        outputs = await processor.read_outputs()
        formatter = await self._pipeline.executor.run(
            self._estimate_format_cost_s(processor), partial(self._create_formatter, prompt_index)
        )
        prefix = f"data: {self._json_prefix}"
        suffix = ',"usage":null}\n\n' if options.include_usage else "}\n\n"
        # Only the first event has these.
        prompt_fields = self._get_top_level_prompt_fields(formatter)
        while True:
            if has_continuous_usage:
                suffix = f"{self._format_usage()}}}\n\n"
            events = ""
            for output in outputs:
                events += f"{prefix}{formatter.format_choice(output)}]{prompt_fields}{suffix}"
                prompt_fields = ""
            if not body_writer.try_write(events):
                await body_writer.write(events)
            if not processor.num_unfinished_choices:
                return
            outputs = await processor.read_outputs()

    def _create_formatter(self, prompt_index: int) -> ChoiceFormatter:
        request, processor = self._request, self._processors[prompt_index]
        if request.is_chat:
            return ChatChoiceFormatter(request, prompt_index, processor, self._logprob_formatter)
        return CompletionChoiceFormatter(
            request, prompt_index, processor, self._logprob_formatter, self._pipeline.vocabulary
        )

    def _get_top_level_prompt_fields(self, formatter: ChoiceFormatter) -> str:
        """A chat has one prompt, so its fields are top-level; a completion has them per choice."""
        return formatter.prompt_fields if self._request.is_chat else ""

    def _estimate_format_cost_s(self, processor: OutputProcessor) -> float:
        options = self._request.options
        num_entries = processor.num_response_entries
        if options.echo or options.return_token_ids:
            num_entries += len(processor.request.prompt) // 4
        return num_entries * FORMAT_S_PER_ENTRY

    def _format_usage(self) -> str:
        usages = [processor.usage for processor in self._processors]
        prompt_tokens = sum(usage.prompt_tokens for usage in usages)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        cached_tokens = sum(usage.cached_tokens for usage in usages)
        return (
            f',"usage":{{"prompt_tokens":{prompt_tokens},"completion_tokens":{completion_tokens},'
            f'"total_tokens":{prompt_tokens + completion_tokens},'
            f'"prompt_tokens_details":{{"cached_tokens":{cached_tokens}}}}}'
        )

    def _format_timings(self) -> str:
        stage_times = [vars(processor.stage_times) for processor in self._processors]
        max_times = {stage: max(times[stage] for times in stage_times) for stage in stage_times[0]}
        return f',"timings":{json.dumps(max_times)}'

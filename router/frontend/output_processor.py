"""Converts the token stream of one prompt to outputs."""

import asyncio
from time import monotonic

from ...core.reply import Usage
from ...core.request import StageTimes, TokenLogprob
from ..dispatch.token_stream import ChoiceState, TokenStream
from ..text.choice_processor import ChoiceProcessor
from ..text.detokenizer import Detokenizer
from ..text.output import ChoiceOutput, merge_choice_outputs
from ..text.stop_strings import StopChecker, StopStrings
from ..text.vocabulary import Vocabulary
from .input_processor import ProcessedInput
from .metrics import RouterMetrics

# An entry is a token or one of its top logprobs. A larger backlog is processed in several reads,
# which yield to the event loop so that other streams make progress.
_MAX_ENTRIES_PER_READ = 2048


class OutputProcessor:
    """Reads all choices of `stream`, and records TTFT (from `arrival_time`) and ITL."""

    def __init__(
        self,
        processed_input: ProcessedInput,
        stream: TokenStream,
        vocabulary: Vocabulary,
        metrics: RouterMetrics,
        arrival_time: float,
    ) -> None:
        self.request = processed_input.request
        self.starts_text = processed_input.starts_text
        self.stream = stream
        self.submit_time = monotonic()
        sampling = self.request.sampling
        stop_strings = StopStrings(sampling.stop) if sampling.stop else None
        stop_token_ids = frozenset(sampling.stop_token_ids)
        self._choice_processors = [
            ChoiceProcessor(
                Detokenizer(vocabulary, starts_text=self.starts_text),
                processed_input.create_parser(),
                StopChecker(stop_strings) if stop_strings else None,
                stop_token_ids,
                return_logprobs=sampling.logprobs is not None,
            )
            for _ in stream.choices
        ]
        self.num_unfinished_choices = len(self._choice_processors)
        self._max_tokens_per_read = _MAX_ENTRIES_PER_READ // (1 + (sampling.logprobs or 0))
        self._backlogged_choices: list[ChoiceState] = []
        self._last_read_time = arrival_time
        # The first read is recorded as TTFT, and later ones as inter-token latency.
        self._latency_histogram = metrics.ttft
        self._itl_histogram = metrics.itl

    @property
    def prompt_logprobs(self) -> list[TokenLogprob] | None:
        """Available after the first read."""
        return self.stream.prompt_logprobs

    @property
    def stage_times(self) -> StageTimes:
        return self.stream.times

    @property
    def usage(self) -> Usage:
        num_tokens = sum(processor.num_processed_tokens for processor in self._choice_processors)
        return Usage(len(self.request.prompt), num_tokens, self.stream.cached_tokens)

    @property
    def num_response_entries(self) -> int:
        """The number of tokens and top logprobs in the response so far."""
        sampling, usage = self.request.sampling, self.usage
        num_output_entries = usage.completion_tokens * (1 + (sampling.logprobs or 0))
        if sampling.prompt_logprobs is None:
            return num_output_entries
        return num_output_entries + usage.prompt_tokens * (1 + sampling.prompt_logprobs)

    async def read_outputs(self) -> list[ChoiceOutput]:
        """Wait for at least one new output. Requires `num_unfinished_choices` to be nonzero."""
        if self._backlogged_choices:
            await asyncio.sleep(0)
            choices, self._backlogged_choices = self._backlogged_choices, []
        else:
            choices = await self.stream.read()
            now = monotonic()
            self._latency_histogram.observe(now - self._last_read_time)
            self._latency_histogram, self._last_read_time = self._itl_histogram, now
        outputs = []
        for choice in choices:
            processor = self._choice_processors[choice.index]
            output = processor.process_tokens(choice, self._max_tokens_per_read // len(choices) + 1)
            if output.finish_reason:
                self.num_unfinished_choices -= 1
                self.stream.stop_choice(choice)
            elif processor.num_processed_tokens < len(choice.token_ids):
                self._backlogged_choices.append(choice)
            if output.token_ids or output.finish_reason:
                outputs.append(output)
        return outputs or await self.read_outputs()

    async def read_final_outputs(self) -> list[ChoiceOutput]:
        """Wait for all choices to finish, and return one complete output per choice."""
        outputs_by_choice: list[list[ChoiceOutput]] = [[] for _ in self._choice_processors]
        while self.num_unfinished_choices:
            for output in await self.read_outputs():
                outputs_by_choice[output.index].append(output)
        final_outputs = []
        for outputs in outputs_by_choice:
            final_outputs.append(merge_choice_outputs(outputs))
            await asyncio.sleep(0)
        return final_outputs

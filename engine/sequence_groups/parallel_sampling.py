"""Parallel sampling: one or more independent choices for a prompt, sampled or greedy."""

from collections.abc import Mapping

import xxhash

from ...core.request import FinishReason, TokenizedRequest
from ..engine import Engine
from ..outputs import ModelRunnerOutput
from ..sampling.logits_processor import LogitsProcessor
from ..sampling.metadata import SamplerParams, SamplingMetadata
from .sequence_group import GroupSequence, OutputSink, SequenceGroup


class ParallelSamplingGroup(SequenceGroup):
    """`outputs` has the tokens generated so far for each unfinished choice.

    Choices without output share one parent sequence; each resumed choice is its own parent.
    """

    def __init__(
        self,
        engine: Engine,
        request: TokenizedRequest,
        sink: OutputSink,
        root_hash: bytes,
        outputs: Mapping[int, list[int]],
        logits_processors: Mapping[int, LogitsProcessor],
    ) -> None:
        super().__init__(engine, request, sink, root_hash)
        self._choices = {
            choice: _ChoiceSequence(self, choice, output_tokens, logits_processors.get(choice))
            for choice, output_tokens in outputs.items()
        }
        unstarted = [handle for choice, handle in self._choices.items() if not outputs[choice]]
        if unstarted:
            unstarted[0].pending_forks = unstarted[1:]
        forks = set(unstarted[1:])
        self.parent_handles = {
            choice: handle for choice, handle in self._choices.items() if handle not in forks
        }

    def cancel_choice(self, choice: int) -> None:
        handle = self._choices.get(choice)
        if handle and handle.is_prefilled:
            self.remove_sequence(handle)
        elif handle:  # A task is waiting for its prefill or transfer, so end it after one token.
            handle.sequence.max_length = handle.finish_length = len(handle.sequence.tokens) + 1


class _ChoiceSequence(GroupSequence):
    def __init__(
        self,
        group: SequenceGroup,
        choice: int,
        output_tokens: list[int],
        logits_processor: LogitsProcessor | None,
    ) -> None:
        super().__init__(group, group.create_sequence(output_tokens, group.max_length))
        # Forked from this sequence once its first decode step completes.
        self.pending_forks: list[_ChoiceSequence] = []
        # Unlike `sequence.max_length`, this is not lowered by a pause.
        self.finish_length = group.max_length
        self.has_logits_processor = logits_processor is not None
        self._choice = choice
        self._logits_processor = logits_processor
        sampling = group.request.sampling
        # All package versions must derive the same seed, or a failover would change the output.
        seed = xxhash.xxh3_64_intdigest(f"{sampling.seed} {choice}".encode()) >> 1
        self._params = SamplerParams(
            sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, seed
        )

    def prepare_sampling(self, batch_index: int, metadata: SamplingMetadata) -> None:
        logprobs_request = self.group.logprobs_request
        if logprobs_request:
            metadata.logprobs[batch_index] = logprobs_request
        if processor := self._logits_processor:
            processor.apply(batch_index, metadata)
            if processor.top_p != self._params.top_p:
                self._params = self._params._replace(top_p=processor.top_p)
                self.needs_params_upload = True
        if self.needs_params_upload:
            metadata.params[self.sequence.sequence_slot] = self._params
        self.needs_params_upload = False
        self.needs_prepare_sampling = self.has_logits_processor or logprobs_request is not None

    def process_output(self, batch_index: int, output: ModelRunnerOutput) -> None:
        group = self.group
        while self.pending_forks:
            group.engine.add_sequence(self.pending_forks.pop(0), parent=self.sequence)
        logprobs = output.logprobs.get(batch_index)
        for offset, token in enumerate(output.tokens[batch_index]):
            self.sequence.tokens.append(token)
            group.sink.add_token(self._choice, token, logprobs[offset] if logprobs else None)
            if finish_reason := self._accept_token(token):
                group.sink.finish_choice(self._choice, finish_reason)
                group.remove_sequence(self)
                return

    def _accept_token(self, token: int) -> FinishReason | None:
        """Advance the logits processor, and return a finish reason if `token` is the last."""
        if token in self.group.stop_token_ids:
            return "stop"
        if self._logits_processor:
            self._logits_processor.accept_token(token)
            if self._logits_processor.is_grammar_terminated:
                return "stop"
        return "length" if len(self.sequence.tokens) >= self.finish_length else None

"""Beam search, with the scoring and stopping rules of transformers."""

from collections.abc import Callable
from typing import NamedTuple

from ...core.errors import InvalidRequestError
from ...core.request import FinishReason, TokenizedRequest, TokenLogprob
from ..engine import Engine
from ..outputs import BeamCandidate, ModelRunnerOutput
from ..sampling.logits_processor import LogitsProcessor, NoAllowedTokenError
from ..sampling.metadata import SamplerParams, SamplingMetadata
from .sequence_group import GroupSequence, OutputSink, SequenceGroup

_GREEDY_PARAMS = SamplerParams(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, seed=0)
# Values of `early_stopping`, which correspond to True and "never" in transformers.
_EARLY_STOPPING_ALWAYS, _EARLY_STOPPING_NEVER = 1, 2


class _BeamHypothesis(NamedTuple):
    score: float
    tokens: list[int]  # output tokens only
    logprobs: list[TokenLogprob]


class _BeamSequence(GroupSequence):
    """Decodes a single token. The beams of the next round are forked from it."""

    def __init__(
        self,
        search: "BeamSearchGroup",
        hypothesis: _BeamHypothesis,
        logits_processor: LogitsProcessor | None,
    ) -> None:
        length = len(search.request.prompt) + len(hypothesis.tokens)
        max_length = min(length + 1, search.max_length)
        super().__init__(search, search.create_sequence(hypothesis.tokens, max_length))
        self.hypothesis = hypothesis
        self.logits_processor = logits_processor
        self.candidates: list[BeamCandidate] | None = None
        self._top_logprobs: tuple[tuple[int, float], ...] = ()
        self._search = search
        self._has_allowed_token = True

    def prepare_sampling(self, batch_index: int, metadata: SamplingMetadata) -> None:
        metadata.params[self.sequence.sequence_slot] = _GREEDY_PARAMS
        metadata.num_beam_candidates[batch_index] = self._search.num_candidates_per_beam
        if self._search.logprobs_request:
            metadata.logprobs[batch_index] = self._search.logprobs_request
        if self.logits_processor:
            try:
                self.logits_processor.apply(batch_index, metadata)
            except NoAllowedTokenError:
                self._has_allowed_token = False

    def process_output(self, batch_index: int, output: ModelRunnerOutput) -> None:
        self.candidates = output.beam_candidates[batch_index] if self._has_allowed_token else []
        if batch_index in output.logprobs:
            self._top_logprobs = output.logprobs[batch_index][0].top
        self._search.advance_if_ready()

    def extend_hypothesis(self, candidate: BeamCandidate) -> _BeamHypothesis:
        return _BeamHypothesis(
            self.hypothesis.score + candidate.score,
            [*self.hypothesis.tokens, candidate.token],
            [*self.hypothesis.logprobs, TokenLogprob(candidate.logprob, self._top_logprobs)],
        )


class BeamSearchGroup(SequenceGroup):
    """Writes to `sink` only when the search ends, so a failover restarts the search.

    `has_stop_string` receives a hypothesis's output tokens.
    """

    def __init__(
        self,
        engine: Engine,
        request: TokenizedRequest,
        sink: OutputSink,
        root_hash: bytes,
        logits_processor: LogitsProcessor | None,
        has_stop_string: Callable[[list[int]], bool],
    ) -> None:
        super().__init__(engine, request, sink, root_hash)
        sampling = self._sampling = request.sampling
        self._beam_widths = sampling.beam_width_array or (sampling.beam_width,)
        self._has_stop_string = has_stop_string
        # Enough to fill the beam width even if all stop tokens rank highest.
        self.num_candidates_per_beam = 2 * sampling.widest_beam + len(self.stop_token_ids)
        self._beams = [_BeamSequence(self, _BeamHypothesis(0.0, [], []), logits_processor)]
        # In descending order of length-penalized score.
        self._completed: list[tuple[_BeamHypothesis, FinishReason]] = []
        self.parent_handles = {0: self._beams[0]}

    def advance_if_ready(self) -> None:
        """Once every beam has its candidates, start the next round or end the search."""
        if any(beam.candidates is None for beam in self._beams):
            return
        parents, forks = self._beams, self._select_next_beams()
        self._beams = [child for _, child in forks]
        if not forks or self._should_stop(self._beams[0].hypothesis):
            self._emit_results()
            return
        for parent, child in forks:
            self.engine.add_sequence(child, parent=parent.sequence)
        for parent in parents:
            self.remove_sequence(parent)

    def _select_next_beams(self) -> list[tuple[_BeamSequence, _BeamSequence]]:
        """Record the top finished candidates; return (parent, child) for the top unfinished."""
        output_length = len(self._beams[0].hypothesis.tokens) + 1
        width = self._beam_widths[min(output_length, len(self._beam_widths)) - 1]
        diversity_rate = self._sampling.beam_search_diversity_rate
        is_last_round = len(self.request.prompt) + output_length >= self.max_length
        ranked = sorted(
            (
                (beam.hypothesis.score + candidate.score + diversity_rate * index, beam, candidate)
                for index, beam in enumerate(self._beams)
                for candidate in beam.candidates or ()
            ),
            key=lambda entry: -entry[0],
        )
        forks: list[tuple[_BeamSequence, _BeamSequence]] = []
        for rank, (_, parent, candidate) in enumerate(ranked):
            hypothesis = parent.extend_hypothesis(candidate)
            processor = parent.logits_processor.copy() if parent.logits_processor else None
            finish_reason = self._accept_last_token(hypothesis.tokens, processor)
            if finish_reason is None:
                forks.append((parent, _BeamSequence(self, hypothesis, processor)))
            elif rank < width:
                score = hypothesis.score / output_length**self._sampling.length_penalty
                self._completed.append((hypothesis._replace(score=score), finish_reason))
            if len(forks) == width or (is_last_round and rank + 1 == width):
                break
        self._completed.sort(key=lambda entry: -entry[0].score)
        del self._completed[self._beam_widths[-1] :]
        return forks

    def _accept_last_token(
        self, output_tokens: list[int], logits_processor: LogitsProcessor | None
    ) -> FinishReason | None:
        """Advance `logits_processor`, and return a finish reason if `output_tokens` is complete."""
        if output_tokens[-1] in self.stop_token_ids or self._has_stop_string(output_tokens):
            return "stop"
        if logits_processor:
            logits_processor.accept_token(output_tokens[-1])
            if logits_processor.is_grammar_terminated:
                return "stop"
        length = len(self.request.prompt) + len(output_tokens)
        return "length" if length >= self.max_length else None

    def _should_stop(self, best_running: _BeamHypothesis) -> bool:
        sampling = self._sampling
        if len(self._completed) < self._beam_widths[-1]:
            return False
        if sampling.early_stopping == _EARLY_STOPPING_ALWAYS:
            return True
        output_length = len(best_running.tokens)
        if sampling.early_stopping == _EARLY_STOPPING_NEVER and sampling.length_penalty > 0:
            output_length = self.max_length - len(self.request.prompt)
        best_attainable_score = best_running.score / output_length**sampling.length_penalty
        return bool(best_attainable_score <= self._completed[-1][0].score)

    def _emit_results(self) -> None:
        num_requested = self._sampling.num_return_sequences
        if len(self._completed) < num_requested:
            raise InvalidRequestError(
                "num_return_sequences", f"the search found only {len(self._completed)} sequences"
            )
        for choice, (hypothesis, finish_reason) in enumerate(self._completed[:num_requested]):
            for token, logprob in zip(hypothesis.tokens, hypothesis.logprobs, strict=True):
                self.sink.add_token(choice, token, logprob if self.logprobs_request else None)
            self.sink.finish_choice(choice, finish_reason)
        self.close()

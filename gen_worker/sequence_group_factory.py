"""Creates the sequence group of a new or resumed request."""

import asyncio
from collections.abc import Callable, Mapping

from tokenizers import Tokenizer

from ..core.request import TokenizedRequest
from ..engine.sampling.grammar_matcher import GrammarMatcher
from ..engine.sampling.logits_processor import LogitsProcessor, needs_logits_processor
from ..engine.sequence_groups.beam_search import BeamSearchGroup
from ..engine.sequence_groups.parallel_sampling import ParallelSamplingGroup
from ..engine.sequence_groups.sequence_group import OutputSink, SequenceGroup
from ..scheduler.block_hash import compute_root_hash
from ..worker.runtime import WorkerRuntime

# A token decodes to at least one byte, and a UTF-8 character has at most four.
_MAX_TOKENS_PER_CHARACTER = 4


async def create_sequence_group(
    runtime: WorkerRuntime,
    request: TokenizedRequest,
    outputs: Mapping[int, list[int]],
    sink: OutputSink,
) -> SequenceGroup:
    """Create the group that decodes `request` into `sink`. It is not added to the engine yet.

    `outputs` maps each unfinished choice to the tokens that it has already generated.
    """
    processors: Mapping[int, LogitsProcessor] = {}
    if needs_logits_processor(request):
        # In a thread, so that compiling a grammar or replaying a long output stalls no stream.
        processors = await asyncio.to_thread(_create_logits_processors, runtime, request, outputs)
    engine, sampling = runtime.engine, request.sampling
    root_hash = compute_root_hash(runtime.weights_version, sampling.cache_salt)
    if sampling.searches_beams:
        has_stop_string = _make_stop_string_checker(runtime.tokenizer, sampling.stop)
        return BeamSearchGroup(engine, request, sink, root_hash, processors.get(0), has_stop_string)
    return ParallelSamplingGroup(engine, request, sink, root_hash, outputs, processors)


def _create_logits_processors(
    runtime: WorkerRuntime, request: TokenizedRequest, outputs: Mapping[int, list[int]]
) -> dict[int, LogitsProcessor]:
    """Return a processor for each choice, advanced past the tokens that it has generated."""
    grammar = None
    if request.grammar:
        grammar = GrammarMatcher.compile(request.grammar, runtime.grammar_tokenizer)
    initial_processor = LogitsProcessor(request, grammar)
    processors = {choice: initial_processor.copy() for choice in outputs}
    for choice, output in outputs.items():
        for token_id in output:
            processors[choice].accept_token(token_id)
    return processors


def _make_stop_string_checker(
    tokenizer: Tokenizer, stop_strings: tuple[str, ...]
) -> Callable[[list[int]], bool]:
    if not stop_strings:
        return lambda _: False
    # One extra token, because a tokenizer may strip the leading space of the decoded text.
    num_suffix_tokens = _MAX_TOKENS_PER_CHARACTER * max(map(len, stop_strings)) + 1

    def has_stop_string(output: list[int]) -> bool:
        text = tokenizer.decode(output[-num_suffix_tokens:])
        return any(stop_string in text for stop_string in stop_strings)

    return has_stop_string

"""A model runner without a model, which verifies every KV read.

The fake KV of a position is the token prefix up to it, and the next token is a hash of that prefix.
"""

import zlib
from collections import defaultdict

from kvbaton.core.layout import KVLayout, LayerGroup
from kvbaton.core.request import TokenLogprob
from kvbaton.engine.outputs import BeamCandidate, ModelRunnerOutput
from kvbaton.scheduler.output import LAST_SAMPLED, NULL_BLOCK

# Small, so that sequences often share a prefix.
VOCAB_SIZE = 3


def make_layout(*windows, block_size_tokens=4):
    """Return a layout with one layer group for each of `windows`; None is full attention."""
    groups = tuple(LayerGroup((layer,), window) for layer, window in enumerate(windows or [None]))
    return KVLayout(groups, 1, 1, "float32", block_size_tokens)


def hash_tokens(tokens):
    return zlib.crc32(bytes(tokens), 1)


def compute_next_token(tokens):
    return hash_tokens(tokens) % VOCAB_SIZE


def compute_expected_output(prompt, num_tokens):
    tokens = list(prompt)
    for _ in range(num_tokens):
        tokens.append(compute_next_token(tokens))
    return tokens[len(prompt) :]


class FakeKVCache:
    """`blocks[block][offset]` is (layer group, the token prefix up to that position)."""

    def __init__(self, layout):
        self.layout = layout
        self.blocks = defaultdict(dict)

    def write(self, group, block_table, position, tokens):
        index, offset = divmod(position, self.layout.block_size_tokens)
        assert block_table[index] != NULL_BLOCK, f"position {position} is written to the null block"
        self.blocks[block_table[index]][offset] = (group, tuple(tokens[: position + 1]))

    def read(self, group, block_table, position):
        index, offset = divmod(position, self.layout.block_size_tokens)
        return self.blocks[block_table[index]].get(offset)

    def receive_kv(self, sequence):
        """Fill `sequence.missing_ranges`, as a KV transfer would."""
        for group, start, end in sequence.missing_ranges:
            for position in range(start, end):
                self.write(group, sequence.block_tables[group], position, sequence.tokens)


class FakeRunner:
    """Asserts that all the KV that a token attends to belongs to one token prefix.

    `prefixes` has, for each decode token of the last step, all tokens up to and including it.
    """

    def __init__(self, kv_cache):
        self.prefixes = []
        self._kv_cache = kv_cache
        self._chunks = []
        self._block_tables = defaultdict(dict)
        self._last_sampled = {}
        self._host_blocks = {}

    def execute_model(self, step):
        self._chunks = step.chunks
        for group, slot, start_index, table in step.block_table_updates:
            self._block_tables[group, slot].update(enumerate(table, start_index))
        blocks, host_blocks = self._kv_cache.blocks, self._host_blocks
        blocks.update({target: dict(blocks[source]) for source, target in step.block_copies})
        blocks.update({target: dict(host_blocks[source]) for source, target in step.block_loads})
        for chunk in step.chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self._compute_token(chunk.sequence_slot, position, token)
        slots = step.decode_sequence_slots
        self.prefixes = [
            self._compute_token(
                slot, position, self._last_sampled[slot] if token == LAST_SAMPLED else token
            )
            for slot, position, token in zip(
                slots, step.decode_positions, step.decode_tokens, strict=True
            )
        ]
        for slot, prefix in zip(slots, self.prefixes, strict=True):
            self._last_sampled[slot] = compute_next_token(prefix)
        host_blocks.update({target: dict(blocks[source]) for source, target in step.block_saves})

    def sample_tokens(self, metadata):
        output = ModelRunnerOutput([[compute_next_token(prefix)] for prefix in self.prefixes])
        for batch_index, count in metadata.num_beam_candidates.items():
            prefix = self.prefixes[batch_index]
            scores = [-hash_tokens([*prefix, token]) / 2**32 for token in range(VOCAB_SIZE)]
            candidates = [BeamCandidate(token, score, score) for token, score in enumerate(scores)]
            candidates.sort(key=lambda candidate: -candidate.score)
            output.beam_candidates[batch_index] = candidates[:count]
        for index, chunk in enumerate(self._chunks):
            if chunk.num_top_logprobs is not None:
                next_tokens = [*chunk.tokens[1:], chunk.next_token]
                output.prompt_logprobs[index] = [TokenLogprob(-token) for token in next_tokens]
        return _CompletedOutput(output)

    def release_cpu_cores(self):
        pass

    def _compute_token(self, slot, position, token):
        kv_cache = self._kv_cache
        previous = (0, ())
        if position:
            previous = kv_cache.read(0, self._block_tables[0, slot], position - 1)
        assert previous is not None, f"position {position - 1} was never written"
        prefix = (*previous[1], token)
        assert len(prefix) == position + 1
        for group, layer_group in enumerate(kv_cache.layout.groups):
            table = self._block_tables[group, slot]
            kv_cache.write(group, table, position, prefix)
            for attended in range(layer_group.get_window_start(position), position):
                assert kv_cache.read(group, table, attended) == (group, prefix[: attended + 1])
        return prefix


class _CompletedOutput:
    def __init__(self, output):
        self._output = output

    def get_output(self):
        return self._output

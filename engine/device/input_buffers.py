"""A model runner's persistent device buffers for block tables and per-step inputs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.layout import KVLayout, count_blocks
from ...kernels.attention_metadata import (
    AttentionMetadata,
    build_query_tiles,
    count_max_query_tiles,
)
from ...scheduler.output import LAST_SAMPLED, BlockTableUpdate, SchedulerOutput
from .device_stream import DeviceStream
from .memory_planning import BatchLimits

# In int32 elements. Kernels may assume that each section of a buffer is 16-byte aligned.
_ALIGNMENT = 4


class TokenInputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    sequence_slots: Tensor


class MixedBatchShape(NamedTuple):
    """The sizes that determine the kernel launches of a step with prefill chunks."""

    num_tokens: int
    max_decode_tokens: int
    num_query_tiles: int


class InputBuffers:
    """Each batch is uploaded with one copy, in a layout that depends only on its padded size.

    The decode buffer holds the decode tokens' `TokenInputs`, and the sampler reads it too. The
    mixed buffer holds all tokens of a step with chunks: the decode token count, the `TokenInputs`,
    and the query tiles. Padding is zero.
    """

    def __init__(self, layout: KVLayout, limits: BatchLimits, stream: DeviceStream) -> None:
        self._stream = stream
        max_sequences, max_tokens = limits.max_running_sequences, limits.max_step_tokens
        table_length = count_blocks(limits.max_model_len, layout.block_size_tokens)
        max_tiles = count_max_query_tiles(max_tokens, max_tokens)
        self._block_tables = self._allocate(len(layout.groups), max_sequences + 1, table_length)
        self.last_sampled_tokens = self._allocate(max_sequences + 1)  # by sequence slot
        self._decode_buffer = self._allocate(3 * _align_up(max_sequences))
        self._mixed_buffer = self._allocate(_ALIGNMENT + 3 * _align_up(max_tokens) + 2 * max_tiles)
        # Entry n is the constant n: a decode graph counts its padding as decode tokens.
        self._decode_counts = self._allocate(max_sequences + 1, _ALIGNMENT)
        self._decode_counts[:, 0] = torch.arange(max_sequences + 1, device=stream.device)
        self._empty_tiles = self._allocate(1, 2)[:0]

    def update_block_tables(self, updates: list[BlockTableUpdate]) -> None:
        _, num_slots, table_length = self._block_tables.shape
        # A scatter is unordered, so duplicate indices are resolved here: the last update wins.
        entries: dict[int, int] = {}
        for group, sequence_slot, start_index, blocks in updates:
            offset = (group * num_slots + sequence_slot) * table_length + start_index
            entries.update(enumerate(blocks[: table_length - start_index], offset))
        indices, block_ids = self._stream.copy_to_device(
            np.array([[*entries], [*entries.values()]], np.int64)
        )
        self._block_tables.view(-1).index_copy_(0, indices, block_ids.int())

    def load_decode_batch(self, output: SchedulerOutput, padded_size: int) -> None:
        values = np.zeros((3, _align_up(padded_size)), np.int32)
        slots = output.decode_sequence_slots
        values[:, : len(slots)] = output.decode_tokens, output.decode_positions, slots
        self._stream.copy_to_device(values.ravel(), self._decode_buffer[: values.size])

    def load_mixed_batch(
        self, output: SchedulerOutput, shape: MixedBatchShape, *, chunks_as_decode: bool = False
    ) -> None:
        """With `chunks_as_decode`, attention treats each chunk token as a decode token."""
        values = np.zeros((3, _align_up(shape.num_tokens)), np.int32)
        num_decode_tokens = end = len(output.decode_tokens)
        values[:, :end] = (
            output.decode_tokens,
            output.decode_positions,
            output.decode_sequence_slots,
        )
        chunk_lengths = [len(chunk.tokens) for chunk in output.chunks]
        for chunk, length in zip(output.chunks, chunk_lengths, strict=True):
            token_ids, positions, sequence_slots = values[:, end : end + length]
            token_ids[:], sequence_slots[:] = chunk.tokens, chunk.sequence_slot
            positions[:] = np.arange(chunk.start, chunk.start + length)
            end += length
        if chunks_as_decode:
            num_decode_tokens, chunk_lengths = end, []
        tiles = build_query_tiles(
            num_decode_tokens, chunk_lengths, shape.num_tokens, shape.num_query_tiles
        )
        header = np.full(_ALIGNMENT, num_decode_tokens, np.int32)
        packed = np.concatenate([header, values, tiles], axis=None)
        self._stream.copy_to_device(packed, self._mixed_buffer[: packed.size])

    def get_decode_inputs(self, padded_size: int) -> TokenInputs:
        return _view_token_inputs(self._decode_buffer, padded_size)

    def build_decode_batch(self, padded_size: int) -> tuple[Tensor, AttentionMetadata]:
        """Return the token ids and attention metadata of the last `load_decode_batch`."""
        inputs, count = self.get_decode_inputs(padded_size), self._decode_counts[padded_size, :1]
        return self._build_batch(inputs, count, padded_size, self._empty_tiles)

    def build_mixed_batch(self, shape: MixedBatchShape) -> tuple[Tensor, AttentionMetadata]:
        """Return the token ids and attention metadata of the last `load_mixed_batch`."""
        body = self._mixed_buffer[_ALIGNMENT:]
        tiles = body[3 * _align_up(shape.num_tokens) :][: 2 * shape.num_query_tiles].view(-1, 2)
        inputs = _view_token_inputs(body, shape.num_tokens)
        return self._build_batch(inputs, self._mixed_buffer[:1], shape.max_decode_tokens, tiles)

    def _build_batch(
        self, inputs: TokenInputs, num_decode_tokens: Tensor, max_decode_tokens: int, tiles: Tensor
    ) -> tuple[Tensor, AttentionMetadata]:
        token_ids, positions, slots = inputs
        token_ids = torch.where(
            token_ids == LAST_SAMPLED, self.last_sampled_tokens.index_select(0, slots), token_ids
        )
        return token_ids, AttentionMetadata(
            positions, slots, self._block_tables, num_decode_tokens, max_decode_tokens, tiles
        )

    def _allocate(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._stream.device)


def _align_up(count: int) -> int:
    return count + -count % _ALIGNMENT


def _view_token_inputs(buffer: Tensor, num_tokens: int) -> TokenInputs:
    return TokenInputs(*buffer[: 3 * _align_up(num_tokens)].view(3, -1)[:, :num_tokens])

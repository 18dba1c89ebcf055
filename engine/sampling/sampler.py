"""Samples tokens from a step's logits.

Row i of the logits belongs to batch index i. Edits, masks and logprobs are computed only for the
rows that request them.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.request import TokenLogprob
from ...kernels.sampling import SampledTokens, SamplingTensors
from ..device.cuda_graph_runner import CudaGraphRunner
from ..device.device_stream import DeviceStream
from ..device.input_buffers import InputBuffers
from ..device.loaded_model import LoadedModel
from ..outputs import BeamCandidate, ModelRunnerOutput, OutputCallback
from .logprobs import LogprobsArrays, LogprobsGatherer
from .metadata import SamplerParams, SamplingMetadata, SparseLogitEdits


class Sampler:
    """Owns the `logits` buffer that the forward pass writes, and the kernel's `outputs`."""

    def __init__(
        self,
        model: LoadedModel,
        stream: DeviceStream,
        inputs: InputBuffers,
        max_decode_tokens: int,
        capture_sizes: list[list[int]],
    ) -> None:
        device = stream.device
        self._backend = model.backend
        self._stream = stream
        self._inputs = inputs
        self._gatherer = LogprobsGatherer(stream, model.settings.deterministic)
        self._params = _SamplerParamsBuffer(len(inputs.last_sampled_tokens), stream)
        self.logits = torch.empty(max_decode_tokens, model.config.vocab_size, device=device)
        self.outputs = SampledTokens(
            torch.zeros(max_decode_tokens, dtype=torch.int32, device=device),
            torch.zeros(max_decode_tokens, device=device),
            torch.zeros(max_decode_tokens, device=device),
        )
        self._bit_masks = 2 ** torch.arange(8, device=device).to(torch.uint8)
        self.graphs = CudaGraphRunner(self.run_sampling_kernel, stream, capture_sizes)

    def launch(self, metadata: SamplingMetadata, sequence_slots: list[int]) -> list[OutputCallback]:
        """Enqueue sampling of one token for each of `sequence_slots`, after the forward pass."""
        self._params.update(metadata.params)
        if not sequence_slots:
            return []
        requests, beam_counts = metadata.logprobs, metadata.num_beam_candidates
        temperatures = self._params.get_temperatures(sequence_slots) if requests else []
        raw_top_counts = {
            row: request.num_top_logprobs
            for row, request in requests.items()
            if request.is_raw or not temperatures[row]
        }
        raw_logprobs = self._compute_raw_logprobs(raw_top_counts) if raw_top_counts else None
        beam_logprobs = self._compute_raw_logprobs(beam_counts) if beam_counts else None
        if beam_logprobs:
            self.logits.index_copy_(0, *beam_logprobs)
        if metadata.edits:
            self._apply_edits(metadata.edits)
        if metadata.masks:
            self._apply_masks(metadata.masks)
        self.graphs.run(self.graphs.get_padded_size(len(sequence_slots)))

        callbacks = [self._fetch_tokens(len(sequence_slots))]
        if raw_logprobs:
            callbacks.append(self._fetch_raw_logprobs(raw_top_counts, *raw_logprobs))
        if processed_rows := requests.keys() - raw_top_counts:
            top_counts = {row: requests[row].num_top_logprobs for row in processed_rows}
            callbacks.append(self._fetch_processed_logprobs(top_counts, temperatures))
        if beam_logprobs:
            callbacks.append(self._fetch_beam_candidates(dict(beam_counts), *beam_logprobs))
        return callbacks

    def run_sampling_kernel(self, num_tokens: int) -> None:
        """Fill `outputs` from `logits`. `num_tokens` includes padding."""
        _, positions, slots = self._inputs.get_decode_inputs(num_tokens)
        outputs = SampledTokens(*(column[:num_tokens] for column in self.outputs))
        logits, params = self.logits[:num_tokens], self._params.device_tensors
        self._backend.sample_tokens(logits, params, slots, positions, outputs)
        # The next step may already be enqueued, so a failed sample must leave a valid token id.
        self._inputs.last_sampled_tokens.index_copy_(0, slots.long(), outputs.tokens.clamp(min=0))

    def _upload_indices(self, rows: Iterable[int]) -> Tensor:
        return self._stream.copy_to_device(np.fromiter(rows, np.int64))

    def _compute_raw_logprobs(self, rows: Iterable[int]) -> tuple[Tensor, Tensor]:
        """Return `rows` as a device tensor, and the log-softmax of those rows."""
        indices = self._upload_indices(rows)
        return indices, self.logits.index_select(0, indices).log_softmax(1)

    def _apply_edits(self, edits: dict[int, SparseLogitEdits]) -> None:
        token_ids, *values = zip(*edits.values(), strict=True)
        row_starts = np.fromiter(edits, np.int64) * self.logits.shape[1]
        indices = self._stream.copy_to_device(
            row_starts.repeat(list(map(len, token_ids))) + np.concatenate(token_ids)
        )
        bias, penalty, offsets = self._stream.copy_to_device(
            np.stack([*map(np.concatenate, values)])
        )
        flat_logits = self.logits.view(-1)
        biased = flat_logits.index_select(0, indices) + bias
        edited = torch.where(biased > 0, biased / penalty, biased * penalty) + offsets
        flat_logits.index_copy_(0, indices, edited)

    def _apply_masks(self, masks: dict[int, NDArray[np.int32]]) -> None:
        vocab_size = self.logits.shape[1]
        # A mask may be shorter than a row, since a tokenizer may have fewer tokens than the model.
        bitmasks = np.zeros((len(masks), -(-vocab_size // 32)), np.int32)
        for target, mask in zip(bitmasks, masks.values(), strict=True):
            target[: len(mask)] = mask[: len(target)]
        bits = self._stream.copy_to_device(bitmasks.view(np.uint8))[:, :, None] & self._bit_masks
        is_banned = bits.flatten(1)[:, :vocab_size] == 0
        indices = self._upload_indices(masks)
        masked = self.logits.index_select(0, indices).masked_fill_(is_banned, -math.inf)
        self.logits.index_copy_(0, indices, masked)

    def _fetch_tokens(self, num_tokens: int) -> OutputCallback:
        tokens = self._stream.copy_to_host(self.outputs.tokens[:num_tokens])

        def set_tokens(output: ModelRunnerOutput) -> None:
            output.tokens = [[token] if token >= 0 else [] for token in tokens.tolist()]

        return set_tokens

    def _gather_at_sampled_tokens(
        self, values: Tensor, indices: Tensor, top_counts: dict[int, int]
    ) -> LogprobsArrays:
        token_ids = self.outputs.tokens.index_select(0, indices)
        return self._gatherer.gather(values, token_ids, max(top_counts.values()))

    def _fetch_raw_logprobs(
        self, top_counts: dict[int, int], indices: Tensor, logprobs: Tensor
    ) -> OutputCallback:
        arrays = self._gather_at_sampled_tokens(logprobs, indices, top_counts)
        return lambda output: _set_logprobs(
            output, top_counts, arrays.build_entries([*top_counts.values()])
        )

    def _fetch_processed_logprobs(
        self, top_counts: dict[int, int], temperatures: list[float]
    ) -> OutputCallback:
        """A top logprob is the sampled token's logprob plus (logit difference) / temperature."""
        sampled = self._stream.copy_to_host(self.outputs.logprobs)
        rows_without_top = [row for row, count in top_counts.items() if not count]
        top_counts = {row: count for row, count in top_counts.items() if count}
        if top_counts:
            indices = self._upload_indices(top_counts)
            row_logits = self.logits.index_select(0, indices)
            logits = self._gather_at_sampled_tokens(row_logits, indices, top_counts)
            cutoffs = self._stream.copy_to_host(self.outputs.cutoffs)

        @np.errstate(all="ignore")  # A failed row has arbitrary values, and is discarded.
        def set_logprobs(output: ModelRunnerOutput) -> None:
            entries = map(TokenLogprob, sampled[rows_without_top].tolist())
            _set_logprobs(output, rows_without_top, entries)
            if rows := [*top_counts]:
                differences = logits.top_values - logits.token_values[:, None]
                row_temperatures = np.array(temperatures, np.float32)[rows, None]
                top_values = sampled[rows, None] + differences / row_temperatures
                top_values[logits.top_values < cutoffs[rows, None]] = -math.inf
                arrays = LogprobsArrays(sampled[rows], top_values.clip(max=0), logits.top_token_ids)
                _set_logprobs(output, rows, arrays.build_entries([*top_counts.values()]))

        return set_logprobs

    def _fetch_beam_candidates(
        self, counts: dict[int, int], indices: Tensor, raw_logprobs: Tensor
    ) -> OutputCallback:
        edited = self.logits.index_select(0, indices)
        scores, token_ids = self._gatherer.select_top_k(edited, max(counts.values()))
        tensors = (token_ids, scores, raw_logprobs.gather(1, token_ids))
        arrays = [self._stream.copy_to_host(tensor) for tensor in tensors]

        def set_beam_candidates(output: ModelRunnerOutput) -> None:
            for (row, count), *fields in zip(counts.items(), *arrays, strict=True):
                candidates = map(BeamCandidate, *(field[:count].tolist() for field in fields))
                output.beam_candidates[row] = [
                    candidate for candidate in candidates if math.isfinite(candidate.score)
                ]

        return set_beam_candidates


def _set_logprobs(
    output: ModelRunnerOutput, rows: Iterable[int], entries: Iterable[TokenLogprob]
) -> None:
    for row, entry in zip(rows, entries, strict=True):
        output.logprobs[row] = [entry] if output.tokens[row] else []


class _SamplerParamsBuffer:
    """The parameters of all sequence slots, packed in one small buffer that is uploaded whole."""

    def __init__(self, num_slots: int, stream: DeviceStream) -> None:
        self._stream = stream
        host_buffer = torch.zeros(6, num_slots + -num_slots % 4, dtype=torch.int32)
        self._host_buffer = host_buffer.numpy()
        self._device_buffer = torch.zeros_like(host_buffer, device=stream.device)
        self._host_columns = [column.numpy() for column in self._view_columns(host_buffer)]
        self.device_tensors = self._view_columns(self._device_buffer)

    def update(self, params_by_slot: dict[int, SamplerParams]) -> None:
        if not params_by_slot:
            return
        slots = [*params_by_slot]
        *other_fields, seeds = zip(*params_by_slot.values(), strict=True)
        signed_seeds = [(seed + 2**63) % 2**64 - 2**63 for seed in seeds]
        for column, values in zip(self._host_columns, (*other_fields, signed_seeds), strict=True):
            column[slots] = values
        self._stream.copy_to_device(self._host_buffer, self._device_buffer)

    def get_temperatures(self, sequence_slots: list[int]) -> list[float]:
        return list(self._host_columns[0][sequence_slots].tolist())

    @staticmethod
    def _view_columns(buffer: Tensor) -> SamplingTensors:
        temperature, top_p, min_p = buffer[:3].view(torch.float32)
        seed = buffer[4:].flatten().view(torch.int64)
        return SamplingTensors(temperature, buffer[3], top_p, min_p, seed)

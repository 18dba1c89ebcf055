"""Computes the prompt logprobs of a chunk from its hidden states."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...scheduler.output import Chunk
from ..device.device_stream import DeviceStream
from ..device.loaded_model import LoadedModel
from ..outputs import ModelRunnerOutput, OutputCallback
from ..sampling.logprobs import LogprobsGatherer

# Logits are computed in slices of at most this many elements, which bounds the scratch memory.
_MAX_GPU_SLICE_LOGITS = 1 << 25
# From 32 MiB on, malloc maps new pages for each tensor, which costs more than the arithmetic.
_MAX_CPU_SLICE_LOGITS = 7 << 20


class PromptLogprobsComputer:
    """`compute_logits(hidden_states, out)` applies the LM head."""

    def __init__(
        self,
        model: LoadedModel,
        stream: DeviceStream,
        compute_logits: Callable[[Tensor, Tensor], None],
    ) -> None:
        self._model = model
        self._stream = stream
        self._compute_logits = compute_logits
        self._gatherer = LogprobsGatherer(stream, model.settings.deterministic)

    def launch(self, chunk_index: int, chunk: Chunk, hidden_states: Tensor) -> OutputCallback:
        """Enqueue the work, and return a callback that sets `prompt_logprobs[chunk_index]`."""
        num_top = chunk.num_top_logprobs or 0
        next_tokens = self._stream.copy_to_device(np.array([*chunk.tokens[1:], chunk.next_token]))
        vocab_size = self._model.config.vocab_size
        max_logits = _MAX_GPU_SLICE_LOGITS if self._model.is_gpu else _MAX_CPU_SLICE_LOGITS
        slice_tokens, slices = max(1, max_logits // vocab_size), []
        for start in range(0, len(hidden_states), slice_tokens):
            states = hidden_states[start : start + slice_tokens]
            logits = torch.empty(len(states), vocab_size, device=states.device)
            self._compute_logits(states, logits)
            token_ids = next_tokens[start : start + slice_tokens]
            slices.append(self._gatherer.gather(logits.log_softmax(1), token_ids, num_top))

        def set_prompt_logprobs(output: ModelRunnerOutput) -> None:
            output.prompt_logprobs[chunk_index] = [
                entry
                for arrays in slices
                for entry in arrays.build_entries([num_top] * len(arrays.token_values))
            ]

        return set_prompt_logprobs

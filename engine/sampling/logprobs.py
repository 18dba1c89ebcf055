"""Gathers token and top logprobs on the device, and converts them on the host."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.request import TokenLogprob
from ..device.device_stream import DeviceStream

_DETERMINISTIC_TOP_K = 256


class LogprobsArrays(NamedTuple):
    """Host arrays with one row for each token. They are valid once the step has completed."""

    token_values: NDArray[np.float32]  # [tokens]
    top_values: NDArray[np.float32]  # [tokens, top], descending
    top_token_ids: NDArray[Any]  # [tokens, top]

    def build_entries(self, top_counts: list[int]) -> list[TokenLogprob]:
        """Entry i has up to `top_counts[i]` top logprobs; those of -inf are omitted."""
        logprobs = self.token_values.tolist()
        if not any(top_counts):
            return [TokenLogprob(logprob) for logprob in logprobs]
        lengths = np.minimum(top_counts, (self.top_values > -math.inf).sum(1)).tolist()
        rows = zip(
            logprobs, self.top_token_ids.tolist(), self.top_values.tolist(), lengths, strict=True
        )
        return [
            TokenLogprob(logprob, tuple(zip(token_ids[:length], values, strict=False)))
            for logprob, token_ids, values, length in rows
        ]


class LogprobsGatherer:
    def __init__(self, stream: DeviceStream, deterministic: bool) -> None:
        self._stream = stream
        self._deterministic = deterministic

    def gather(self, values: Tensor, token_ids: Tensor, num_top: int) -> LogprobsArrays:
        """Copy each row's value at `token_ids`, and its `num_top` largest, to the host.

        `values` is [tokens, vocabulary]. A token id of -1 marks a failed sample.
        """
        copy_to_host = self._stream.copy_to_host
        token_values = copy_to_host(values.gather(1, token_ids.long().clamp(min=0)[:, None]))[:, 0]
        if not num_top:
            empty = np.empty((len(values), 0), np.float32)
            return LogprobsArrays(token_values, empty, empty)
        return LogprobsArrays(token_values, *map(copy_to_host, self.select_top_k(values, num_top)))

    def select_top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return each row's `k` largest values and their token ids."""
        k = min(k, values.shape[1])
        if not self._deterministic:
            top_values, token_ids = values.topk(k)
            return top_values, token_ids
        # topk's tie-breaking depends on its shapes, which must not depend on the rest of the batch.
        fixed_k = min(max(k, _DETERMINISTIC_TOP_K), values.shape[1])
        token_ids = torch.stack([row.topk(fixed_k).indices[:k] for row in values])
        return values.gather(1, token_ids), token_ids

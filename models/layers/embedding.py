"""The token embedding and the LM head, both sharded by vocabulary.

Every rank's weight is padded to the same number of rows, as the all-gather of the logits requires.
Padding rows are uninitialized, and never reach a result.
"""

import torch
from torch import Tensor

from ..quantization.base import LinearLayout, OutputShard
from ..weights import WeightShard
from .context import LayerContext


class VocabParallelEmbedding:
    def __init__(
        self, context: LayerContext, prefix: str, vocab_size: int, hidden_size: int
    ) -> None:
        store, self._parallel = context.store, context.parallel
        self._local_range = local_range = self._parallel.get_shard_range(vocab_size)
        self.weight = store.allocate(self._parallel.get_max_shard_size(vocab_size), hidden_size)
        store.shards[f"{prefix}.weight"] = WeightShard(
            (vocab_size, hidden_size), self.weight[: len(local_range)], 0, local_range.start
        )

    def forward(self, token_ids: Tensor) -> Tensor:
        if self._parallel.size == 1:
            return self.weight.index_select(0, token_ids)
        local_ids = token_ids - self._local_range.start
        clamped_ids = local_ids.clamp(0, len(self._local_range) - 1)
        embeddings = self.weight.index_select(0, clamped_ids)
        embeddings.masked_fill_((local_ids != clamped_ids)[:, None], 0)
        return self._parallel.all_reduce(embeddings)


class ParallelLMHead:
    """With `tied_embedding`, the head uses that layer's weight and has none of its own."""

    def __init__(
        self,
        context: LayerContext,
        prefix: str,
        vocab_size: int,
        hidden_size: int,
        tied_embedding: VocabParallelEmbedding | None,
    ) -> None:
        self._parallel = context.parallel
        self._padded_shard_size = self._parallel.get_max_shard_size(vocab_size)
        if tied_embedding is None:
            shard = OutputShard(prefix, vocab_size, self._parallel.get_shard_range(vocab_size))
            num_padding_rows = self._padded_shard_size - len(shard.local_range)
            layout = LinearLayout([shard], hidden_size, num_padding_rows=num_padding_rows)
            self.method = context.create_linear_method(layout)
        else:
            self.method = context.create_tied_linear_method(tied_embedding.weight)

    def forward(self, hidden_states: Tensor, out: Tensor) -> None:
        """Write the logits of the whole vocabulary to float32 `out`."""
        if self._parallel.size == 1:
            self.method.compute_logits(hidden_states, out)
            return
        local_logits = out.new_empty(len(out), self._padded_shard_size)
        self.method.compute_logits(hidden_states, local_logits)
        out.copy_(torch.cat(self._parallel.all_gather(local_logits), dim=1)[:, : out.shape[1]])

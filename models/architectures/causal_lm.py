"""The decoder-only transformer that each architecture specializes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.attention_metadata import AttentionMetadata
from ...kernels.backend import PagedAttention
from ...kernels.dtypes import FLOAT8_MAX
from ...kernels.kv_cache import CacheLayer, PagedKVCache
from ..config import ModelConfig
from ..layers.attention import Attention
from ..layers.context import LayerContext
from ..layers.embedding import ParallelLMHead, VocabParallelEmbedding
from ..layers.mlp import FeedForward
from ..layers.norm import ResidualStream, RMSNorm
from ..layers.rotary_embedding import RotaryEmbedding


@dataclass(frozen=True)
class DecoderLayer:
    """A pre-norm transformer layer. `self_attn.write_kv` and then `forward` run it."""

    input_layernorm: RMSNorm
    self_attn: Attention
    post_attention_layernorm: RMSNorm
    mlp: FeedForward

    def forward(self, queries: Tensor, residual: ResidualStream, kernels: PagedAttention) -> None:
        self.self_attn.attend(queries, residual, kernels)
        self.mlp.forward(residual, self.post_attention_layernorm, kernels.metadata.sequence_slots)


class CausalLM(ABC):
    """One rank's shard of a language model. Subclasses build each layer's attention and MLP.

    With several ranks, all of them must call the same methods in the same order.
    """

    def __init__(
        self, config: ModelConfig, context: LayerContext, rotary_embedding: RotaryEmbedding
    ) -> None:
        self.config = config
        self.context = context
        self.rotary_embedding = rotary_embedding
        sizes = config.vocab_size, config.hidden_size
        self.embed_tokens = VocabParallelEmbedding(context, "model.embed_tokens", *sizes)
        self.layers = [self._build_layer(index) for index in range(config.num_hidden_layers)]
        self.norm = self._build_norm("model.norm")
        tied_embedding = self.embed_tokens if config.tie_word_embeddings else None
        self.lm_head = ParallelLMHead(context, "lm_head", *sizes, tied_embedding)

    @abstractmethod
    def build_attention(self, prefix: str, cache_layer: CacheLayer) -> Attention:
        """Build the attention of the layer whose tensor names start with `prefix`."""

    @abstractmethod
    def build_mlp(self, prefix: str, layer_index: int) -> FeedForward:
        """Build the MLP or MoE of the layer whose tensor names start with `prefix`."""

    def forward(
        self,
        token_ids: Tensor,
        metadata: AttentionMetadata,
        kv_cache: PagedKVCache,
        *,
        needs_prefill_output: bool = True,
    ) -> Tensor:
        """Write the tokens' KV to `kv_cache`, and return their final hidden states.

        Without `needs_prefill_output`, the tokens after `metadata.max_decode_tokens` skip the last
        layer's attention and MLP, on which no KV depends. Their hidden states are then valid only
        for detecting NaN.
        """
        backend, last_layer = self.context.backend, self.layers[-1]
        kernels = backend.create_attention(metadata, kv_cache)
        residual = ResidualStream(self.embed_tokens.forward(token_ids).float(), backend)
        for layer in self.layers:
            queries = layer.self_attn.write_kv(residual, layer.input_layernorm, kernels)
            if needs_prefill_output or layer is not last_layer:
                layer.forward(queries, residual, kernels)
        hidden_states = self.norm.forward(residual)
        if not needs_prefill_output and (num_decode_tokens := metadata.max_decode_tokens):
            kernels = backend.create_attention(metadata.select_decode_tokens(), kv_cache)
            residual = ResidualStream(residual.values[:num_decode_tokens], backend)
            last_layer.forward(queries[:num_decode_tokens], residual, kernels)
            hidden_states[:num_decode_tokens] = self.norm.forward(residual)
        return hidden_states

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        """Write the logits to `out`, which is float32 [tokens, vocabulary]."""
        self.lm_head.forward(hidden_states, out)

    def process_weights_after_loading(self, *, allow_packing: bool) -> None:
        """Call this after every change to the weights. See `LinearMethod` for `allow_packing`."""
        for method in self.context.linear_methods:
            method.process_weights_after_loading(allow_packing=allow_packing)

    def update_kv_scales(self, kv_cache: PagedKVCache) -> None:
        """Set a float8 cache's scales to the smallest powers of two that rule out overflow."""
        for layer in self.layers:
            local_bounds = layer.self_attn.compute_kv_bounds(layer.input_layernorm)
            bounds = torch.stack(self.context.parallel.all_gather(local_bounds)).amax(0)
            scales = (bounds.clamp(min=2**-20) / FLOAT8_MAX).log2().ceil().exp2()
            group, index_in_group = layer.self_attn.cache_layer
            kv_cache.scales[group, index_in_group] = scales

    def _build_layer(self, index: int) -> DecoderLayer:
        prefix = f"model.layers.{index}"
        cache_layer = next(
            CacheLayer(group_index, group.layers.index(index))
            for group_index, group in enumerate(self.config.layer_groups)
            if index in group.layers
        )
        return DecoderLayer(
            input_layernorm=self._build_norm(f"{prefix}.input_layernorm"),
            self_attn=self.build_attention(prefix, cache_layer),
            post_attention_layernorm=self._build_norm(f"{prefix}.post_attention_layernorm"),
            mlp=self.build_mlp(prefix, index),
        )

    def _build_norm(self, prefix: str) -> RMSNorm:
        return RMSNorm(self.context, prefix, self.config.hidden_size, self.config.rms_norm_eps)

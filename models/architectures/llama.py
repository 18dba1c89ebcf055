"""Llama. Mistral and Qwen2 have the same layers, and differ only in their config."""

from ...kernels.kv_cache import CacheLayer
from ..layers.attention import Attention
from ..layers.mlp import FeedForward, GatedMLP
from .causal_lm import CausalLM


class LlamaForCausalLM(CausalLM):
    def build_attention(self, prefix: str, cache_layer: CacheLayer) -> Attention:
        return Attention(
            self.config, self.context, f"{prefix}.self_attn", cache_layer, self.rotary_embedding
        )

    def build_mlp(self, prefix: str, layer_index: int) -> FeedForward:
        config = self.config
        return GatedMLP(
            self.context,
            f"{prefix}.mlp",
            config.hidden_size,
            config.intermediate_size,
            bias=config.mlp_bias,
        )

"""Qwen3 and Qwen3-MoE: Llama with an RMS norm of each query head and each key head."""

from ...kernels.backend import QKNorm
from ...kernels.kv_cache import CacheLayer
from ..layers.attention import Attention
from ..layers.linear import ReplicatedLinear
from ..layers.mlp import FeedForward
from ..layers.moe import FusedMoE, create_per_expert_weights
from .llama import LlamaForCausalLM

_PROJECTION_NAMES = ("gate_proj", "up_proj", "down_proj")


class Qwen3ForCausalLM(LlamaForCausalLM):
    def build_attention(self, prefix: str, cache_layer: CacheLayer) -> Attention:
        store, head_dim = self.context.store, self.config.head_dim
        attention = super().build_attention(prefix, cache_layer)
        attention.qk_norm = QKNorm(
            query_weight=store.add_replicated(f"{prefix}.self_attn.q_norm.weight", head_dim),
            key_weight=store.add_replicated(f"{prefix}.self_attn.k_norm.weight", head_dim),
            eps=self.config.rms_norm_eps,
        )
        return attention


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    def build_mlp(self, prefix: str, layer_index: int) -> FeedForward:
        context, experts, hidden_size = self.context, self.config.experts, self.config.hidden_size
        if experts is None or layer_index not in experts.expert_layers:
            return super().build_mlp(prefix, layer_index)
        gate_up, down = create_per_expert_weights(
            context.store, experts, hidden_size, f"{prefix}.mlp.experts", _PROJECTION_NAMES
        )
        router = ReplicatedLinear(context, f"{prefix}.mlp.gate", hidden_size, experts.num_experts)
        return FusedMoE(context, experts, router, gate_up, down)

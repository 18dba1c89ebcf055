"""Mixtral: Mistral with MoE layers."""

from ..layers.linear import ReplicatedLinear
from ..layers.mlp import FeedForward
from ..layers.moe import FusedMoE, create_per_expert_weights
from .llama import LlamaForCausalLM

_PROJECTION_NAMES = ("w1", "w3", "w2")  # Gate, up and down.


class MixtralForCausalLM(LlamaForCausalLM):
    def build_mlp(self, prefix: str, layer_index: int) -> FeedForward:
        context, experts, hidden_size = self.context, self.config.experts, self.config.hidden_size
        if experts is None or layer_index not in experts.expert_layers:
            return super().build_mlp(prefix, layer_index)
        prefix = f"{prefix}.block_sparse_moe"
        gate_up, down = create_per_expert_weights(
            context.store, experts, hidden_size, f"{prefix}.experts", _PROJECTION_NAMES
        )
        router = ReplicatedLinear(context, f"{prefix}.gate", hidden_size, experts.num_experts)
        return FusedMoE(context, experts, router, gate_up, down)

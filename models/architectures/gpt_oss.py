"""gpt-oss: attention sinks, and MoE layers with biases and optionally MXFP4 weights."""

from ...kernels.kv_cache import CacheLayer
from ...kernels.moe import ExpertWeights
from ..config import ExpertConfig
from ..layers.attention import Attention
from ..layers.linear import ReplicatedLinear
from ..layers.mlp import FeedForward
from ..layers.moe import FusedMoE, get_expert_shard_range
from ..quantization.mxfp4 import create_mxfp4_expert_weights
from ..quantization.unquantized import create_unquantized_expert_weights
from ..weights import WeightStore
from .llama import LlamaForCausalLM


class GptOssForCausalLM(LlamaForCausalLM):
    def build_attention(self, prefix: str, cache_layer: CacheLayer) -> Attention:
        attention = super().build_attention(prefix, cache_layer)
        num_heads = self.config.num_attention_heads
        local_heads = self.context.parallel.get_shard_range(num_heads)
        attention.sinks = self.context.store.add_sharded(
            f"{prefix}.self_attn.sinks", (num_heads,), 0, local_heads
        )
        return attention

    def build_mlp(self, prefix: str, layer_index: int) -> FeedForward:
        context, experts, hidden_size = self.context, self.config.experts, self.config.hidden_size
        if experts is None or layer_index not in experts.expert_layers:
            return super().build_mlp(prefix, layer_index)
        store, router_prefix = context.store, f"{prefix}.mlp.router"
        bias = store.add_replicated(f"{router_prefix}.bias", experts.num_experts)
        gate_up, down = _create_expert_weights(store, experts, hidden_size, f"{prefix}.mlp.experts")
        router = ReplicatedLinear(context, router_prefix, hidden_size, experts.num_experts, bias)
        return FusedMoE(context, experts, router, gate_up, down)


def _create_expert_weights(
    store: WeightStore, config: ExpertConfig, hidden_size: int, prefix: str
) -> tuple[ExpertWeights, ExpertWeights]:
    """The checkpoint stacks the experts, and interleaves the gate and up rows."""
    create_weights = (
        create_mxfp4_expert_weights if config.mxfp4 else create_unquantized_expert_weights
    )
    local_range = get_expert_shard_range(config, store.parallel)

    name = f"{prefix}.gate_up_proj"
    shape = (config.num_experts, 2 * config.moe_intermediate_size, hidden_size)
    local_rows = range(2 * local_range.start, 2 * local_range.stop)
    gate_up = create_weights(store, name, shape, 1, local_rows)
    gate_up_bias = store.add_sharded(f"{name}_bias", shape[:2], 1, local_rows)

    name = f"{prefix}.down_proj"
    shape = (config.num_experts, hidden_size, config.moe_intermediate_size)
    down = create_weights(store, name, shape, 2, local_range)
    down_bias = store.add_replicated(f"{name}_bias", *shape[:2])
    # The all-reduce sums the ranks' outputs, so only one of them adds the down bias.
    return (
        gate_up._replace(bias=gate_up_bias),
        down._replace(bias=down_bias if store.parallel.rank == 0 else None),
    )

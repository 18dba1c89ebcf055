"""The mixture-of-experts layer. Every rank has a shard of each expert's intermediate dimension."""

from torch import Tensor

from ...kernels.moe import MXFP4_GROUP_SIZE, ExpertWeights, MoEParams
from ..config import ExpertConfig
from ..parallel import ParallelContext
from ..weights import WeightShard, WeightStore
from .context import LayerContext
from .linear import ReplicatedLinear
from .norm import ResidualStream, RMSNorm


class FusedMoE:
    """`router` computes the routing logits; `gate_up` and `down` are the experts' weights."""

    def __init__(
        self,
        context: LayerContext,
        config: ExpertConfig,
        router: ReplicatedLinear,
        gate_up: ExpertWeights,
        down: ExpertWeights,
    ) -> None:
        self.router = router
        self.params = MoEParams(
            gate_up, down, config.num_experts_per_tok, config.norm_topk_prob, config.swiglu_limit
        )
        self._backend = context.backend
        self._parallel = context.parallel

    def forward(self, residual: ResidualStream, norm: RMSNorm, sequence_slots: Tensor) -> None:
        hidden_states = norm.forward(residual)
        router_logits = self.router.forward(hidden_states)
        update = self._backend.fused_moe(hidden_states, router_logits, sequence_slots, self.params)
        if self._parallel.size > 1:
            update = self._parallel.all_reduce(update.sum(0))
        residual.pending_update = update


def get_expert_shard_range(config: ExpertConfig, parallel: ParallelContext) -> range:
    """Return this rank's range of the intermediate dimension, which splits no MXFP4 group."""
    return parallel.get_shard_range(config.moe_intermediate_size, MXFP4_GROUP_SIZE)


def create_per_expert_weights(
    store: WeightStore,
    config: ExpertConfig,
    hidden_size: int,
    prefix: str,
    projection_names: tuple[str, str, str],
) -> tuple[ExpertWeights, ExpertWeights]:
    """Return the stacked gate-up and down weights of a checkpoint with separate expert tensors.

    These are `{prefix}.{expert}.{name}.weight`, for the gate, up and down `projection_names`.
    """
    intermediate_size = config.moe_intermediate_size
    local_range = get_expert_shard_range(config, store.parallel)
    gate_up = store.allocate(config.num_experts, 2, len(local_range), hidden_size)
    down = store.allocate(config.num_experts, hidden_size, len(local_range))
    for expert in range(config.num_experts):
        shards = (
            WeightShard((intermediate_size, hidden_size), gate_up[expert, 0], 0, local_range.start),
            WeightShard((intermediate_size, hidden_size), gate_up[expert, 1], 0, local_range.start),
            WeightShard((hidden_size, intermediate_size), down[expert], 1, local_range.start),
        )
        for name, shard in zip(projection_names, shards, strict=True):
            store.shards[f"{prefix}.{expert}.{name}.weight"] = shard
    return ExpertWeights(gate_up.flatten(1, 2)), ExpertWeights(down)

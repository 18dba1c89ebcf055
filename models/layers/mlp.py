"""The dense feed-forward layer."""

from typing import Protocol

from torch import Tensor

from ..quantization.base import OutputShard
from .context import LayerContext
from .linear import MergedColumnParallelLinear, RowParallelLinear
from .norm import ResidualStream, RMSNorm


class FeedForward(Protocol):
    def forward(self, residual: ResidualStream, norm: RMSNorm, sequence_slots: Tensor) -> None:
        """Apply the layer to the `norm` of `residual`, and add the output to `residual`.

        Tokens whose entry in `sequence_slots` is 0 are padding, and may be skipped.
        """


class GatedMLP:
    """A SwiGLU MLP, sharded by its intermediate dimension."""

    def __init__(
        self,
        context: LayerContext,
        prefix: str,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool,
    ) -> None:
        local_range = context.parallel.get_shard_range(intermediate_size)
        output_shards = [
            OutputShard(f"{prefix}.{name}", intermediate_size, local_range)
            for name in ("gate_proj", "up_proj")
        ]
        self.gate_up_proj = MergedColumnParallelLinear(
            context, output_shards, hidden_size, bias=bias, gated=True
        )
        self.down_proj = RowParallelLinear(
            context, f"{prefix}.down_proj", intermediate_size, hidden_size, bias=bias
        )

    def forward(self, residual: ResidualStream, norm: RMSNorm, sequence_slots: Tensor) -> None:
        self.down_proj.forward(self.gate_up_proj.forward(residual, norm), residual)

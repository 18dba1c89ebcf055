"""Tensor-parallel linear layers. Each delegates its weight and its matmul to a `LinearMethod`."""

from collections.abc import Sequence

from torch import Tensor

from ..quantization.base import FusedLinearMethod, LinearLayout, OutputShard
from ..weights import WeightShard
from .context import LayerContext
from .norm import ResidualStream, RMSNorm


class LinearBase:
    def __init__(self, context: LayerContext, layout: LinearLayout) -> None:
        self.method = context.create_linear_method(layout)
        self.bias: Tensor | None = None
        self._fused_method = self.method if isinstance(self.method, FusedLinearMethod) else None


class ReplicatedLinear(LinearBase):
    """A projection that every rank computes in full. The caller allocates `bias`, if any."""

    def __init__(
        self,
        context: LayerContext,
        prefix: str,
        input_size: int,
        output_size: int,
        bias: Tensor | None = None,
    ) -> None:
        is_replica = context.parallel.rank > 0
        shard = OutputShard(prefix, output_size, range(output_size), is_replica)
        super().__init__(context, LinearLayout([shard], input_size))
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return self.method.apply(inputs, self.bias)


class MergedColumnParallelLinear(LinearBase):
    """Several projections of the normalized residual as one matmul, sharded by output.

    If `gated`, `output_shards` are the gate and the up projection, and `silu_and_mul` follows.
    """

    def __init__(
        self,
        context: LayerContext,
        output_shards: Sequence[OutputShard],
        input_size: int,
        *,
        bias: bool,
        gated: bool = False,
    ) -> None:
        super().__init__(context, LinearLayout(output_shards, input_size))
        self._gated = gated
        if bias:
            sizes = [len(shard.local_range) for shard in output_shards]
            self.bias = context.store.allocate(sum(sizes))
            for shard, target in zip(output_shards, self.bias.split_with_sizes(sizes), strict=True):
                context.store.shards[f"{shard.name}.bias"] = WeightShard(
                    (shard.size,), target, 0, shard.local_range.start, shard.is_replica
                )

    def forward(self, residual: ResidualStream, norm: RMSNorm) -> Tensor:
        kernels = residual.fused_kernels
        if kernels and self._fused_method and residual.pending_update is None:
            return self._fused_method.apply_with_norm(
                kernels, residual.values, norm.weight, norm.eps, self.bias, self._gated
            )
        return self.method.apply(norm.forward(residual), self.bias, self._gated)


class RowParallelLinear(LinearBase):
    """A projection that is sharded by input, and whose output is added to the residual."""

    def __init__(
        self, context: LayerContext, prefix: str, input_size: int, output_size: int, *, bias: bool
    ) -> None:
        self._parallel = context.parallel
        shard = OutputShard(prefix, output_size, range(output_size))
        input_range = self._parallel.get_shard_range(input_size)
        super().__init__(context, LinearLayout([shard], input_size, input_range))
        if bias:
            full_bias = context.store.add_replicated(f"{prefix}.bias", output_size)
            # The all-reduce sums the ranks' outputs, so only one of them adds the bias.
            self.bias = full_bias if self._parallel.rank == 0 else None

    def forward(self, inputs: Tensor, residual: ResidualStream) -> None:
        kernels = residual.fused_kernels
        if self._parallel.size > 1:
            partial_sum = self.method.apply(inputs, self.bias)
            residual.pending_update = self._parallel.all_reduce(partial_sum)
        elif kernels and self._fused_method:
            self._fused_method.apply_with_add(kernels, inputs, self.bias, residual.values)
        else:
            residual.pending_update = self.method.apply(inputs, self.bias)

"""Weights in the activations' dtype."""

from torch import Tensor

from ...kernels.backend import FusedLinearKernels, KernelBackend
from ...kernels.moe import ExpertWeights
from ..weights import WeightShard, WeightStore
from .base import FusedLinearMethod, LinearLayout


class UnquantizedLinearMethod(FusedLinearMethod):
    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend

    def create_weights(self, store: WeightStore, layout: LinearLayout) -> None:
        output_shards, input_size, input_range, num_padding_rows = layout
        row_counts = [len(shard.local_range) for shard in output_shards]
        num_columns = input_size if input_range is None else len(input_range)
        weight = store.allocate(sum(row_counts) + num_padding_rows, num_columns)
        targets = weight[: sum(row_counts)].split_with_sizes(row_counts)
        for shard, target in zip(output_shards, targets, strict=True):
            dim, local_range = (0, shard.local_range) if input_range is None else (1, input_range)
            store.shards[f"{shard.name}.weight"] = WeightShard(
                (shard.size, input_size), target, dim, local_range.start, shard.is_replica
            )
        self.set_weight(weight)

    def set_weight(self, weight: Tensor) -> None:
        """Use `weight`, which may belong to another layer, as a tied LM head's does."""
        self._weight = self._packed_weight = weight

    def process_weights_after_loading(self, *, allow_packing: bool) -> None:
        weight = self._weight
        self._packed_weight = self._backend.pack_weight(weight) if allow_packing else weight

    def apply(self, inputs: Tensor, bias: Tensor | None, gated: bool = False) -> Tensor:
        output = self._backend.linear(inputs, self._packed_weight, bias)
        return self._backend.silu_and_mul(output) if gated else output

    def apply_with_norm(
        self,
        kernels: FusedLinearKernels,
        residual: Tensor,
        norm_weight: Tensor,
        eps: float,
        bias: Tensor | None,
        gated: bool,
    ) -> Tensor:
        return kernels.norm_linear(residual, norm_weight, eps, self._packed_weight, bias, gated)

    def apply_with_add(
        self, kernels: FusedLinearKernels, inputs: Tensor, bias: Tensor | None, residual: Tensor
    ) -> None:
        kernels.linear_add(inputs, self._packed_weight, bias, residual)

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self._backend.compute_logits(hidden_states, self._weight, self._packed_weight, out)

    def dequantize_rows(self, rows: slice) -> Tensor:
        return self._weight[rows].float()


def create_unquantized_expert_weights(
    store: WeightStore, name: str, shape: tuple[int, int, int], dim: int, local_range: range
) -> ExpertWeights:
    """Allocate `local_range`, along `dim`, of stacked expert weights of `shape` [experts, out, in].

    The checkpoint's tensor `name` is transposed: [experts, in, out].
    """
    num_experts, output_size, input_size = shape
    values = store.allocate(*shape[:dim], len(local_range), *shape[dim + 1 :])
    store.shards[name] = WeightShard(
        (num_experts, input_size, output_size), values.mT, 3 - dim, local_range.start
    )
    return ExpertWeights(values)

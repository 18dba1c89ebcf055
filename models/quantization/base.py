"""The interface between a linear layer and the format of its weight."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...kernels.backend import FusedLinearKernels
from ..weights import WeightStore


class OutputShard(NamedTuple):
    """The checkpoint's projection `name`, of whose `size` outputs this rank has `local_range`."""

    name: str
    size: int
    local_range: range
    is_replica: bool = False


class LinearLayout(NamedTuple):
    """How one rank's [out, in] weight derives from the checkpoint's projections.

    Its rows are the concatenated `output_shards`, and then `num_padding_rows` uninitialized rows.
    Its columns are `input_range` of the `input_size` inputs, or all of them if that is None.
    """

    output_shards: Sequence[OutputShard]
    input_size: int
    input_range: range | None = None
    num_padding_rows: int = 0


class LinearMethod(ABC):
    """Owns one linear layer's weight, and multiplies by it. The layer owns the bias."""

    @abstractmethod
    def create_weights(self, store: WeightStore, layout: LinearLayout) -> None:
        """Allocate the weight in `store`, and register its checkpoint tensors."""

    @abstractmethod
    def process_weights_after_loading(self, *, allow_packing: bool) -> None:
        """Recompute what derives from the weight. This runs after every load and weight update.

        With `allow_packing`, the method may keep a second copy of the weight in a faster layout.
        """

    @abstractmethod
    def apply(self, inputs: Tensor, bias: Tensor | None, gated: bool = False) -> Tensor:
        """Return `inputs @ weight.T + bias`, followed by `silu_and_mul` if `gated`."""

    @abstractmethod
    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        """Write `hidden_states @ weight.T` to float32 `out`, with float32 precision."""

    @abstractmethod
    def dequantize_rows(self, rows: slice) -> Tensor:
        """Return `rows` of the weight in float32."""


class FusedLinearMethod(LinearMethod):
    """A method that also has fused forms, which layers use when the backend offers `kernels`."""

    @abstractmethod
    def apply_with_norm(
        self,
        kernels: FusedLinearKernels,
        residual: Tensor,
        norm_weight: Tensor,
        eps: float,
        bias: Tensor | None,
        gated: bool,
    ) -> Tensor:
        """Return `apply` of the RMS norm of `residual`."""

    @abstractmethod
    def apply_with_add(
        self, kernels: FusedLinearKernels, inputs: Tensor, bias: Tensor | None, residual: Tensor
    ) -> None:
        """Add the result of `apply` to `residual` in place."""

"""The residual stream, and the RMS norm that reads it."""

from torch import Tensor

from ...kernels.backend import KernelBackend
from .context import LayerContext


class ResidualStream:
    """One forward pass's float32 residual `values` [tokens, hidden size], updated in place.

    A layer adds its output by setting `pending_update`, at most once between two norms. The next
    `RMSNorm` then adds it in the same launch. With `fused_kernels`, a linear layer may instead read
    or update `values` directly.
    """

    __slots__ = ("fused_kernels", "pending_update", "values")

    def __init__(self, values: Tensor, backend: KernelBackend) -> None:
        self.values = values
        self.pending_update: Tensor | None = None  # May have a leading dimension of partial sums.
        self.fused_kernels = backend.select_fused_linear(values)


class RMSNorm:
    def __init__(self, context: LayerContext, prefix: str, hidden_size: int, eps: float) -> None:
        self.weight = context.store.add_replicated(f"{prefix}.weight", hidden_size)
        self.eps = eps
        self._backend = context.backend

    def forward(self, residual: ResidualStream) -> Tensor:
        """Apply the pending update to `residual`, and return its norm."""
        update, residual.pending_update = residual.pending_update, None
        return self._backend.add_rms_norm(update, residual.values, self.weight, self.eps)

"""RMS normalization."""

import torch
from torch import Tensor


def add_rms_norm(update: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    if update is not None:
        for partial_sum in update if update.ndim == 3 else [update]:
            residual += partial_sum
    return rms_norm(residual, weight, eps).to(weight.dtype)


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize float32 `inputs`. On a CPU, `torch.rms_norm` takes seven passes and 2x the time."""
    l2_norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    variances = torch.addcmul(torch.tensor(eps), l2_norms, l2_norms, value=1 / inputs.shape[-1])
    return (inputs * variances.rsqrt_()).mul_(weight)

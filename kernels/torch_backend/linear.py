"""Dense matmuls."""

import torch
from torch import Tensor

_BATCH_SIZE_HINT = 16
_NUM_REFINED_LOGITS = 16


def pack_weight(weight: Tensor) -> Tensor:
    """Reorder `weight` into oneDNN's blocked layout, on x86 CPUs that support its dtype."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return weight
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return weight
    if weight.dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported():
        return weight
    packed_weight: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_SIZE_HINT)
    return packed_weight


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn:
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, weight, bias, "none", [], ""
        )
        return output
    return torch.nn.functional.linear(inputs, weight, bias)


def linear_per_token(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.cat([linear(row, weight, bias) for row in torch.split(inputs, 1)])


def refine_top_logits(hidden_states: Tensor, weight: Tensor, logits: Tensor) -> None:
    """Recompute each row's largest `logits` in float32, in place.

    A CPU matmul rounds its output to the input dtype. The largest logits have both the largest
    rounding error and the most probability.
    """
    token_ids = logits.topk(min(_NUM_REFINED_LOGITS, len(weight)), sorted=False).indices
    exact_logits = (weight[token_ids].float() * hidden_states[:, None].float()).sum(2)
    logits.scatter_(1, token_ids, exact_logits)

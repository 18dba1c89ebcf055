"""Mixture of experts, as a loop over the experts that received tokens."""

import torch
from torch import Tensor

from ..moe import MXFP4_GROUP_SIZE, ExpertWeights, MoEParams
from .activation import clamped_swiglu, silu_and_mul
from .linear import linear

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_VALUES = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))


def fused_moe(
    hidden_states: Tensor, router_logits: Tensor, sequence_slots: Tensor, params: MoEParams
) -> Tensor:
    top_k, limit = params.top_k, params.swiglu_limit
    sorted_logits, expert_ids = router_logits.float().sort(dim=1, descending=True, stable=True)
    topk_weights = (sorted_logits[:, :top_k] if params.renormalize else sorted_logits).softmax(1)
    topk_ids = expert_ids[:, :top_k].masked_fill(sequence_slots[:, None] == 0, -1)
    output = torch.zeros(hidden_states.shape)
    for expert in torch.unique(topk_ids[topk_ids >= 0]).tolist():
        rows, topk_indices = (topk_ids == expert).nonzero(as_tuple=True)
        gate_up = _apply_expert(hidden_states[rows], params.gate_up, expert)
        activations = silu_and_mul(gate_up) if limit is None else clamped_swiglu(gate_up, limit)
        expert_output = _apply_expert(activations, params.down, expert)
        output.index_add_(0, rows, expert_output * topk_weights[rows, topk_indices, None])
    return output.to(hidden_states.dtype)[None]


def fused_moe_per_token(
    hidden_states: Tensor, router_logits: Tensor, sequence_slots: Tensor, params: MoEParams
) -> Tensor:
    if len(hidden_states) == 1:
        return fused_moe(hidden_states, router_logits, sequence_slots, params)
    rows = zip(hidden_states[:, None], router_logits[:, None], sequence_slots[:, None], strict=True)
    return torch.cat([fused_moe(*row, params) for row in rows], dim=1)


def _apply_expert(inputs: Tensor, weights: ExpertWeights, expert: int) -> Tensor:
    weight = weights.values[expert]
    if weights.scales is not None:
        weight = _dequantize_mxfp4(weight, weights.scales[expert], inputs.dtype)
    return linear(inputs, weight, None if weights.bias is None else weights.bias[expert])


def _dequantize_mxfp4(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    values = torch.tensor(_E2M1_VALUES, dtype=dtype)
    # One lookup decodes both nibbles of a byte, as an integer that is twice as wide as `dtype`.
    pairs = torch.cartesian_prod(values, values).flip(1)
    lookup_table = pairs.view(torch.int64 if dtype.itemsize == 4 else torch.int32).flatten()
    decoded = lookup_table.index_select(0, packed.flatten().int()).view(dtype)
    group_scales = torch.exp2(scales.view(-1, 1) - 127.0).to(dtype)
    return decoded.view(-1, MXFP4_GROUP_SIZE).mul_(group_scales).view(len(packed), -1)

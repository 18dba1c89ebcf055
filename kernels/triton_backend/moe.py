# mypy: allow-untyped-decorators
"""Mixture of experts in three launches: routing, and two grouped matmuls.

A token-expert pair has the index `topk_index * num_tokens + token`. Routing writes each expert's
list of pairs. A matmul program derives its expert, and its range of that list, from the counts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..moe import MoEParams
from .expert_matmul import ExpertAssignments, get_padded_width, multiply_experts
from .mxfp4 import get_source_columns
from .pdl import supports_pdl, wait_for_previous_kernel

_ROUTING_BLOCK_TOKENS = tl.constexpr(16)


def fused_moe(
    hidden_states: Tensor,
    router_logits: Tensor,
    sequence_slots: Tensor,
    params: MoEParams,
    deterministic: bool,
) -> Tensor:
    (num_tokens, num_experts), top_k = router_logits.shape, params.top_k
    hidden_size, is_mxfp4 = hidden_states.shape[1], params.gate_up.scales is not None
    routing_programs = triton.cdiv(num_tokens, _ROUTING_BLOCK_TOKENS.value)
    new_counts = sequence_slots.new_empty if routing_programs == 1 else sequence_slots.new_zeros
    assignments = ExpertAssignments(
        pair_counts=new_counts(num_experts),
        topk_weights=hidden_states.new_empty(top_k * num_tokens, dtype=torch.float32),
        pair_ids=sequence_slots.new_empty(num_experts, num_tokens),
    )
    output = hidden_states.new_empty(top_k, num_tokens, hidden_size)
    inputs = hidden_states
    if is_mxfp4:
        inputs = hidden_states.new_empty(num_tokens, get_padded_width(hidden_size))
    _prepare_expert_inputs_kernel[(routing_programs + num_tokens,)](
        router_logits, sequence_slots, *assignments, hidden_states, inputs if is_mxfp4 else None,
        output, num_tokens, num_experts, triton.next_power_of_2(num_experts), top_k,
        params.renormalize, hidden_size, inputs.shape[1], triton.next_power_of_2(inputs.shape[1]),
        launch_pdl=supports_pdl(),
    )  # fmt: skip
    activations = multiply_experts(inputs, params, assignments, None, deterministic)
    return multiply_experts(activations, params, assignments, output, deterministic)


@triton.jit(do_not_specialize=["sequence_slots", "num_tokens"])
def _prepare_expert_inputs_kernel(
    router_logits: tl.tensor,
    sequence_slots: tl.tensor,
    pair_counts: tl.tensor,
    pair_ids: tl.tensor,
    topk_weights: tl.tensor,
    hidden_states: tl.tensor,
    permuted_inputs: tl.tensor,
    output: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    PERMUTED_WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The first programs route blocks of tokens, and each later program handles one token.

    It permutes that token's columns for MXFP4, and zeroes its output if it is padding.
    """
    wait_for_previous_kernel()
    token = (tl.program_id(0) - tl.cdiv(num_tokens, _ROUTING_BLOCK_TOKENS)).to(tl.int64)
    if token < 0:
        _route_tokens(
            router_logits, sequence_slots, pair_counts, pair_ids, topk_weights, num_tokens,
            EXPERTS, PADDED_EXPERTS, TOP_K, RENORMALIZE,
        )  # fmt: skip
        return
    columns = tl.arange(0, BLOCK_N)
    is_padding = tl.load(sequence_slots + token) == 0
    if permuted_inputs is not None:
        source_columns = get_source_columns(columns)
        values = tl.load(
            hidden_states + token * HIDDEN_SIZE + source_columns, source_columns < HIDDEN_SIZE, 0.0
        )
        tl.store(
            permuted_inputs + token * PERMUTED_WIDTH + columns, values, columns < PERMUTED_WIDTH
        )
    if is_padding:
        for topk_index in tl.static_range(TOP_K):
            tl.store(
                output + (topk_index * num_tokens + token) * HIDDEN_SIZE + columns,
                0.0,
                columns < HIDDEN_SIZE,
            )


@triton.jit
def _route_tokens(
    router_logits: tl.tensor,
    sequence_slots: tl.tensor,
    pair_counts: tl.tensor,
    pair_ids: tl.tensor,
    topk_weights: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    first_token = tl.program_id(0) * _ROUTING_BLOCK_TOKENS
    tokens = (first_token + tl.arange(0, _ROUTING_BLOCK_TOKENS))[:, None]
    experts = tl.arange(0, PADDED_EXPERTS)[None, :]
    expert_mask = experts < EXPERTS
    mask = (tokens < num_tokens) & expert_mask
    token_mask = tl.load(sequence_slots + tokens, tokens < num_tokens, 0) != 0
    logits = tl.load(router_logits + tokens * EXPERTS + experts, mask, 0.0).to(tl.float32)
    # NaN sorts first, so a token with NaN logits still gets TOP_K experts, with NaN weights.
    logits = tl.where(expert_mask, tl.where(logits == logits, logits, float("inf")), -float("inf"))
    topk_indices = tl.full((_ROUTING_BLOCK_TOKENS, PADDED_EXPERTS), -1, tl.int32)
    for topk_index in range(TOP_K):
        max_logit = tl.max(tl.where(topk_indices < 0, logits, -float("inf")), 1, keep_dims=True)
        is_max = (topk_indices < 0) & (logits == max_logit)
        top_expert = tl.min(tl.where(is_max, experts, PADDED_EXPERTS), 1, keep_dims=True)
        topk_indices = tl.where(experts == top_expert, topk_index, topk_indices)
    weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    if RENORMALIZE:
        weights = tl.where(topk_indices >= 0, weights, 0.0)
    is_routed = (topk_indices >= 0) & token_mask
    pair = topk_indices * num_tokens + tokens
    tl.store(topk_weights + pair, weights / tl.sum(weights, 1, keep_dims=True), is_routed)

    new_counts = tl.sum(is_routed.to(tl.int32), 0, keep_dims=True)
    previous_counts = tl.zeros_like(new_counts)
    if num_tokens <= _ROUTING_BLOCK_TOKENS:  # One program, so the counts need no zeroing launch.
        tl.store(pair_counts + experts, new_counts, expert_mask)
    else:
        previous_counts = tl.atomic_add(
            pair_counts + experts, new_counts, expert_mask, sem="relaxed"
        )
    indices = previous_counts + tl.cumsum(is_routed.to(tl.int32), 0) - 1
    tl.store(pair_ids + experts * num_tokens + indices, pair, is_routed)

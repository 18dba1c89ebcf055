import pytest
import torch
from torch.nn.functional import silu

from kvbaton.kernels.torch_backend.backend import TorchBackend
from support.kernels import assert_close, make_random_moe_params, run_moe, to_int32


def apply_expert(weights, expert, inputs):
    weight = weights.values[expert]
    if weights.scales is not None:
        codes = torch.stack([weight % 16, weight // 16], dim=2).flatten(1).double()
        exponent, mantissa = codes % 8 // 2, codes % 2 / 2
        magnitudes = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2 ** (exponent - 1))
        scales = 2 ** (weights.scales[expert].double() - 127).repeat_interleave(32, dim=1)
        weight = torch.where(codes < 8, magnitudes, -magnitudes) * scales
    return weight.double() @ inputs + (0 if weights.bias is None else weights.bias[expert])


def compute_reference(hidden_state, router_logits, params):
    """Return one token's output in float64."""
    weights = router_logits.double().softmax(0)
    topk_ids = sorted(range(len(weights)), key=lambda expert: -weights[expert])[: params.top_k]
    output, limit = 0, params.swiglu_limit
    for expert in topk_ids:
        gate_up = apply_expert(params.gate_up, expert, hidden_state.double())
        if limit is None:
            gate, up = gate_up.chunk(2)
            activations = silu(gate) * up
        else:
            gate, up = gate_up[0::2].clamp(max=limit), gate_up[1::2].clamp(-limit, limit)
            activations = silu(1.702 * gate) / 1.702 * (up + 1)
        output += weights[expert] * apply_expert(params.down, expert, activations)
    return output / weights[topk_ids].sum() if params.renormalize else output


@pytest.mark.parametrize(
    ("num_tokens", "options"),
    [
        (3, {"mxfp4": True, "gpt_oss": True}),
        (3, {"mxfp4": False, "gpt_oss": False, "renormalize": False}),
        (20, {"mxfp4": False, "gpt_oss": True}),
        (20, {"mxfp4": True, "gpt_oss": False}),
    ],
)
def test_output_is_the_weighted_sum_of_experts_and_zero_for_padding(
    run_kernel, backend, dtype, num_tokens, options
):
    params = make_random_moe_params(3, 96, 32, 2, dtype, **options)
    hidden_states = torch.randn(num_tokens, 96).to(dtype)
    logits = torch.randn(num_tokens, 3).to(dtype)
    logits[0] = 1  # A tie goes to the lowest expert indices.
    slots = to_int32([1, 0] + [1] * (num_tokens - 2))
    expected = torch.stack(
        [compute_reference(*row, params) for row in zip(hidden_states, logits, strict=True)]
    )
    hidden_states[1], logits[1], expected[1] = torch.nan, torch.nan, 0
    output = run_kernel(run_moe, backend, hidden_states, logits, slots, params)
    assert_close(output, expected, dtype, tolerance_factor=2)


@pytest.mark.parametrize("mxfp4", [True, False])
def test_expert_can_receive_more_tokens_than_one_tile(run_kernel, backend, mxfp4):
    params = make_random_moe_params(2, 32, 96, 1, torch.float16, mxfp4=mxfp4, gpt_oss=True)
    hidden_states = torch.randn(200, 32).half()
    logits = (torch.randn(200, 2) + torch.arange(2)).half()
    inputs = (hidden_states, logits, to_int32([1] * 200), params)
    output, expected = run_kernel(run_moe, backend, *inputs), run_moe(TorchBackend(), *inputs)
    assert_close(output, expected, torch.float16, tolerance_factor=4)


def test_nan_in_one_token_does_not_affect_others(run_kernel, backend):
    params = make_random_moe_params(5, 32, 32, 2, torch.float32, mxfp4=False, gpt_oss=True)
    hidden_states, logits = torch.randn(2, 32), torch.randn(2, 5)
    hidden_states[0], logits[0] = torch.nan, torch.nan
    output = run_kernel(run_moe, backend, hidden_states, logits, to_int32([1, 2]), params)
    assert output[0].isnan().all()
    assert_close(output[1], compute_reference(hidden_states[1], logits[1], params), torch.float32)


@pytest.mark.parametrize("deterministic", [True])
def test_deterministic_moe_is_batch_invariant(run_kernel, backend, dtype):
    params = make_random_moe_params(3, 32, 32, 2, dtype, mxfp4=True, gpt_oss=True)
    inputs = torch.randn(20, 32).to(dtype), torch.randn(20, 3).to(dtype), to_int32([1] * 20)
    batched_output = run_kernel(run_moe, backend, *inputs, params)
    single_output = run_kernel(run_moe, backend, *(tensor[17:18] for tensor in inputs), params)
    assert torch.equal(single_output[0], batched_output[17])

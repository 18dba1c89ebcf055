import pytest
import torch
from torch.nn.functional import silu

from kvbaton.models.layers.context import LayerContext
from kvbaton.models.layers.linear import MergedColumnParallelLinear
from kvbaton.models.layers.mlp import GatedMLP
from kvbaton.models.layers.norm import ResidualStream, RMSNorm
from kvbaton.models.parallel import ParallelContext
from kvbaton.models.quantization.base import OutputShard
from kvbaton.models.weights import WeightStore
from support.kernels import assert_close


@pytest.mark.parametrize("has_update", [True, False])
def test_norm_adds_the_update_to_the_residual_in_place(run_kernel, backend, dtype, has_update):
    update, residual = torch.randn(3, 200).to(dtype), torch.randn(3, 200)
    weight = torch.randn(200).to(dtype)
    summed = (residual + update * has_update).double()
    output = run_kernel(backend.add_rms_norm, update if has_update else None, residual, weight, 0.1)
    assert torch.equal(residual.double(), summed)
    assert_close(output, summed * (summed.square().mean(1, True) + 0.1).rsqrt() * weight, dtype)


def test_norm_handles_values_whose_squares_overflow_float16(run_kernel, backend, dtype):
    residual = torch.full((1, 64), 3e4)
    ones = torch.ones(64, dtype=dtype)
    assert_close(run_kernel(backend.add_rms_norm, None, residual, ones, 1e-6)[0], ones, dtype)


def test_silu_and_mul_gates_the_second_half_by_the_first(run_kernel, backend, dtype):
    gate_up = torch.randn(3, 2 * 1100).to(dtype)
    gate, up = gate_up.double().chunk(2, dim=1)
    assert_close(run_kernel(backend.silu_and_mul, gate_up), silu(gate) * up, dtype)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("num_tokens", "has_bias"), [(1, True), (1, False), (5, False), (70, True)]
)
def test_linear_matches_a_float64_matmul(run_kernel, backend, dtype, num_tokens, has_bias):
    inputs, weight = torch.randn(num_tokens, 136).to(dtype), (torch.randn(72, 136) / 12).to(dtype)
    bias = torch.randn(72).to(dtype)
    output = run_kernel(backend.linear, inputs, weight, bias if has_bias else None)
    assert output.is_contiguous()
    assert_close(output, inputs.double() @ weight.double().T + bias * has_bias, dtype)


@pytest.mark.parametrize("deterministic", [False, True])
def test_logits_from_a_packed_weight_are_float32(run_kernel, backend, target, dtype, deterministic):
    def compute_logits(hidden_states, weight, out):
        backend.compute_logits(hidden_states, weight, backend.pack_weight(weight), out)

    if target == "interpreter" and not deterministic:
        pytest.skip("this case runs in cuBLAS")
    hidden_states, weight = torch.randn(3, 64).to(dtype), (torch.randn(101, 64) / 8).to(dtype)
    out = torch.empty(3, 101)
    run_kernel(compute_logits, hidden_states, weight, out)
    assert_close(out, hidden_states.double() @ weight.double().T, dtype)


@pytest.mark.parametrize(
    ("num_tokens", "hidden_size", "intermediate_size", "has_bias"),
    [
        (1, 136, 37, True),
        (3, 2100, 4, False),
        (1, 24, 2101, False),
        (5, 136, 37, True),
        (3, 136, 37, True),
        (1, 2100, 4, False),
    ],
)
def test_mlp_layers_match_the_reference_whether_fused_or_not(
    run_kernel, backend, dtype, num_tokens, hidden_size, intermediate_size, has_bias
):
    """Two MLP layers, and then the gate-up projection without its activation."""

    def run_layers(values, norm_weight, gate_up, down, gate_up_bias=None, down_bias=None):
        memory = torch.empty(1 << 21, dtype=torch.uint8, device=values.device)
        context = LayerContext(WeightStore(dtype, ParallelContext(), memory), backend)
        norm = RMSNorm(context, "norm", hidden_size, eps=0.1)
        mlp = GatedMLP(context, "mlp", hidden_size, intermediate_size, bias=has_bias)
        shard = OutputShard("proj", len(gate_up), range(len(gate_up)))
        projection = MergedColumnParallelLinear(context, [shard], hidden_size, bias=has_bias)
        tensors = {"norm.weight": norm_weight}
        for suffix, first, second in [("weight", gate_up, down), ("bias", gate_up_bias, down_bias)]:
            if first is not None:
                gate, up = first.chunk(2)
                tensors |= {f"mlp.gate_proj.{suffix}": gate, f"mlp.up_proj.{suffix}": up}
                tensors |= {f"mlp.down_proj.{suffix}": second, f"proj.{suffix}": first}
        context.store.load_tensors(tensors)
        residual = ResidualStream(values, backend)
        for _ in range(2):
            mlp.forward(residual, norm, sequence_slots=None)
        return projection.forward(residual, norm)

    def compute_reference(values, norm_weight, gate_up, down, gate_up_bias=0, down_bias=0):
        for _ in range(3):
            normed = torch.rms_norm(values, [hidden_size], norm_weight, 0.1)
            projected = normed @ gate_up.T + gate_up_bias
            gate, up = projected.chunk(2, dim=1)
            values = values + (silu(gate) * up) @ down.T + down_bias
        return projected

    weights = [
        torch.randn(hidden_size) / 2,
        torch.randn(2 * intermediate_size, hidden_size) / hidden_size**0.5,
        torch.randn(hidden_size, intermediate_size) / intermediate_size**0.5,
    ]
    biases = [torch.randn(2 * intermediate_size) / 2, torch.randn(hidden_size) / 2]
    weights = [weight.to(dtype) for weight in (weights + biases if has_bias else weights)]
    values = torch.randn(num_tokens, hidden_size)
    expected = compute_reference(values.double(), *(weight.double() for weight in weights))
    assert_close(run_kernel(run_layers, values, *weights), expected, dtype)


@pytest.mark.parametrize("deterministic", [True])
def test_deterministic_dense_kernels_are_batch_invariant(run_kernel, backend, dtype):
    def run_mlp(inputs, weight):
        normed = backend.add_rms_norm(None, inputs.float(), weight[0], 1e-6)
        return backend.silu_and_mul(backend.linear(normed, weight))

    inputs, weight = torch.randn(70, 136).to(dtype), torch.randn(2 * 37, 136).to(dtype)
    batched_output = run_kernel(run_mlp, inputs, weight)
    for rows in (slice(0, 1), slice(69, 70), slice(30, 37)):
        assert torch.equal(run_kernel(run_mlp, inputs[rows], weight), batched_output[rows])

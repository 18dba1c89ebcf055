"""Compiles the kernels that `TritonBackend` would launch on a given GPU, without any GPU."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton.kernels.attention_metadata import AttentionMetadata
from kvbaton.kernels.backend import QKNorm
from kvbaton.kernels.dtypes import FLOAT8
from kvbaton.kernels.kv_cache import CacheLayer, KVLocation
from kvbaton.kernels.moe import ExpertWeights, MoEParams
from kvbaton.kernels.sampling import SampledTokens, SamplingTensors
from kvbaton.kernels.triton_backend.backend import TritonBackend
from support.kernels import emulate_gpu, wrap_pages


@contextmanager
def compile_launches(capability=90):
    """Yield a list that receives the binary of each launch, specialized for its arguments."""
    binaries, original_run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"fake sm_{capability} device",
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(kernel, *arguments, warmup, **options):
        binaries.append(original_run(kernel, *arguments, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        emulate_gpu(capability),
    ):
        yield binaries
    assert binaries, "no kernel was launched"


def _allocate_at_offset(offset, dtype, *shape):
    """A step's small inputs are views at offsets that depend on its size, so alignment varies."""
    return torch.empty(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)


def launch_attention(
    num_tokens=16, *, num_heads=32, num_kv_heads=8, head_dim=128, block_size=16,
    dtype=torch.bfloat16, kv_dtype=None, window=None, qk_norm_and_sinks=False, deterministic=False,
):  # fmt: skip
    new_int32 = partial(_allocate_at_offset, num_tokens, torch.int32)
    pages_shape = (2, 2, num_tokens, num_kv_heads, block_size, head_dim)
    kv_cache = wrap_pages(torch.empty(pages_shape, dtype=kv_dtype or dtype), 2, window)
    metadata = AttentionMetadata(
        positions=new_int32(num_tokens),
        sequence_slots=new_int32(num_tokens),
        block_tables=new_int32(2, 3, num_tokens),
        num_decode_tokens=new_int32(1),
        max_decode_tokens=num_tokens,
        query_tiles=new_int32(num_tokens, 2),
    )
    layer = CacheLayer(num_tokens % 2, 0)
    qkv = torch.empty(num_tokens, (num_heads + 2 * num_kv_heads) * head_dim, dtype=dtype)
    qk_norm = QKNorm(*qkv.new_empty(2, head_dim), 1e-6) if qk_norm_and_sinks else None
    sinks = qkv.new_empty(num_heads) if qk_norm_and_sinks else None
    attention = TritonBackend(deterministic).create_attention(metadata, kv_cache)
    queries = attention.rope_and_cache(qkv, torch.empty(8, head_dim), layer, qk_norm)
    attention.attend(queries, layer, 0.1, sinks)


def launch_dense(num_tokens=16, dtype=torch.bfloat16):
    backend = TritonBackend(deterministic=True)
    inputs = torch.empty(num_tokens, 1536, dtype=dtype)
    weight = torch.empty(17920, 1536, dtype=dtype)
    backend.add_rms_norm(inputs, inputs.float(), inputs[0], 1e-6)
    backend.silu_and_mul(backend.linear(inputs, weight))
    backend.linear(inputs, weight[:2048], weight.flatten()[:2048])
    backend.compute_logits(inputs, weight, weight, torch.empty(num_tokens, len(weight)))


def launch_fused_linear(
    num_tokens=1, *, hidden_size=1024, intermediate_size=3072, dtype=torch.bfloat16
):
    residual = torch.empty(num_tokens, hidden_size)
    norm_weight = torch.empty(hidden_size, dtype=dtype)
    gate_up = torch.empty(2 * intermediate_size, hidden_size, dtype=dtype)
    qkv, qkv_bias = gate_up[: 2 * hidden_size], gate_up.new_empty(2 * hidden_size)
    down = gate_up[:intermediate_size].view(hidden_size, intermediate_size)
    kernels = TritonBackend().select_fused_linear(residual)
    kernels.norm_linear(residual, norm_weight, 1e-6, qkv, qkv_bias, gated=False)
    activations = kernels.norm_linear(residual, norm_weight, 1e-6, gate_up, None, gated=True)
    kernels.linear_add(activations, down, None, residual)


def launch_sampling(num_tokens=16, vocab_size=151936):
    floats, integers, seeds = (
        _allocate_at_offset(num_tokens, dtype, num_tokens)
        for dtype in (torch.float32, torch.int32, torch.int64)
    )
    params = SamplingTensors(floats, integers, floats, floats, seeds)
    logits, out = torch.empty(num_tokens, vocab_size), SampledTokens(integers, floats, floats)
    TritonBackend().sample_tokens(logits, params, integers, integers, out)


def launch_moe(num_tokens=16, *, mxfp4=True, dtype=torch.bfloat16):
    """The sizes are gpt-oss-20b's if `mxfp4`, else Qwen3-30B-A3B's."""
    num_experts, hidden_size, intermediate_size, top_k = (
        (32, 2880, 2880, 4) if mxfp4 else (128, 2048, 768, 8)
    )

    def allocate_stacked(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype).expand(num_experts, *shape)

    def make_weights(output_size, input_size):
        if not mxfp4:
            return ExpertWeights(allocate_stacked(output_size, input_size))
        values = allocate_stacked(output_size, input_size // 2, dtype=torch.uint8)
        scales = allocate_stacked(output_size, input_size // 32, dtype=torch.uint8)
        return ExpertWeights(values, scales, allocate_stacked(output_size))

    params = MoEParams(
        gate_up=make_weights(2 * intermediate_size, hidden_size),
        down=make_weights(hidden_size, intermediate_size),
        top_k=top_k,
        renormalize=mxfp4,
        swiglu_limit=7.0 if mxfp4 else None,
    )
    hidden_states = torch.empty(num_tokens, hidden_size, dtype=dtype)
    router_logits = torch.empty(num_tokens, num_experts, dtype=dtype)
    sequence_slots = _allocate_at_offset(num_tokens, torch.int32, num_tokens)
    TritonBackend().fused_moe(hidden_states, router_logits, sequence_slots, params)


def launch_transfer(
    num_tokens=16, *, offset=0, buffer_dtype=torch.bfloat16, cache_dtype=torch.bfloat16
):
    backend = TritonBackend()
    kv_cache = wrap_pages(torch.empty(2, 2, num_tokens, 8, 16, 128, dtype=cache_dtype))
    buffer = torch.empty(1, 2, 1 + offset, num_tokens, 128, dtype=buffer_dtype)
    location = KVLocation(0, offset, offset, offset, [0] * num_tokens)
    if buffer_dtype == cache_dtype:
        backend.gather_kv(kv_cache, location, buffer)
    scale_factors = None if buffer_dtype == cache_dtype else torch.ones(1, 2)
    backend.scatter_kv(kv_cache, location, buffer, scale_factors)


# Each case is a launch function and its keyword arguments.
CASES = {
    "llama": (launch_attention, {}),
    "gpt-oss": (
        launch_attention,
        {"num_heads": 64, "head_dim": 64, "window": 128, "qk_norm_and_sinks": True},
    ),
    "large blocks": (launch_attention, {"num_heads": 14, "num_kv_heads": 2, "block_size": 256}),
    "odd heads": (launch_attention, {"head_dim": 80, "dtype": torch.float16, "block_size": 1}),
    "wide heads": (launch_attention, {"num_heads": 16, "head_dim": 256, "qk_norm_and_sinks": True}),
    "float8 KV": (launch_attention, {"kv_dtype": FLOAT8}),
    "float32 KV": (launch_attention, {"kv_dtype": torch.float32}),
    "float32": (launch_attention, {"dtype": torch.float32}),
    "deterministic": (
        launch_attention,
        {"num_heads": 12, "num_kv_heads": 2, "deterministic": True},
    ),
    "dense": (launch_dense, {}),
    "dense float32": (launch_dense, {"dtype": torch.float32}),
    "fused": (launch_fused_linear, {}),
    "fused wide": (launch_fused_linear, {"hidden_size": 4096, "intermediate_size": 14336}),
    "fused float32": (
        launch_fused_linear,
        {"hidden_size": 576, "intermediate_size": 1536, "dtype": torch.float32},
    ),
    "sampling": (launch_sampling, {}),
    "odd vocabulary": (launch_sampling, {"vocab_size": 50257}),
    "transfer": (launch_transfer, {}),
    "transfer from float8": (launch_transfer, {"buffer_dtype": FLOAT8}),
    "transfer to float8": (launch_transfer, {"cache_dtype": FLOAT8}),
    "MXFP4 float32": (launch_moe, {"dtype": torch.float32}),
    **{
        f"moe {num_tokens} {mxfp4=}": (launch_moe, {"num_tokens": num_tokens, "mxfp4": mxfp4})
        for num_tokens in (1, 256, 2048)
        for mxfp4 in (True, False)
    },
}


def compile_case(case, capability=90):
    """Return the binary of each launch of `CASES[case]`."""
    launch, options = CASES[case]
    with compile_launches(capability) as binaries:
        launch(**options)
    return binaries

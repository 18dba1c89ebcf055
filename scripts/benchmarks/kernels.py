"""Times each kernel, and prints its throughput as a fraction of this device's roofline.

The peak bandwidth and FLOP rate are measured first, with a large copy and a large matmul. On a GPU
each kernel replays from a CUDA graph, as in the server. On a CPU the sizes are scaled down.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from kvbaton.core.layout import count_blocks
from kvbaton.kernels.attention_metadata import AttentionMetadata, build_query_tiles
from kvbaton.kernels.backend import KernelBackend
from kvbaton.kernels.kv_cache import CacheLayer, KVCacheSpec, PagedKVCache
from kvbaton.kernels.moe import MXFP4_GROUP_SIZE, ExpertWeights, MoEParams
from kvbaton.kernels.sampling import SampledTokens, SamplingTensors
from kvbaton.kernels.selection import select_backend
from kvbaton.models.layers.context import LayerContext
from kvbaton.models.layers.mlp import GatedMLP
from kvbaton.models.layers.norm import ResidualStream, RMSNorm
from kvbaton.models.parallel import ParallelContext
from kvbaton.models.weights import WeightStore

# Llama-8B's attention. Cycling through several layers keeps their data out of the L2 cache.
NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, NUM_LAYERS = 32, 8, 128, 8
KV_BYTES_PER_TOKEN = 2 * NUM_KV_HEADS * HEAD_DIM * 2
VOCAB_SIZE = 151936
CPU_SIZE_DIVISOR = 32
randn_bfloat16 = partial(torch.randn, dtype=torch.bfloat16)
to_int32 = partial(torch.tensor, dtype=torch.int32)


class KernelCase(NamedTuple):
    """`run` makes `num_calls` calls, each of which must move `num_bytes` and compute `flops`."""

    name: str
    run: Callable[[], object]
    num_bytes: float = 0
    flops: float = 0
    num_calls: int = 1


@dataclass
class KernelCaseBuilder:
    backend: KernelBackend
    size_divisor: int
    block_size_tokens: int

    def build_all(self) -> Iterator[KernelCase]:
        for chunk_length, length in [(1024, 1024), (8192, 8192), (2048, 18432), (64, 8256)]:
            yield self.build_attention(0, length, chunk_length)
        for batch_size, length in [(1, 1024), (1, 16384), (16, 4096), (64, 1280), (256, 1280)]:
            yield self.build_attention(batch_size, length)
        yield self.build_attention(64, 8448, prefix_length=8192)
        for num_tokens in (1, self._scale_size(8192)):
            yield from self.build_elementwise(num_tokens)
        for num_tokens in (1, 512):
            yield self.build_linear(num_tokens, 17920, 1536)
            yield self.build_linear(num_tokens, 1536, 8960)
        for num_tokens in (1, 2, 4, 8):
            yield self.build_mlp(num_tokens, 1024, 3072)
            yield self.build_mlp(num_tokens, 4096, 14336)
        yield from map(self.build_moe, (1, 64, 512, 1024, 8192))
        for num_rows in (1, 1024):
            for params in [(0.0, 1.0, 4), (0.7, 1.0, 4), (0.7, 0.9, 4), (0.7, 0.9, 1)]:
                yield self.build_sampling(num_rows, *params)

    def build_attention(
        self, batch_size: int, length: int, chunk_length: int = 0, prefix_length: int = 0
    ) -> KernelCase:
        batch_size, length, chunk_length, prefix_length = (
            size and self._scale_size(size)
            for size in (batch_size, length, chunk_length, prefix_length)
        )
        metadata, kv_cache = self._build_step(batch_size, length, chunk_length, prefix_length)
        queries = randn_bfloat16(batch_size + chunk_length, NUM_HEADS, HEAD_DIM)

        def run_layers() -> None:
            attention = self.backend.create_attention(metadata, kv_cache)
            for index in range(NUM_LAYERS):
                attention.attend(queries, CacheLayer(0, index), HEAD_DIM**-0.5)

        if batch_size:
            name = f"decode {batch_size} x {length}"
        else:
            name = f"prefill {chunk_length} of {length}"
        name += f", {prefix_length} shared" if prefix_length else ""
        num_keys_read = prefix_length + max(1, batch_size) * (length - prefix_length)
        num_scores = batch_size * length + chunk_length * (length - chunk_length / 2)
        flops = 4 * NUM_HEADS * HEAD_DIM * num_scores
        return KernelCase(name, run_layers, num_keys_read * KV_BYTES_PER_TOKEN, flops, NUM_LAYERS)

    def build_elementwise(self, num_tokens: int) -> Iterator[KernelCase]:
        backend, update = self.backend, randn_bfloat16(num_tokens, 4096)
        residual, norm_weight = torch.randn(num_tokens, 4096), randn_bfloat16(4096)
        run_norm = partial(backend.add_rms_norm, update, residual, norm_weight, 1e-5)
        yield KernelCase(f"add and norm {num_tokens}", run_norm, 6 * update.nbytes)

        gate_up = randn_bfloat16(num_tokens, 2 * 14336)
        run_activation = partial(backend.silu_and_mul, gate_up)
        yield KernelCase(f"silu and mul {num_tokens}", run_activation, 1.5 * gate_up.nbytes)

        qkv = randn_bfloat16(num_tokens, (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM)
        attention = backend.create_attention(*self._build_step(0, num_tokens, num_tokens))
        cos_sin = torch.rand(num_tokens, HEAD_DIM)
        run_rope = partial(attention.rope_and_cache, qkv, cos_sin, CacheLayer(0, 0))
        yield KernelCase(f"rope and cache {num_tokens}", run_rope, 2 * qkv.nbytes)

    def build_linear(self, m: int, n: int, k: int) -> KernelCase:
        m, n = self._scale_size(m), self._scale_size(n)
        inputs, weights = randn_bfloat16(m, k), randn_bfloat16(NUM_LAYERS, n, k)

        def run_layers() -> None:
            for weight in weights:
                self.backend.linear(inputs, weight)

        name = f"linear {m} x {k} to {n}"
        return KernelCase(name, run_layers, weights[0].nbytes, 2 * m * n * k, NUM_LAYERS)

    def build_mlp(self, num_tokens: int, hidden_size: int, intermediate_size: int) -> KernelCase:
        """Norm, two matmuls, activation and residual addition, which fuse for very few tokens."""
        intermediate_size = self._scale_size(intermediate_size)
        num_weights = 3 * hidden_size * intermediate_size
        # The layers' weights must exceed the L2 cache.
        num_layers = max(NUM_LAYERS, 3 * self._scale_size(2**26) // num_weights)
        memory = randn_bfloat16(hidden_size + num_layers * num_weights).view(torch.uint8)
        context = LayerContext(WeightStore(torch.bfloat16, ParallelContext(), memory), self.backend)
        norm = RMSNorm(context, "norm", hidden_size, 1e-5)
        layers = [
            GatedMLP(context, f"mlp.{index}", hidden_size, intermediate_size, bias=False)
            for index in range(num_layers)
        ]
        values, sequence_slots = torch.randn(num_tokens, hidden_size), to_int32([1] * num_tokens)

        def run_layers() -> None:
            residual = ResidualStream(values, self.backend)
            for layer in layers:
                layer.forward(residual, norm, sequence_slots)

        name = f"MLP {num_tokens} x {hidden_size} by {intermediate_size}"
        flops = 2 * num_tokens * num_weights
        return KernelCase(name, run_layers, 2 * num_weights, flops, num_layers)

    def build_moe(self, num_tokens: int) -> KernelCase:
        """The MoE layer of gpt-oss-20b, whose hidden and intermediate sizes are equal."""
        num_tokens, size = self._scale_size(num_tokens), self._scale_size(2880, MXFP4_GROUP_SIZE)
        num_experts, top_k = 32, 4

        def make_weights(output_size: int) -> ExpertWeights:
            rows = (num_experts, output_size)
            values = torch.randint(256, (*rows, size // 2), dtype=torch.uint8)
            scales = torch.full((*rows, size // MXFP4_GROUP_SIZE), 120, dtype=torch.uint8)
            return ExpertWeights(values, scales, randn_bfloat16(rows))

        layers = [
            MoEParams(make_weights(2 * size), make_weights(size), top_k, True, 7.0)
            for _ in range(NUM_LAYERS)
        ]
        hidden_states, sequence_slots = randn_bfloat16(num_tokens, size), to_int32([1] * num_tokens)
        router_logits = randn_bfloat16(num_tokens, num_experts)

        def run_layers() -> None:
            for params in layers:
                self.backend.fused_moe(hidden_states, router_logits, sequence_slots, params)

        num_active_experts = len(torch.unique(router_logits.topk(top_k).indices))
        num_bytes = num_active_experts * 3 * size**2 * (1 / 2 + 1 / MXFP4_GROUP_SIZE)
        flops = num_tokens * top_k * 6 * size**2
        return KernelCase(f"MXFP4 experts {num_tokens}", run_layers, num_bytes, flops, NUM_LAYERS)

    def build_sampling(
        self, num_rows: int, temperature: float, top_p: float, logit_std: float
    ) -> KernelCase:
        """Trained models have a large `logit_std`. Random weights have a small, slower one."""
        num_rows = self._scale_size(num_rows)
        logits, slots = torch.randn(num_rows, VOCAB_SIZE) * logit_std, to_int32([1] * num_rows)
        params = SamplingTensors(
            temperature=torch.tensor([temperature] * 2),
            top_k=to_int32([0, 0]),
            top_p=torch.tensor([top_p] * 2),
            min_p=torch.zeros(2),
            seed=torch.tensor([1, 1]),
        )
        out = SampledTokens(slots.clone(), torch.empty(num_rows), torch.empty(num_rows))
        positions = to_int32(range(num_rows))
        run = partial(self.backend.sample_tokens, logits, params, slots, positions, out)
        name = f"sample {num_rows}, t {temperature}, p {top_p}, sd {logit_std}"
        return KernelCase(name, run, logits.nbytes)

    def _scale_size(self, size: int, alignment: int = 1) -> int:
        return max(1, size // self.size_divisor // alignment) * alignment

    def _build_step(
        self, batch_size: int, length: int, chunk_length: int, prefix_length: int = 0
    ) -> tuple[AttentionMetadata, PagedKVCache]:
        """`batch_size` decode tokens, or else one prefill chunk, in sequences of `length`."""
        block_size = self.block_size_tokens
        num_slots, blocks_per_sequence = max(1, batch_size) + 1, count_blocks(length, block_size)
        block_ids = torch.randperm(num_slots * blocks_per_sequence).int() + 1
        block_tables = block_ids.view(1, num_slots, blocks_per_sequence)
        num_shared_blocks = prefix_length // block_size
        block_tables[0, :, :num_shared_blocks] = block_tables[0, 0, :num_shared_blocks].clone()
        spec = KVCacheSpec(NUM_LAYERS, range(NUM_KV_HEADS), HEAD_DIM, block_size, torch.bfloat16)
        pages = randn_bfloat16(spec.get_pages_shape(len(block_ids) + 1))
        query_tiles = build_query_tiles(batch_size, [chunk_length], batch_size + chunk_length)
        metadata = AttentionMetadata(
            positions=to_int32([length - 1] * batch_size + [*range(length - chunk_length, length)]),
            sequence_slots=to_int32([*range(1, batch_size + 1)] + [1] * chunk_length),
            block_tables=block_tables,
            num_decode_tokens=to_int32([batch_size]),
            max_decode_tokens=batch_size,
            query_tiles=to_int32(query_tiles),
        )
        return metadata, PagedKVCache((spec,), pages, torch.ones(1, NUM_LAYERS, 2))


def measure_duration_s(run: Callable[[], object], is_gpu: bool) -> float:
    """Return the minimum duration of `run`, after a warm-up."""
    run()
    if not is_gpu:
        return min(_time_on_cpu(run) for _ in range(5))
    graph, num_repeats = torch.cuda.CUDAGraph(), 8
    with torch.cuda.graph(graph):
        for _ in range(num_repeats):
            run()
    return min(_time_on_gpu(graph.replay) for _ in range(5)) / num_repeats


def _time_on_cpu(run: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    run()
    return time.perf_counter() - start_s


def _time_on_gpu(run: Callable[[], object]) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    run()  # Keeps the GPU busy, which hides the launch latency of the timed call.
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def measure_roofline(is_gpu: bool) -> tuple[float, float]:
    """Return the device's peak bytes per second and FLOP per second."""
    source, target = randn_bfloat16(2, 2**29 if is_gpu else 2**25)
    copy_s = measure_duration_s(partial(target.copy_, source), is_gpu)
    matrix = randn_bfloat16(2 * [8192 if is_gpu else 1024])
    matmul_s = measure_duration_s(partial(torch.nn.functional.linear, matrix, matrix), is_gpu)
    return 2 * source.nbytes / copy_s, 2 * len(matrix) ** 3 / matmul_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block-size-tokens", type=int, default=16)
    parser.add_argument("--deterministic", action="store_true")
    args = parser.parse_args()
    is_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if is_gpu else "cpu")
    torch.set_default_device(device)
    torch.manual_seed(0)
    backend = select_backend(device, deterministic=args.deterministic)
    builder = KernelCaseBuilder(backend, 1 if is_gpu else CPU_SIZE_DIVISOR, args.block_size_tokens)
    peak_bytes_per_s, peak_flops_per_s = measure_roofline(is_gpu)
    print(torch.cuda.get_device_name() if is_gpu else "CPU, at small sizes")
    print(f"ceilings: {peak_bytes_per_s / 1e9:,.0f} GB/s, {peak_flops_per_s / 1e12:,.2f} TFLOP/s")
    print(f"{'kernel':40} {'us':>10} {'GB/s':>8} {'TFLOP/s':>8} {'of ceiling':>11}")
    for case in builder.build_all():
        duration_s = measure_duration_s(case.run, is_gpu) / case.num_calls
        bytes_per_s, flops_per_s = case.num_bytes / duration_s, case.flops / duration_s
        fraction = max(bytes_per_s / peak_bytes_per_s, flops_per_s / peak_flops_per_s)
        print(
            f"{case.name:40} {duration_s * 1e6:10,.1f} {bytes_per_s / 1e9:8,.0f} "
            f"{flops_per_s / 1e12:8,.2f} {fraction:11.0%}"
        )


if __name__ == "__main__":
    main()

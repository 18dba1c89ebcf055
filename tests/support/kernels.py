"""Random inputs for the kernel tests, and helpers that run a kernel on a GPU."""

import dataclasses
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from kvbaton.core.layout import count_blocks
from kvbaton.kernels.attention_metadata import AttentionMetadata, build_query_tiles
from kvbaton.kernels.kv_cache import CacheLayer, KVCacheSpec, PagedKVCache
from kvbaton.kernels.moe import ExpertWeights, MoEParams
from kvbaton.kernels.sampling import SampledTokens, SamplingTensors
from kvbaton.kernels.triton_backend.hardware import get_gpu_limits

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
INVALID_BLOCK = 2**30
# The maximum for one program, by compute capability.
SHARED_MEMORY_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


@contextmanager
def emulate_gpu(capability=90):
    """Make the Triton backend select its tile sizes for a GPU of compute `capability`."""
    properties = SimpleNamespace(
        shared_memory_per_block_optin=SHARED_MEMORY_BYTES[capability],
        multi_processor_count=132,
        major=capability // 10,
    )
    get_gpu_limits.cache_clear()
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
        yield


def assert_close(actual, expected, dtype, tolerance_factor=1):
    tolerance = TOLERANCES[dtype] * tolerance_factor
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def to_int32(values):
    return torch.tensor(values, dtype=torch.int32)


def run_on_gpu(function, *arguments):
    """Call `function` with GPU copies of `arguments`, and copy them and the result back."""
    copies = []

    def copy_to_gpu(tensor):
        copies.append((tensor, tensor.cuda()))
        return copies[-1][1]

    result = function(*map_tensors(arguments, copy_to_gpu))
    for tensor, gpu_tensor in copies:
        tensor.copy_(gpu_tensor)
    return map_tensors(result, torch.Tensor.cpu)


def map_tensors(value, transform):
    """Apply `transform` to every tensor in nested tuples, metadata and KV caches."""
    if isinstance(value, torch.Tensor):
        return transform(value)
    if isinstance(value, AttentionMetadata | PagedKVCache):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value)(*(map_tensors(field, transform) for field in fields))
    if isinstance(value, tuple):
        items = [map_tensors(item, transform) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def wrap_pages(pages, num_groups=1, window_tokens=None):
    """Return a `PagedKVCache` of `pages`, with specs that match them and scales of one."""
    num_layers, _, _, num_kv_heads, block_size, head_dim = pages.shape
    spec = KVCacheSpec(
        num_layers, range(num_kv_heads), head_dim, block_size, pages.dtype, window_tokens
    )
    scales = torch.ones(num_groups, num_layers, 2, device=pages.device)
    return PagedKVCache((spec,) * num_groups, pages, scales)


def run_attention(backend, queries, kv_cache, layer, metadata, scale, sinks=None):
    return backend.create_attention(metadata, kv_cache).attend(queries, layer, scale, sinks)


def run_rope_and_cache(backend, qkv, cos_sin, kv_cache, layer, metadata, qk_norm=None):
    return backend.create_attention(metadata, kv_cache).rope_and_cache(qkv, cos_sin, layer, qk_norm)


def run_moe(backend, *arguments):
    """Return the sum of `fused_moe`'s partial sums, in float32."""
    return backend.fused_moe(*arguments).float().sum(0)


class RandomSequences:
    """Random queries and KV of sequences in slots 1, 2 and so on. The rest of the cache is NaN.

    `shared_prefixes` maps a slot to an earlier slot and the length of their common prefix.
    """

    def __init__(
        self, lengths, *, num_heads=4, num_kv_heads=2, head_dim=16, block_size=16, window=None,
        dtype=torch.float32, kv_dtype=None, shared_prefixes=None,
    ):  # fmt: skip
        self.layer = CacheLayer(group=1, index_in_group=0)
        self.dtype = dtype
        lengths = [0, *lengths]
        block_counts = [count_blocks(length, block_size) for length in lengths]
        blocks = (torch.randperm(sum(block_counts)) + 1).split(block_counts)
        pages_shape = (2, 2, sum(block_counts) + 1, num_kv_heads, block_size, head_dim)
        pages = torch.full(pages_shape, torch.nan).to(kv_dtype or dtype)
        self.kv_cache = wrap_pages(pages, num_groups=2, window_tokens=window)
        self.spec = self.kv_cache.specs[1]
        if self.spec.is_quantized:
            self.kv_cache.scales.uniform_(0.02, 0.1)
        tables_shape = (2, len(lengths), max(block_counts) + 1)
        self.block_tables = torch.full(tables_shape, INVALID_BLOCK).int()
        self.queries = [torch.randn(length, num_heads, head_dim).to(dtype) for length in lengths]
        block_table = self.block_tables[1]
        for slot, length in enumerate(lengths):
            block_table[slot, : block_counts[slot]] = blocks[slot]
            self.write_kv(slot, range(length), torch.randn(2, length, num_kv_heads, head_dim))
            source_slot, prefix_length = (shared_prefixes or {}).get(slot, (0, 0))
            num_shared_blocks = prefix_length // block_size
            block_table[slot, :num_shared_blocks] = block_table[source_slot, :num_shared_blocks]

    def write_kv(self, slot, positions, kv):
        blocks, offsets = self._locate_tokens(slot, positions)
        quantized = (kv / self.kv_cache.scales[1, 0].view(2, 1, 1, 1)).to(self.spec.dtype)
        self.kv_cache.pages[0][:, blocks, :, offsets] = quantized.transpose(0, 1)

    def read_kv(self, slot, positions):
        """Return float64 [2 (K, V), tokens, KV heads, head dim]."""
        blocks, offsets = self._locate_tokens(slot, positions)
        quantized = self.kv_cache.pages[0][:, blocks, :, offsets].transpose(0, 1)
        return quantized.double() * self.kv_cache.scales[1, 0].view(2, 1, 1, 1)

    def build_metadata(self, decode_tokens=(), chunks=(), *, padding=0, extra_capacity=0):
        """`decode_tokens` are (slot, position) pairs, and `chunks` are (slot, start, end).

        `extra_capacity` adds unused query tiles and decode capacity, as a CUDA graph has.
        """
        tokens = list(decode_tokens)
        for slot, start, end in chunks:
            tokens += [(slot, position) for position in range(start, end)]
        tokens += [(0, 0)] * padding
        slots, positions = zip(*tokens, strict=True)
        tile_arguments = len(decode_tokens), [end - start for _, start, end in chunks], len(tokens)
        num_tiles = len(build_query_tiles(*tile_arguments)) + extra_capacity
        return AttentionMetadata(
            positions=to_int32(positions),
            sequence_slots=to_int32(slots),
            block_tables=self.block_tables.clone(),
            num_decode_tokens=to_int32([len(decode_tokens)]),
            max_decode_tokens=min(len(tokens), len(decode_tokens) + extra_capacity),
            query_tiles=torch.from_numpy(build_query_tiles(*tile_arguments, num_tiles)),
        )

    def get_queries(self, metadata):
        padding = torch.zeros_like(self.queries[1][0])
        tokens = zip(metadata.sequence_slots.tolist(), metadata.positions.tolist(), strict=True)
        return torch.stack(
            [self.queries[slot][position] if slot else padding for slot, position in tokens]
        )

    def _locate_tokens(self, slot, positions):
        positions = torch.tensor(positions, dtype=torch.long)
        block_size = self.spec.block_size_tokens
        return self.block_tables[1, slot, positions // block_size], positions % block_size


def make_random_moe_params(
    num_experts, hidden_size, intermediate_size, top_k, dtype, *, mxfp4, gpt_oss, renormalize=True
):
    """With `gpt_oss`, the experts have biases and the clamped activation."""

    def make_weights(output_size, input_size):
        rows = (num_experts, output_size)
        bias = torch.randn(rows).to(dtype) if gpt_oss else None
        if not mxfp4:
            values = torch.randn(*rows, input_size) / input_size**0.5
            return ExpertWeights(values.to(dtype), None, bias)
        values = torch.randint(256, (*rows, input_size // 2), dtype=torch.uint8)
        scales = torch.randint(120, 124, (*rows, input_size // 32), dtype=torch.uint8)
        return ExpertWeights(values, scales, bias)

    gate_up = make_weights(2 * intermediate_size, hidden_size)
    down = make_weights(hidden_size, intermediate_size)
    return MoEParams(gate_up, down, top_k, renormalize, swiglu_limit=1.5 if gpt_oss else None)


def make_sampling_inputs(row_params, seeds=None):
    """Return the arguments of `sample_tokens` after `logits`.

    `row_params` has a (temperature, top_k, top_p, min_p) for each row. `seeds` is by sequence slot.
    """
    num_rows = len(row_params)
    temperature, top_k, top_p, min_p = zip((0, 0, 1, 0), *row_params, strict=True)
    params = SamplingTensors(
        temperature=torch.tensor(temperature, dtype=torch.float32),
        top_k=to_int32(top_k),
        top_p=torch.tensor(top_p, dtype=torch.float32),
        min_p=torch.tensor(min_p, dtype=torch.float32),
        seed=torch.randint(-(2**63), 2**63 - 1, (num_rows + 1,)) if seeds is None else seeds,
    )
    out = SampledTokens(to_int32([7] * num_rows), torch.ones(num_rows), torch.ones(num_rows))
    return params, to_int32(range(1, num_rows + 1)), to_int32(range(num_rows)), out

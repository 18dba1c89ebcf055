"""The Triton backend at production sizes and in CUDA graphs, compared with the torch backend."""

import dataclasses
from functools import partial

import pytest
import torch

from kvbaton.kernels.attention_metadata import AttentionMetadata
from kvbaton.kernels.kv_cache import CacheLayer
from kvbaton.kernels.selection import select_backend
from kvbaton.kernels.torch_backend.backend import TorchBackend
from support.kernels import (
    RandomSequences,
    assert_close,
    make_random_moe_params,
    make_sampling_inputs,
    map_tensors,
    run_attention,
    run_moe,
    run_on_gpu,
    run_rope_and_cache,
    to_int32,
    wrap_pages,
)

pytestmark = pytest.mark.gpu
BFLOAT16 = torch.bfloat16
REFERENCE_BACKEND = TorchBackend()
copy_to_gpu = partial(map_tensors, transform=torch.Tensor.cuda)


@pytest.fixture
def target():
    return "cuda"


def get_attention_inputs(sequences, metadata):
    return sequences.get_queries(metadata), sequences.kv_cache, sequences.layer, metadata, 0.09


@pytest.mark.parametrize(
    "shape",
    [
        {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128},
        {"num_heads": 12, "num_kv_heads": 2, "head_dim": 128, "block_size": 256},
        {"num_heads": 16, "num_kv_heads": 2, "head_dim": 64, "window": 128},
    ],
)
def test_long_sequences_with_shared_prefixes_match_torch(backend, shape):
    lengths = [5000, 1500, *range(1030, 1070)]
    prefixes = dict.fromkeys(range(3, 43), (2, 1024))
    sequences = RandomSequences(lengths, dtype=BFLOAT16, shared_prefixes=prefixes, **shape)
    decode_tokens = [(slot, length - 1) for slot, length in enumerate(lengths, 1)]
    chunks = [(1, 4300, 4999), (2, 0, 300)]
    metadata = sequences.build_metadata(decode_tokens, chunks, padding=7, extra_capacity=5)
    queries, *arguments = get_attention_inputs(sequences, metadata)
    queries *= 3  # A sharper softmax makes a skipped key change the output.
    expected = run_attention(REFERENCE_BACKEND, queries, *arguments)
    assert_close(run_on_gpu(run_attention, backend, queries, *arguments), expected, BFLOAT16)


def test_batch_that_needs_several_decode_plans_matches_torch(backend):
    sequences = RandomSequences([1 + index % 40 for index in range(1100)], dtype=BFLOAT16)
    metadata = sequences.build_metadata([(index + 1, index % 40) for index in range(1100)])
    inputs = get_attention_inputs(sequences, metadata)
    output = run_on_gpu(run_attention, backend, *inputs)
    assert_close(output, run_attention(REFERENCE_BACKEND, *inputs), BFLOAT16)


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_cuda_graph_serves_any_mix_of_decode_tokens_and_chunks(backend):
    sequences = RandomSequences([300, 200, 40], dtype=BFLOAT16)
    batches = [
        sequences.build_metadata([(1, 299), (2, 199), (3, 39)], padding=157),
        sequences.build_metadata([], [(1, 100, 260)]),
        sequences.build_metadata([(2, 150)], [(2, 10, 150), (3, 0, 9)], padding=10),
    ]
    capture_batch = dataclasses.replace(
        batches[0], max_decode_tokens=8, query_tiles=torch.zeros(6, 2, dtype=torch.int32)
    )
    inputs = copy_to_gpu(get_attention_inputs(sequences, capture_batch))
    queries, _, _, metadata, _ = inputs
    run_attention(backend, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = run_attention(backend, *inputs)
    for batch in batches:
        for name in ("positions", "sequence_slots", "num_decode_tokens"):
            getattr(metadata, name).copy_(getattr(batch, name))
        metadata.query_tiles.zero_()[: len(batch.query_tiles)] = batch.query_tiles.cuda()
        queries.copy_(sequences.get_queries(batch))
        graph.replay()
        expected = run_attention(REFERENCE_BACKEND, *get_attention_inputs(sequences, batch))
        assert_close(output.cpu(), expected, BFLOAT16)


def test_blocks_at_offsets_beyond_int32_are_written_and_read(backend):
    last_block = 2**31 // (16 * 128)
    pages = torch.empty(1, 2, last_block + 1, 1, 16, 128, dtype=BFLOAT16, device="cuda")
    metadata = AttentionMetadata(
        positions=to_int32([0, 0]),
        sequence_slots=to_int32([1, 2]),
        block_tables=to_int32([[[0], [last_block], [last_block - 1]]]),
        num_decode_tokens=to_int32([1]),
        max_decode_tokens=1,
        query_tiles=to_int32([[1, 1]]),
    )
    arguments = wrap_pages(pages), CacheLayer(0, 0), copy_to_gpu(metadata)
    qkv = torch.randn(2, 3 * 128).to("cuda", BFLOAT16)
    cos_sin = torch.tensor([[1.0] * 64 + [0.0] * 64]).cuda()
    queries = run_rope_and_cache(backend, qkv, cos_sin, *arguments)
    assert torch.equal(pages[0, 1, last_block, 0, 0], qkv[0, 256:])
    assert_close(run_attention(backend, queries, *arguments, 0.1), qkv[:, 256:], BFLOAT16)


@pytest.mark.parametrize("mxfp4", [True, False])
@pytest.mark.parametrize("num_tokens", [1, 100, 600])
def test_each_expert_tiling_matches_torch(backend, num_tokens, mxfp4):
    params = make_random_moe_params(8, 576, 320, 2, BFLOAT16, mxfp4=mxfp4, gpt_oss=mxfp4)
    hidden_states = (torch.randn(num_tokens, 576) / 4).to(BFLOAT16)
    logits, slots = torch.randn(num_tokens, 8).to(BFLOAT16), to_int32([1] * num_tokens)
    float32_params = map_tensors(
        params, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor
    )
    expected = run_moe(REFERENCE_BACKEND, hidden_states.float(), logits, slots, float32_params)
    output = run_on_gpu(run_moe, backend, hidden_states, logits, slots, params)
    assert_close(output, expected, BFLOAT16, tolerance_factor=2)


def test_deterministic_matmul_with_large_tiles_is_batch_invariant(backend):
    deterministic_backend = select_backend(torch.device("cuda"), deterministic=True)
    inputs, weight = (torch.randn(rows, 1536).to("cuda", BFLOAT16) / 6 for rows in (1100, 17920))
    output = deterministic_backend.linear(inputs, weight)
    assert_close(output, backend.linear(inputs, weight), BFLOAT16)
    assert torch.equal(deterministic_backend.linear(inputs[1077:1078], weight)[0], output[1077])


@pytest.mark.parametrize("logit_std", [0.5, 4])
def test_sampling_from_a_large_vocabulary_matches_torch(backend, logit_std):
    row_params = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0, 0.9, 0), (0.6, 20, 0.95, 0.01)] * 8
    logits = torch.randn(len(row_params), 201088) * logit_std
    *inputs, out = make_sampling_inputs(row_params)
    expected = map_tensors(out, torch.clone)
    REFERENCE_BACKEND.sample_tokens(logits, *inputs, expected)
    run_on_gpu(backend.sample_tokens, logits, *inputs, out)
    assert torch.equal(out.tokens, expected.tokens)
    torch.testing.assert_close(out[1:], expected[1:], atol=1e-3, rtol=0)

import dataclasses

import pytest
import torch

from kvbaton.kernels.attention_metadata import (
    QUERY_TILE_TOKENS,
    build_query_tiles,
    count_max_query_tiles,
)
from kvbaton.kernels.dtypes import FLOAT8
from support.kernels import INVALID_BLOCK, RandomSequences, assert_close, run_attention


@pytest.fixture
def compute_attention(run_kernel, backend):
    def compute(sequences, metadata, sinks=None):
        queries = sequences.get_queries(metadata)
        kv_cache, layer, scale = sequences.kv_cache, sequences.layer, queries.shape[2] ** -0.5
        return run_kernel(run_attention, backend, queries, kv_cache, layer, metadata, scale, sinks)

    return compute


@pytest.fixture
def assert_matches_reference(compute_attention):
    def check(sequences, metadata, sinks=None):
        expected = compute_reference(sequences, metadata, sinks)
        assert_close(compute_attention(sequences, metadata, sinks), expected, sequences.dtype)

    return check


def compute_reference(sequences, metadata, sinks=None):
    queries = sequences.get_queries(metadata).double()
    output, window = torch.zeros_like(queries), sequences.spec.window_tokens
    tokens = zip(metadata.sequence_slots, metadata.positions.tolist(), strict=True)
    for index, (slot, position) in enumerate(tokens):
        if slot:
            key_positions = range(max(0, position - window + 1) if window else 0, position + 1)
            kv = sequences.read_kv(slot, key_positions)
            keys, values = kv.repeat_interleave(queries.shape[1] // kv.shape[2], dim=2)
            scores = (keys * queries[index]).sum(2) * queries.shape[2] ** -0.5
            if sinks is not None:
                scores = torch.cat([scores, sinks[None]])
            output[index] = (scores.softmax(0)[: len(key_positions), :, None] * values).sum(0)
    return output.flatten(1)


@pytest.mark.parametrize(
    "shape",
    [
        {"num_heads": 3, "num_kv_heads": 1, "head_dim": 80, "block_size": 1},
        {"num_heads": 14, "num_kv_heads": 2, "head_dim": 16, "block_size": 1024},
        {"num_heads": 1, "num_kv_heads": 1, "head_dim": 256, "block_size": 6},
        {"num_heads": 2, "num_kv_heads": 1, "head_dim": 128, "kv_dtype": FLOAT8},
        {"num_heads": 2, "num_kv_heads": 1, "head_dim": 64, "kv_dtype": torch.float16, "window": 5},
    ],
    ids=lambda shape: "-".join(map(str, shape.values())),
)
def test_mixed_batch_with_padding_ignores_nan_in_unused_cache_entries(
    assert_matches_reference, dtype, shape
):
    sequences = RandomSequences([1, 16, 17, 15], dtype=dtype, **shape)
    decode_tokens, chunks = [(1, 0), (0, 0), (2, 15), (3, 16)], [(3, 9, 16), (4, 0, 15)]
    metadata = sequences.build_metadata(decode_tokens, chunks, padding=2, extra_capacity=1)
    assert_matches_reference(sequences, metadata)


@pytest.mark.parametrize("window", [None, 1, 290])
def test_long_sequences_with_sinks_never_read_outside_their_window(
    assert_matches_reference, dtype, window
):
    sequences = RandomSequences([450, 300], num_heads=2, num_kv_heads=1, window=window, dtype=dtype)
    chunk_start = 310 if dtype == torch.float16 else 430
    metadata = sequences.build_metadata([(2, 299)], [(1, chunk_start, 450)])
    for slot, position in [(2, 299), (1, chunk_start)] if window else []:
        window_start = position - window + 1
        nan_kv = torch.full((2, window_start, 1, 16), torch.nan)
        sequences.write_kv(slot, range(window_start), nan_kv)
        metadata.block_tables[1, slot, : window_start // 16] = INVALID_BLOCK
    assert_matches_reference(sequences, metadata, sinks=torch.tensor([3.0, -1.0]).to(dtype))


@pytest.mark.parametrize("window", [None, 70])
def test_prompt_longer_than_a_query_tile_is_causal(assert_matches_reference, window):
    sequences = RandomSequences(
        [270], num_heads=1, num_kv_heads=1, window=window, dtype=torch.float16
    )
    assert_matches_reference(sequences, sequences.build_metadata(chunks=[(1, 0, 270)]))


def test_nan_in_one_sequence_does_not_affect_others(compute_attention):
    sequences = RandomSequences([20, 18, 9, 9], num_kv_heads=1)
    metadata = sequences.build_metadata([(1, 19), (2, 17)], [(3, 5, 9), (4, 5, 9)], padding=1)
    expected = compute_reference(sequences, metadata)
    for slot in (1, 3):
        sequences.write_kv(slot, [2], torch.full((2, 1, 1, 16), torch.nan))
    output = compute_attention(sequences, metadata)
    is_corrupted = (metadata.sequence_slots == 1) | (metadata.sequence_slots == 3)
    assert output[is_corrupted].isnan().all()
    assert_close(output[~is_corrupted], expected[~is_corrupted], torch.float32)


def test_sequences_with_nested_shared_prefixes_attend_to_their_own_keys(assert_matches_reference):
    prefixes = {2: (1, 400), 4: (1, 144), 5: (1, 144), 6: (4, 160), 7: (1, 144), 8: (1, 32)}
    lengths = [420, 401, 140, 170, 145, 165, 150, 40]
    sequences = RandomSequences(
        lengths, num_heads=20, num_kv_heads=1, shared_prefixes=prefixes, dtype=torch.float16
    )
    decode_tokens = [(slot, lengths[slot - 1] - 1) for slot in (4, 1, 3, 5, 8, 2, 7, 6)]
    decode_tokens.insert(3, (0, 0))
    assert_matches_reference(sequences, sequences.build_metadata(decode_tokens))


def test_consecutive_tokens_of_one_sequence_can_be_decode_tokens(assert_matches_reference):
    sequences = RandomSequences([150], num_kv_heads=1, dtype=torch.float16)
    decode_tokens = [(1, position) for position in range(141, 147)]
    assert_matches_reference(sequences, sequences.build_metadata(decode_tokens))


def test_decode_plan_reads_a_shared_prefix_once_and_splits_long_sequences(run_kernel, target):
    if target == "cpu":
        pytest.skip("only the Triton backend has a decode plan")
    from kvbaton.kernels.triton_backend.decode_plan import build_decode_plan

    sequences = RandomSequences(
        [300, 290, 2000, 270], num_kv_heads=1, shared_prefixes={2: (1, 256), 4: (1, 256)}
    )
    metadata = sequences.build_metadata([(1, 299), (2, 289), (3, 1999), (4, 269)])
    # The planner reads no KV, and the number of KV heads sets its target number of work items.
    spec = dataclasses.replace(sequences.spec, kv_heads=range(64))
    plan = run_kernel(build_decode_plan, metadata, spec, sequences.layer.group, range(4), 4)
    _, num_tokens, kv_start, kv_end, *_ = plan.work_items[: plan.num_work_items.item()].T
    num_keys = kv_end - kv_start
    assert num_keys[num_tokens == 3].sum() == 256
    assert num_keys.sum() == 256 + 44 + 34 + 2000 + 14
    assert num_keys.max() <= 320


@pytest.mark.parametrize("deterministic", [True])
@pytest.mark.parametrize("window", [None, 37])
def test_deterministic_output_is_bitwise_independent_of_chunking_and_batching(
    compute_attention, dtype, window
):
    sequences = RandomSequences([80, 30], num_heads=3, num_kv_heads=1, window=window, dtype=dtype)
    sinks = torch.randn(3).to(dtype)
    prefill = sequences.build_metadata(chunks=[(1, 50, 80)])
    decode = sequences.build_metadata([(1, 79)])
    mixed = sequences.build_metadata([(2, 29), (1, 70)], [(1, 61, 70)], padding=1, extra_capacity=2)

    prefill_output = compute_attention(sequences, prefill, sinks)
    assert_close(prefill_output, compute_reference(sequences, prefill, sinks), dtype)
    assert torch.equal(compute_attention(sequences, decode, sinks)[0], prefill_output[29])
    mixed_output = compute_attention(sequences, mixed, sinks)
    assert torch.equal(mixed_output[1], prefill_output[20])
    assert torch.equal(mixed_output[2:11], prefill_output[11:20])


@pytest.mark.parametrize("lengths", [[], [1], [128], [129, 1, 257], [1] * 9])
@pytest.mark.parametrize("padding", [0, 1, 130])
def test_query_tiles_cover_each_non_decode_token_once_within_chunk_boundaries(lengths, padding):
    chunk_ids = [index for index, length in enumerate([*lengths, padding]) for _ in range(length)]
    max_tiles = count_max_query_tiles(3 + len(chunk_ids), len(lengths))
    tiles = build_query_tiles(3, lengths, 3 + len(chunk_ids), max_tiles)
    assert len(tiles) == max_tiles
    tile_ranges = [range(first - 3, first - 3 + count) for first, count in tiles]
    assert sorted(index for tile in tile_ranges for index in tile) == list(range(len(chunk_ids)))
    assert all(len({chunk_ids[index] for index in tile}) <= 1 for tile in tile_ranges)
    assert tiles[:, 1].max() <= QUERY_TILE_TOKENS

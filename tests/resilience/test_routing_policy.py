"""Worker selection by prefix cache hits and load."""

import random

import pytest

from kvbaton.router.dispatch.routing_policy import (
    compute_local_prefill_limit,
    select_ctx_worker,
    select_from_sample,
    select_gen_worker,
)
from kvbaton.router.dispatch.worker_load import HashedPrompt, WorkerLoad

TOKEN_IDS = list(range(161))
PROMPT = HashedPrompt(TOKEN_IDS, b"root")


def make_worker(cached_tokens=0, block_size_tokens=16, **overrides):
    worker = WorkerLoad(block_size_tokens, 8, 100, **{"free_tokens": 10_000, **overrides})
    num_cached_blocks = cached_tokens // block_size_tokens
    worker.cached_hashes.update(PROMPT.get_block_hashes(block_size_tokens)[:num_cached_blocks])
    return worker


@pytest.mark.parametrize("block_size_tokens", [16, 32])
@pytest.mark.parametrize("cached_tokens", [0, 32, 96, 160])
def test_uncached_count_excludes_cached_blocks_and_the_last_token(block_size_tokens, cached_tokens):
    worker = make_worker(cached_tokens, block_size_tokens)
    assert worker.count_uncached_tokens(PROMPT) == 160 - cached_tokens


def test_prefix_hit_ends_at_the_first_differing_block():
    worker = make_worker(160)
    diverging_token_ids = [*TOKEN_IDS[:40], 999, *TOKEN_IDS[41:]]
    assert worker.count_uncached_tokens(HashedPrompt(diverging_token_ids, b"root")) == 128
    assert worker.count_uncached_tokens(HashedPrompt(TOKEN_IDS, b"another salt")) == 160
    assert worker.count_uncached_tokens(HashedPrompt([7], b"root")) == 0


def test_pending_prefix_is_a_hit_until_its_last_reference_is_removed():
    worker = make_worker()
    worker.add_pending_blocks(PROMPT)
    worker.add_pending_blocks(PROMPT)
    worker.remove_pending_blocks(PROMPT)
    assert worker.count_uncached_tokens(PROMPT) == 0
    worker.remove_pending_blocks(PROMPT)
    assert (worker.count_uncached_tokens(PROMPT), worker.pending_hashes) == (160, {})


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"cached_tokens": 160, "num_sequences": 3}, {}),
        ({"num_sequences": 1}, {"num_sequences": 2}),
        ({"num_sequences": 1}, {"num_reported_sequences": 5}),
        ({}, {"cached_tokens": 16, "num_sequences": 7}),
        ({}, {"cached_tokens": 160, "backlog_tokens": 1000}),
        ({"num_sequences": 7}, {"cached_tokens": 160, "num_sequences": 8}),
        ({"num_sequences": 7}, {"num_sequences": 1, "free_tokens": 200, "unadmitted_tokens": 41}),
    ],
)
def test_gen_worker_is_selected_by_cache_hits_load_and_capacity(better, worse):
    better, worse = make_worker(**better), make_worker(**worse)
    assert select_gen_worker(PROMPT, [worse, better]) is better
    assert select_gen_worker(PROMPT, [better, worse]) is better


@pytest.mark.parametrize(
    ("num_sequences", "num_other_sequences", "free_tokens", "expect_cache_hit"),
    [(16, 0, 9999, True), (17, 0, 9999, False), (200, 100, 9999, True), (99, 1, 0, True)],
)
def test_hot_prefix_is_routed_elsewhere_once_its_worker_is_overloaded(
    num_sequences, num_other_sequences, free_tokens, expect_cache_hit
):
    prompt = HashedPrompt(list(range(8193)), b"root")
    cached_worker = WorkerLoad(16, 1024, 100, 9999, num_sequences=num_sequences)
    cached_worker.cached_hashes.update(prompt.get_block_hashes(16))
    other_worker = WorkerLoad(16, 1024, 100, free_tokens, num_sequences=num_other_sequences)
    expected = cached_worker if expect_cache_hit else other_worker
    assert select_gen_worker(prompt, [cached_worker, other_worker]) is expected


def test_full_worker_is_skipped_and_idle_worker_accepts_any_request():
    prompt = HashedPrompt(TOKEN_IDS, b"root", num_sequences=100)
    assert select_gen_worker(prompt, [make_worker(num_sequences=8)]) is None
    assert select_gen_worker(prompt, [nearly_full := make_worker(num_sequences=7)]) is nearly_full
    assert select_gen_worker(prompt, [idle := make_worker(free_tokens=0)]) is idle
    assert select_gen_worker(prompt, []) is select_ctx_worker(prompt, []) is None


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"cached_tokens": 160, "backlog_tokens": 100}, {}),
        ({}, {"cached_tokens": 32, "backlog_tokens": 100}),
        ({"backlog_tokens": 199}, {"cached_tokens": 160, "backlog_tokens": 200}),
    ],
)
def test_ctx_worker_with_capacity_and_earliest_finish_is_selected(better, worse):
    better, worse = make_worker(**better), make_worker(**worse)
    assert select_ctx_worker(PROMPT, [worse, better]) is better
    assert select_ctx_worker(PROMPT, [better, worse]) is better


@pytest.mark.parametrize(
    ("gen", "ctx", "expected_limit"),
    [
        ({"prefill_tokens_per_s": 0}, {}, 500),
        ({}, {}, 0),
        ({}, {"transfer_tail_s": 0.125}, 128),
        ({}, {"transfer_tail_s": 60}, 500),
        ({}, {"backlog_tokens": 300}, 300),
        ({"backlog_tokens": 300}, {"transfer_tail_s": 0.125}, 0),
        ({"prefill_tokens_per_s": 4096}, {}, 500),
    ],
)
def test_local_prefill_limit_is_the_capped_break_even_length(gen, ctx, expected_limit):
    gen = make_worker(**{"prefill_tokens_per_s": 512} | gen)
    ctx = make_worker(prefill_tokens_per_s=1024, **ctx)
    assert compute_local_prefill_limit(gen, ctx, 500) == expected_limit
    assert compute_local_prefill_limit(gen, ctx, 0) == 0


@pytest.mark.parametrize("policy", [select_gen_worker, select_ctx_worker])
@pytest.mark.parametrize("common_cached_tokens", [0, 32])
def test_sampling_finds_the_longest_prefix_hit_among_a_thousand_workers(
    policy, common_cached_tokens
):
    workers, rng = [make_worker(common_cached_tokens) for _ in range(1000)], random.Random(0)
    workers[123] = make_worker(96)
    assert select_from_sample(policy, PROMPT, workers, rng) is workers[123]
    workers[456].add_pending_blocks(PROMPT)
    assert select_from_sample(policy, PROMPT, workers, rng) is workers[456]


def test_sampling_fills_a_thousand_workers_evenly_and_completely():
    workers = [make_worker() for _ in range(1000)]
    prompt, rng = HashedPrompt([7], b"root"), random.Random(0)
    for num_requests in range(1, 8500):
        if worker := select_from_sample(select_gen_worker, prompt, workers, rng):
            worker.num_sequences += 1
        if num_requests == 4000:
            assert {worker.num_sequences for worker in workers} <= {3, 4, 5}
    assert {worker.num_sequences for worker in workers} == {8}

"""Chunk sizing on a simulated device with a linear cost model."""

import pytest

from kvbaton.engine.prefill_budget import PrefillBudget

TOKEN_COST_S = 1e-4


def make_converged_budget(itl_limit_s, decode_step_s):
    budget = PrefillBudget(itl_limit_s)
    for _ in range(50):
        budget.record_step(0, 1, decode_step_s)
        chunk_tokens = budget.get_chunk_tokens()
        budget.record_step(chunk_tokens, 1, decode_step_s + chunk_tokens * TOKEN_COST_S)
    return budget


@pytest.mark.parametrize(
    ("itl_limit_s", "decode_step_s", "effective_limit_s"),
    [(0.05, 0.01, 0.05), (0.2, 0.01, 0.2), (None, 0.01, 0.04), (0.017, 0.01, 0.017)],
)
def test_step_time_converges_just_below_the_itl_limit(
    itl_limit_s, decode_step_s, effective_limit_s
):
    chunk_tokens = make_converged_budget(itl_limit_s, decode_step_s).get_chunk_tokens()
    step_s = decode_step_s + chunk_tokens * TOKEN_COST_S
    assert 0.8 * effective_limit_s < step_s < 0.9 * effective_limit_s


def test_prefill_progresses_when_decode_alone_exceeds_the_itl_limit():
    assert 0 < make_converged_budget(0.001, decode_step_s=0.01).get_chunk_tokens() <= 16


@pytest.mark.parametrize("batch_sizes", [[1], [1, 400], [400, 1]])
def test_chunk_size_tracks_the_batch_size_under_a_permanent_backlog(batch_sizes):
    budget = PrefillBudget(None)
    for batch_size in batch_sizes:
        decode_step_s, chunk_sizes = 0.01 + batch_size * TOKEN_COST_S, []
        for _ in range(100):
            chunk_sizes.append(size := budget.get_chunk_tokens())
            budget.record_step(size, batch_size, decode_step_s + size * TOKEN_COST_S)
        assert all(2.5 < 1 + size * TOKEN_COST_S / decode_step_s < 4 for size in chunk_sizes[50:])


def test_prefill_progresses_when_beams_run_in_every_other_step():
    budget, chunk_sizes = PrefillBudget(None), []
    for batch_size in [1, 129] * 50:
        chunk_sizes.append(size := budget.get_chunk_tokens())
        budget.record_step(size, batch_size, 0.01 + (batch_size + size) * TOKEN_COST_S)
    assert all(chunk_sizes[50:])

import math

import pytest

from kvbaton.engine.sampling.metadata import LogprobsRequest, SamplerParams
from support.checkpoints import get_tiny_checkpoint
from support.oracle import compute_logprobs
from support.runner_driver import (
    DEVICES,
    GREEDY,
    RunnerDriver,
    load_executor,
    make_edits,
    make_mask,
    make_random_prompt,
)

PROMPT = make_random_prompt(9)
BAN_EDIT = (-math.inf, 1.0, 0.0)


@pytest.fixture(scope="module", params=DEVICES)
def driver(request):
    return RunnerDriver(load_executor(get_tiny_checkpoint(), device=request.param))


@pytest.fixture(scope="module")
def reference():
    """The raw logprobs of the token after PROMPT, from transformers."""
    return compute_logprobs(get_tiny_checkpoint(), PROMPT)[-1]


def sample_batch(driver, params=GREEDY, batch_size=3, **metadata_fields):
    """Run one decode step in which every row has the same logits."""
    return driver.decode(driver.prefill([PROMPT] * batch_size), 1, params, **metadata_fields)[0]


def assert_logprobs_match(entry, token, expected_logprobs, num_top):
    values, tokens = expected_logprobs.topk(min(num_top, expected_logprobs.isfinite().sum()))
    assert entry.logprob == pytest.approx(expected_logprobs[token].item(), abs=1e-3)
    assert [token for token, _ in entry.top] == tokens.tolist()
    assert [value for _, value in entry.top] == pytest.approx(values.tolist(), abs=1e-3)


def test_edits_apply_in_order_and_only_to_their_row(driver, reference):
    sample_batch(driver)
    unedited = driver.runner.logits[0].tolist()
    best, second, worst = *reference.topk(2).indices.tolist(), int(reference.argmin())
    edits = make_edits({best: (1.0, 2.0, -9.0), worst: (0.5, 3.0, 0.25)})
    output = sample_batch(driver, edits={2: edits, 0: make_edits({})})
    assert output.tokens == [[best], [best], [second]]
    expected = [(unedited[best] + 1) / 2 - 9, (unedited[worst] + 0.5) * 3 + 0.25]
    assert driver.runner.logits[2, [best, worst]].tolist() == pytest.approx(expected, abs=1e-3)


def test_mask_restricts_sampling_to_its_tokens(driver, reference):
    allowed = [7, 31, 32, 319]
    masks = {1: make_mask(allowed), 2: make_mask([]), 3: make_mask([40], vocab_size=64)}
    output = sample_batch(driver, batch_size=4, masks=masks)
    best_allowed = allowed[reference[allowed].argmax()]
    assert output.tokens == [[reference.argmax()], [best_allowed], [], [40]]


def test_raw_logprobs_ignore_edits_and_temperature(driver, reference):
    requests = {2: LogprobsRequest(4, is_raw=True), 0: LogprobsRequest(0, is_raw=True)}
    edits = {2: make_edits({int(reference.argmax()): BAN_EDIT})}
    params = SamplerParams(0.5, 3, 1.0, 0.0, 1)
    output = sample_batch(driver, params, logprobs=requests, edits=edits)
    assert output.logprobs.keys() == requests.keys()
    for row, (num_top, _) in requests.items():
        assert_logprobs_match(output.logprobs[row][0], output.tokens[row][0], reference, num_top)


@pytest.mark.parametrize("top_k", [0, 3])
def test_processed_logprobs_describe_the_sampled_distribution(driver, reference, top_k):
    edited = reference.clone()
    edited[reference.argmax()] = -math.inf
    if top_k:
        edited[edited < edited.topk(top_k).values[-1]] = -math.inf
    expected = (edited / 0.6).log_softmax(0)
    requests = {row: LogprobsRequest(count, is_raw=False) for row, count in enumerate([5, 0, 2])}
    edits = dict.fromkeys(requests, make_edits({int(reference.argmax()): BAN_EDIT}))
    params = SamplerParams(0.6, top_k, 1.0, 0.0, 1)
    output = sample_batch(driver, params, logprobs=requests, edits=edits)
    for row, (num_top, _) in requests.items():
        assert_logprobs_match(output.logprobs[row][0], output.tokens[row][0], expected, num_top)


def test_greedy_sampling_returns_raw_logprobs(driver, reference):
    requests = {1: LogprobsRequest(2, is_raw=False)}
    output = sample_batch(driver, logprobs=requests, masks={1: make_mask([9])})
    assert_logprobs_match(output.logprobs[1][0], 9, reference, 2)


def test_beam_candidates_have_edited_scores_and_exclude_masked_tokens(driver, reference):
    best, second = reference.topk(2).indices.tolist()
    output = sample_batch(
        driver,
        num_beam_candidates={1: 2, 2: 4},
        edits={2: make_edits({best: (0.0, 100.0, 0.0)})},
        masks={2: make_mask([best, second])},
        logprobs={2: LogprobsRequest(1, is_raw=True)},
    )
    high, low = reference[best].item(), reference[second].item()
    expected = {
        1: [(best, high, high), (second, low, low)],
        2: [(second, low, low), (best, 100 * high, high)],
    }
    assert output.beam_candidates == {
        row: [pytest.approx(candidate, abs=0.01) for candidate in candidates]
        for row, candidates in expected.items()
    }
    assert_logprobs_match(output.logprobs[2][0], second, reference, 1)


def test_noise_depends_on_the_seed_and_not_on_the_batch_index(driver):
    def sample_last_row(seed, batch_size):
        step = driver.prefill([PROMPT] * batch_size, max_tokens=8)
        outputs = driver.decode(step, 8, SamplerParams(2.0, 0, 1.0, 0.0, seed))
        return [output.tokens[-1] for output in outputs]

    assert sample_last_row(2**64 - 1, 1) == sample_last_row(-1, 5) != sample_last_row(5, 1)

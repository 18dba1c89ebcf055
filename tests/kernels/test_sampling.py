import math

import numpy as np
import pytest
import torch

from kvbaton.kernels.noise import generate_exponential_noise
from kvbaton.kernels.torch_backend.backend import TorchBackend
from support.kernels import make_sampling_inputs

VOCAB_SIZE = 4500
# Temperature, top-k, top-p and min-p.
ROW_PARAMS = [
    (0.7, 0, 1, 0),
    (1.0, 1, 1, 0),
    (1.3, 40, 1, 0),
    (1.0, 3000, 1, 0),
    (0.7, 0, 0.9, 0),
    (1.0, 0, 1e-6, 0),
    (2.0, 0, 1, 0.05),
    (0.6, 20, 0.95, 0),
    (1.5, 300, 0.8, 0.1),
    (1.0, VOCAB_SIZE + 1, 0.6, 0.02),
]


@pytest.fixture
def sample_tokens(run_kernel, backend):
    def sample(logits, row_params, seeds=None):
        *inputs, out = make_sampling_inputs(row_params, seeds)
        run_kernel(backend.sample_tokens, logits, *inputs, out)
        return out

    return sample


def apply_reference_filters(logits, temperature, top_k, top_p, min_p):
    """Return scaled logits, with -inf for dropped tokens. A tie with a kept token is kept."""
    scaled = logits.double() / temperature
    descending = scaled.sort(descending=True).values
    if top_k:
        descending = descending[descending >= descending[:top_k][-1]]
    probs = descending.softmax(0)
    kept = descending[(probs.cumsum(0) - probs < top_p) & (probs >= min_p * probs[0])]
    return scaled.masked_fill(scaled < kept[-1], -torch.inf)


@pytest.mark.parametrize("distribution", ["peaked", "flat with ties and masked tokens"])
def test_filters_and_sampled_tokens_match_the_reference(sample_tokens, distribution):
    logits = torch.randn(len(ROW_PARAMS), VOCAB_SIZE) * 3
    if distribution != "peaked":
        logits = (logits / 8).bfloat16().float().masked_fill(logits.roll(1, 1) > 2, -torch.inf)
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(ROW_PARAMS) + 1,))
    out = sample_tokens(logits, ROW_PARAMS, seeds)
    for row, params in enumerate(ROW_PARAMS):
        expected = apply_reference_filters(logits[row], *params).log_softmax(0)
        noise = generate_exponential_noise(seeds[row + 1].item(), row, np.arange(VOCAB_SIZE))
        assert out.tokens[row] == (expected - torch.from_numpy(noise).log()).argmax()
        assert out.logprobs[row].item() == pytest.approx(expected[out.tokens[row]].item(), abs=1e-4)
        assert out.cutoffs[row] == (logits[row][expected.isfinite()].min() if row else -torch.inf)


def test_filters_keep_the_same_tokens_as_transformers():
    from transformers.generation import logits_process as warpers

    logits = torch.randn(len(ROW_PARAMS), VOCAB_SIZE) * 3
    *inputs, out = make_sampling_inputs(ROW_PARAMS)
    TorchBackend().sample_tokens(logits, *inputs, out)
    for row, (temperature, top_k, top_p, min_p) in enumerate(ROW_PARAMS):
        scores = logits[row : row + 1] / temperature
        scores = warpers.TopKLogitsWarper(top_k or VOCAB_SIZE)(None, scores)
        scores = warpers.TopPLogitsWarper(top_p)(None, scores)
        scores = warpers.MinPLogitsWarper(min_p)(None, scores)
        assert torch.equal(logits[row] >= out.cutoffs[row], scores[0].isfinite())


def test_greedy_selects_the_lowest_tied_token_with_logprob_zero(sample_tokens):
    logits = torch.randn(2, VOCAB_SIZE)
    logits[0, [4400, 77, 78]] = logits[1, [4499, 4200]] = 9
    out = sample_tokens(logits, [(0, 0, 1, 0), (0, 2, 0.1, 0.5)])
    assert out.tokens.tolist() == [77, 4200]
    assert not out.logprobs.any()
    assert out.cutoffs.tolist() == [-math.inf] * 2


@pytest.mark.parametrize("row_params", [(0, 0, 1, 0), (1, 0, 1, 0), (1, 5, 0.9, 0.1)])
def test_non_finite_rows_and_padding_get_no_token(run_kernel, backend, row_params):
    logits = torch.randn(5, VOCAB_SIZE)
    logits[0, 4300] = torch.nan
    logits[1, 5] = torch.inf
    logits[2] = logits[4] = -torch.inf
    logits[4, 4321] = -50
    params, slots, positions, out = make_sampling_inputs([row_params] * 5)
    slots[3] = 0
    run_kernel(backend.sample_tokens, logits, params, slots, positions, out)
    assert out.tokens.tolist() == [-1, -1, -1, -1, 4321]
    assert out.logprobs.tolist() == [0] * 5


@pytest.mark.parametrize("filters", [(0, 1, 0), (5, 1, 0), (0, 0.9, 0), (0, 1, 0.1)])
def test_extreme_temperatures_do_not_overflow(sample_tokens, filters):
    logits = torch.tensor([[-3e38, 50.0, 49.0, -torch.inf, -torch.inf, -torch.inf]] * 3)
    logits[2, 0] = -torch.inf
    out = sample_tokens(logits, [(1e-42, *filters), (1e-7, *filters), (3e38, *filters)])
    assert out.tokens.tolist() in ([1, 1, 1], [1, 1, 2])
    assert out.logprobs.tolist() == pytest.approx([0, 0, math.log(0.5)], abs=1e-6)


def assert_passes_chi_squared_test(counts, probs):
    expected = probs * counts.sum()
    statistic, degrees_of_freedom = ((counts - expected) ** 2 / expected).sum(), counts.size - 1
    assert abs(statistic - degrees_of_freedom) < 4 * math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_consecutive_seeds_and_positions_sample_independently_from_the_distribution(varied):
    probs, token_ids = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.04]), np.arange(6)
    counters = [(index, 5) if varied == "seed" else (5, index) for index in range(8000)]
    samples = np.array(
        [(probs / generate_exponential_noise(*counter, token_ids)).argmax() for counter in counters]
    )
    pair_counts = np.bincount(samples[0::2] * 6 + samples[1::2], minlength=36)
    assert_passes_chi_squared_test(pair_counts, np.outer(probs, probs).ravel())


def test_noise_is_exponential_down_to_the_probabilities_of_a_large_vocabulary():
    token_ids = np.arange(200_000)
    noise = np.stack([generate_exponential_noise(1, position, token_ids) for position in range(40)])
    edges = np.array([0, *10.0 ** np.arange(-6, 0), 0.5, 1, 2, 4, 8, np.inf])
    assert_passes_chi_squared_test(np.histogram(noise, edges)[0], -np.diff(np.exp(-edges)))
    assert len(np.unique(noise.min(axis=1))) == len(noise)
    bins = (np.exp(-noise[:4].astype(float)) * 16).astype(int)
    for first, second in [(bins[:, 0::2], bins[:, 1::2]), (bins[0::2], bins[1::2])]:
        pair_counts = np.bincount((first * 16 + second).ravel())
        assert_passes_chi_squared_test(pair_counts, np.full(256, 1 / 256))

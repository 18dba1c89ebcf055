import pytest
import torch

from kvbaton.models.hub import resolve_model
from kvbaton.models.tokenizer import load_tokenizer
from support import oracle
from support.checkpoints import CHECKPOINT_PRESETS, SMOLLM, WINDOW_TOKENS, get_tiny_checkpoint
from support.runner_driver import DEVICES, RunnerDriver, load_executor, make_random_prompt

PROMPTS = [make_random_prompt(length) for length in (1, 15, 16, 17, WINDOW_TOKENS, 130)]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# Each variant is a checkpoint preset and its config overrides.
VARIANTS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "wide heads": ("llama", {"head_dim": 24, "num_key_value_heads": 1}),
    "llama3, rope_scaling": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE}),
    "llama3, rope_parameters": ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "yarn": ("qwen3", {"rope_scaling": YARN_ROPE}),
    "no window": ("mistral", {"sliding_window": None}),
    "unused window": ("qwen2", {"sliding_window": 8, "max_window_layers": 0}),
    "three groups": (
        "qwen2",
        {
            "num_hidden_layers": 3,
            "use_sliding_window": True,
            "sliding_window": 8,
            "max_window_layers": 2,
        },
    ),
    "a dense layer": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
}


def compute_reference_logprobs(checkpoint, prompt, dtype=torch.float32):
    """Return the logprob of each token of `prompt` after the first."""
    return oracle.compute_logprobs(checkpoint, prompt, dtype)[range(len(prompt) - 1), prompt[1:]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", CHECKPOINT_PRESETS)
def test_batched_and_chunked_greedy_tokens_match_transformers(preset, device):
    checkpoint = get_tiny_checkpoint(preset)
    driver = RunnerDriver(load_executor(checkpoint, device=device))
    outputs = driver.generate(PROMPTS, 10, chunk_tokens=27)
    assert outputs == [oracle.generate_greedy(checkpoint, prompt, 10) for prompt in PROMPTS]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_of_a_long_prompt_match_transformers(variant):
    preset, overrides = VARIANTS[variant]
    checkpoint, prompt = get_tiny_checkpoint(preset, **overrides), make_random_prompt(300)
    logprobs = RunnerDriver(load_executor(checkpoint)).compute_prompt_logprobs(prompt)
    expected = compute_reference_logprobs(checkpoint, prompt)
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("block_size_tokens", [1, 7, 256])
def test_block_size_does_not_change_the_tokens(block_size_tokens):
    checkpoint = get_tiny_checkpoint("gpt_oss")
    driver = RunnerDriver(load_executor(checkpoint, block_size_tokens=block_size_tokens))
    outputs = driver.generate(PROMPTS, 10)
    assert outputs == [oracle.generate_greedy(checkpoint, prompt, 10) for prompt in PROMPTS]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["llama", "qwen3", "gpt_oss_mxfp4"])
def test_bfloat16_error_is_comparable_to_that_of_transformers(preset, device):
    checkpoint, prompt = get_tiny_checkpoint(preset), make_random_prompt(400)
    float32_logprobs = compute_reference_logprobs(checkpoint, prompt)
    reference_logprobs = compute_reference_logprobs(checkpoint, prompt, torch.bfloat16)
    reference_error = (reference_logprobs - float32_logprobs).abs().mean()
    driver = RunnerDriver(load_executor(checkpoint, dtype="bfloat16", device=device))
    error = (driver.compute_prompt_logprobs(prompt) - float32_logprobs).abs().mean()
    assert 0 < error < 1.2 * reference_error


def test_smollm_matches_transformers_in_float32():
    checkpoint = resolve_model(SMOLLM, weights=True)
    prompt = load_tokenizer(checkpoint).encode("The three largest cities of France are").ids
    driver = RunnerDriver(load_executor(checkpoint, dtype="float32", buffer_size_gb=0.03))
    outputs = driver.generate([prompt], 8, chunk_tokens=4)
    assert outputs == [oracle.generate_greedy(checkpoint, prompt, 8)]

"""Limits, weight updates and sleep on a single rank."""

import psutil
import pytest
import torch
from safetensors.torch import load_file

from kvbaton.core.errors import CheckpointError, SettingsError
from kvbaton.models.weights import EMBEDDING_WEIGHT, LM_HEAD_WEIGHT
from support.checkpoints import get_tiny_checkpoint
from support.oracle import generate_greedy
from support.runner_driver import DEVICES, RunnerDriver, load_executor, make_random_prompt

PROMPT = make_random_prompt(40)


def generate(driver):
    return driver.generate([PROMPT], 6)[0]


def test_max_model_len_is_bounded_by_the_model_and_the_kv_cache(caplog):
    large = load_executor(get_tiny_checkpoint(), max_model_len=None)
    assert (large.limits.max_model_len, caplog.text) == (2048, "")
    # Two groups of one layer each: a block is 4 KiB.
    small = load_executor(get_tiny_checkpoint("gpt_oss"), buffer_size_gb=8 * 4096 / 2**30)
    assert (small.kv_cache.num_blocks, small.limits.max_model_len) == (8, 48)
    assert "max_model_len is 48" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"max_model_len": None}, {"max_step_tokens": 600}])
def test_unchunked_step_fits_a_whole_prompt_and_all_decode_tokens(settings):
    limits = load_executor(get_tiny_checkpoint(), enable_chunked_prefill=False, **settings).limits
    assert limits.max_model_len == (2048 if "max_model_len" in settings else 512)
    assert limits.max_step_tokens >= limits.max_model_len + limits.max_running_sequences


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 4096}, "max_model_len 4096"),
        ({"buffer_size_gb": 1e-6}, "buffer_size_gb"),
        ({"enable_chunked_prefill": False, "max_step_tokens": 100}, "max_step_tokens"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
    ],
)
def test_infeasible_settings_are_rejected_by_name(settings, message):
    with pytest.raises(SettingsError, match=message):
        load_executor(get_tiny_checkpoint(), **settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["llama", "gpt_oss_mxfp4"])
def test_in_place_update_matches_a_fresh_load(device, preset):
    executor = load_executor(get_tiny_checkpoint(preset), device=device)
    driver, new_checkpoint = RunnerDriver(executor), get_tiny_checkpoint(preset, 1)
    old_tokens = generate(driver)
    executor.update_weights(new_checkpoint, version=3)
    assert old_tokens != generate(driver) == generate_greedy(new_checkpoint, PROMPT, 6)
    updated = executor.model.weights_version
    assert updated.version == 3
    assert updated.fingerprint == load_executor(new_checkpoint).model.weights_version.fingerprint


@pytest.mark.parametrize("preset", ["mixtral", "gpt_oss", "gpt_oss_mxfp4"])
def test_exported_weights_match_the_checkpoint_and_update_a_peer(preset):
    source = load_executor(get_tiny_checkpoint(preset, 1))
    target = load_executor(get_tiny_checkpoint(preset))
    stored = load_file(get_tiny_checkpoint(preset, 1) / "model.safetensors")
    exported = dict(source.export_weights())
    assert all(tensor.equal(stored.pop(name)) for name, tensor in exported.items())
    target.update_weights(exported, version=0)
    assert (target.model.weights_version, stored) == (source.model.weights_version, {})


def test_embedding_update_changes_a_tied_lm_head():
    driver = RunnerDriver(load_executor(get_tiny_checkpoint(tie_word_embeddings=True)))
    embedding = driver.executor.gather_weight(EMBEDDING_WEIGHT)
    top_token = generate(driver)[0]
    unused_token = next(token for token in range(320) if token not in (*PROMPT, top_token))
    embedding[unused_token] = 2 * embedding[top_token]
    driver.executor.update_weights({EMBEDDING_WEIGHT: embedding}, version=1)
    assert generate(driver)[0] == unused_token


def test_tied_lm_head_must_equal_the_embedding_in_the_same_update():
    executor = load_executor(get_tiny_checkpoint(tie_word_embeddings=True))
    embedding = {EMBEDDING_WEIGHT: torch.ones(320, 64)}
    lm_head = {LM_HEAD_WEIGHT: torch.zeros(320, 64)}
    with pytest.raises(CheckpointError, match="tie_word_embeddings"):
        executor.model.validate_update(embedding | lm_head, complete=False)
    with pytest.raises(CheckpointError, match="is missing"):
        executor.model.validate_update(embedding, complete=True)
    executor.update_weights(lm_head, version=1)
    assert not executor.gather_weight(EMBEDDING_WEIGHT).any()


def test_mismatched_update_changes_nothing():
    executor = load_executor(get_tiny_checkpoint())
    original_version = executor.model.weights_version
    update = {EMBEDDING_WEIGHT: torch.zeros(320, 64), "model.norm.weight": torch.zeros(3)}
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight"):
        executor.model.validate_shapes({name: tensor.shape for name, tensor in update.items()})
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight"):
        executor.update_weights(update, version=1)
    with pytest.raises(CheckpointError, match="rope_theta"):
        executor.update_weights(get_tiny_checkpoint(seed=1, rope_theta=5.0), version=1)
    assert executor.model.weights_version == original_version
    executor.finish_update(0)  # Recomputes the fingerprint.
    assert executor.model.weights_version == original_version


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offload_weights", [False, True])
def test_runner_built_before_sleep_works_after_wake_up(device, offload_weights):
    driver = RunnerDriver(load_executor(get_tiny_checkpoint(), device=device))
    for _ in range(2):
        driver.executor.sleep(offload_weights=offload_weights)
    for _ in range(2):
        driver.executor.wake_up()
    assert generate(driver) == generate_greedy(get_tiny_checkpoint(), PROMPT, 6)


def test_update_during_sleep_persists_after_wake_up():
    driver = RunnerDriver(load_executor(get_tiny_checkpoint()))
    driver.executor.sleep(offload_weights=True)
    driver.executor.update_weights(get_tiny_checkpoint(seed=1), version=1)
    driver.executor.wake_up()
    assert generate(driver) == generate_greedy(get_tiny_checkpoint(seed=1), PROMPT, 6)


@pytest.mark.parametrize("device", DEVICES)
def test_sleep_frees_the_kv_cache_memory(device):
    executor = load_executor(get_tiny_checkpoint(), device=device, buffer_size_gb=0.125)

    def measure_used_bytes():
        if executor.model.is_gpu:
            return -torch.cuda.mem_get_info()[0]
        return psutil.Process().memory_info().rss

    awake_bytes = measure_used_bytes()
    executor.sleep(offload_weights=False)
    assert awake_bytes - measure_used_bytes() > 0.1 * 2**30


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["qwen2", "qwen3"])
def test_float8_kv_accuracy_is_independent_of_value_magnitude(device, preset):
    checkpoint = get_tiny_checkpoint(preset)
    driver = RunnerDriver(load_executor(checkpoint, device=device, kv_cache_dtype="float8"))
    quantized = driver.compute_prompt_logprobs(PROMPT)
    reference = RunnerDriver(load_executor(checkpoint)).compute_prompt_logprobs(PROMPT)
    assert 0 < (quantized - reference).abs().mean() < 0.25
    scale_factors = {"v_proj": 2.0**12, "o_proj": 2.0**-12}
    rescaled = {
        name: tensor * scale_factors.get(name.split(".")[-2], 1)
        for name, tensor in driver.executor.export_weights()
    }
    driver.executor.update_weights(rescaled, version=1)
    torch.testing.assert_close(driver.compute_prompt_logprobs(PROMPT), quantized)

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import pytest
import torch

from kvbaton.engine.model_runner import model_runner, prompt_logprobs
from kvbaton.engine.model_runner.capture_sizes import build_decode_sizes, build_mixed_sizes
from kvbaton.engine.sampling.metadata import LogprobsRequest, SamplerParams, SamplingMetadata
from kvbaton.scheduler.output import BlockTableUpdate, Chunk, SchedulerOutput
from support.checkpoints import get_tiny_checkpoint
from support.oracle import compute_logprobs, generate_greedy
from support.runner_driver import (
    DEVICES,
    GREEDY,
    RunnerDriver,
    load_executor,
    make_edits,
    make_mask,
    make_random_prompt,
)

PROMPTS = [make_random_prompt(length) for length in (20, 3, 33)]


@pytest.fixture(scope="module", params=DEVICES)
def driver(request):
    return make_driver(device=request.param)


def make_driver(preset="llama", **settings):
    return RunnerDriver(load_executor(get_tiny_checkpoint(preset), **settings))


def generate_reference(prompt, max_tokens, preset="llama"):
    return generate_greedy(get_tiny_checkpoint(preset), prompt, max_tokens)


def fill_first_block_with_nan(driver, sequence_slot):
    block = driver.block_tables[sequence_slot - 1].blocks[0]
    driver.executor.kv_cache.paged_cache.pages[:, :, block] = torch.nan
    if driver.executor.model.is_gpu:
        torch.cuda.synchronize()


def test_default_decode_capture_sizes():
    counts = [len(build_decode_sizes(max_size)) for max_size in (1024, 992, 512, 0)]
    assert counts == [83, 81, 51, 0]
    assert build_decode_sizes(20) == [1, 2, 4, 8, 16, 20]


def test_num_cuda_graphs_spaces_capture_sizes_evenly():
    driver = make_driver(num_cuda_graphs=4, max_cudagraph_capture_size=100)
    assert driver.runner.decode_graphs.capture_sizes == [32, 56, 80, 100]
    assert driver.generate(PROMPTS, 4) == [generate_reference(prompt, 4) for prompt in PROMPTS]


def test_large_mixed_batch_is_padded_by_at_most_one_eighth():
    sizes = build_mixed_sizes(8192)
    assert sizes[-1] == 8192
    assert all(larger - smaller <= max(16, smaller / 8) for smaller, larger in pairwise(sizes))


@pytest.mark.parametrize("enabled", [True, False])
def test_graphs_for_non_decode_steps_can_be_disabled(enabled):
    driver = make_driver(use_cuda_graphs_for_non_decode_steps=enabled)
    assert driver.runner.mixed_graphs.get_padded_size(19) == (32 if enabled else 19)
    assert driver.generate(PROMPTS[:1], 4) == [generate_reference(PROMPTS[0], 4)]


def test_step_mixes_a_chunk_with_its_own_and_other_decode_tokens(driver):
    running, added, _ = PROMPTS
    step = driver.prefill([running, [0]], max_tokens=8)
    step.decode_positions[1], step.decode_tokens[1] = len(added) - 1, added[-1]
    step.chunks = [Chunk(2, 0, added[:-1], added[-1], None)]
    outputs = driver.decode(step, 3)
    expected = zip(generate_reference(running, 3), generate_reference(added, 3), strict=True)
    assert [output.tokens for output in outputs] == [[[a], [b]] for a, b in expected]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
def test_short_chunks_after_a_long_prefix_run_as_decode_tokens(device, preset, monkeypatch):
    monkeypatch.setattr(model_runner, "_LONG_PREFIX_TOKENS", 140)
    monkeypatch.setattr(model_runner, "_get_max_chunk_tokens_as_decode", lambda _: 100)
    driver = make_driver(preset, device=device)
    prompts = [make_random_prompt(length) for length in (200, 150, 3)]
    inputs = driver.runner._inputs
    for chunk_tokens in (20, 70):
        with mock.patch.object(inputs, "load_mixed_batch", wraps=inputs.load_mixed_batch) as load:
            generated = driver.generate(prompts, 3, chunk_tokens)
        assert generated == [generate_reference(prompt, 3, preset) for prompt in prompts]
        assert {call.kwargs["chunks_as_decode"] for call in load.call_args_list} == {False, True}


def test_batch_that_exceeds_every_graph_runs_eagerly():
    driver = make_driver(max_cudagraph_capture_size=4)
    prompts = [make_random_prompt(2, seed) for seed in range(20)]
    assert driver.generate(prompts, 2) == [generate_reference(prompt, 2) for prompt in prompts]


def test_forked_sequence_continues_from_a_copied_block(driver):
    prompt = PROMPTS[0]
    driver.prefill([prompt], max_tokens=4)
    shared_block, last_block = driver.block_tables[0].blocks
    step = SchedulerOutput([2], [len(prompt) - 1], [prompt[-1]], block_copies=[(last_block, 1)])
    step.block_table_updates = [
        BlockTableUpdate(0, 2, 0, [shared_block, 2]),
        BlockTableUpdate(0, 2, 1, [1]),
    ]
    generated = [output.tokens[0][0] for output in driver.decode(step, 4)]
    assert generated == generate_reference(prompt, 4)


def test_nan_fails_only_its_sequence_and_leaves_its_blocks_reusable(driver):
    step = driver.prefill(PROMPTS, max_tokens=3)
    fill_first_block_with_nan(driver, sequence_slot=1)
    outputs = driver.decode(step, 3, logprobs={0: LogprobsRequest(2, is_raw=True)})
    assert [(output.tokens[0], output.logprobs[0]) for output in outputs] == [([], [])] * 3
    assert [output.tokens[2][0] for output in outputs] == generate_reference(PROMPTS[2], 3)
    assert driver.generate(PROMPTS[1:2], 3) == [generate_reference(PROMPTS[1], 3)]


def test_chunk_that_reads_nan_is_reported_as_failed(driver):
    driver.prefill(PROMPTS, max_tokens=3)
    fill_first_block_with_nan(driver, sequence_slot=2)
    chunks = [
        Chunk(slot, len(prompt) - 1, [5, 6], 7, None) for slot, prompt in enumerate(PROMPTS, 1)
    ]
    assert driver.run_step(SchedulerOutput(chunks=chunks)).failed_chunks == [1]


def test_prompt_logprobs_match_transformers_across_slices(driver, monkeypatch):
    monkeypatch.setattr(prompt_logprobs, "_MAX_GPU_SLICE_LOGITS", 320 * 7)
    monkeypatch.setattr(prompt_logprobs, "_MAX_CPU_SLICE_LOGITS", 320 * 7)
    driver.prefill(PROMPTS, chunk_tokens=16, num_top_logprobs=3)
    for prompt, entries in zip(PROMPTS, driver.prompt_logprobs, strict=True):
        reference = compute_logprobs(get_tiny_checkpoint(), prompt)[:-1]
        for entry, logprobs, token in zip(entries, reference, prompt[1:], strict=True):
            top = logprobs.topk(3)
            expected_top = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
            assert entry.logprob == pytest.approx(logprobs[token].item(), abs=1e-3)
            assert dict(entry.top) == pytest.approx(expected_top, abs=1e-3)


def test_runner_decodes_kv_that_another_runner_prefilled_on_another_thread(driver):
    prefill_driver = RunnerDriver(driver.executor, prefill_only=True)
    with ThreadPoolExecutor(1) as prefill_thread, ThreadPoolExecutor(1) as decode_thread:
        step = prefill_thread.submit(prefill_driver.prefill, PROMPTS, 4).result()
        step.block_table_updates = prefill_driver.block_tables
        decode_thread.submit(driver.runner.execute_model, step).result()
        metadata = SamplingMetadata(dict.fromkeys(step.decode_sequence_slots, GREEDY))
        pending = decode_thread.submit(driver.runner.sample_tokens, metadata).result()
    assert pending.get_output().tokens == [generate_reference(prompt, 1) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", "float32"),
        ("cpu", "bfloat16"),
        pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("preset", ["qwen3", "gpt_oss_mxfp4"])
def test_deterministic_mode_is_batch_invariant(device, dtype, preset):
    driver = make_driver(preset, device=device, dtype=dtype, deterministic=True)

    def generate_first(prompts, chunk_tokens):
        step = driver.prefill(prompts, 5, chunk_tokens, num_top_logprobs=2)
        requests = {row: LogprobsRequest(3 + row, is_raw=False) for row in range(len(prompts))}
        outputs = driver.decode(step, 5, SamplerParams(0.8, 0, 0.9, 0.0, 7), logprobs=requests)
        decoded = [(output.tokens[0], output.logprobs[0]) for output in outputs]
        return driver.prompt_logprobs[0], decoded

    prompt = make_random_prompt(45)
    assert generate_first([prompt], 64) == generate_first([prompt, *PROMPTS, [1]], 7)


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["llama", "gpt_oss_mxfp4"])
def test_graphs_match_eager_execution(preset):
    settings = {"device": "cuda", "buffer_size_gb": 0.1, "max_running_sequences": 1040}
    captured = make_driver(preset, **settings)
    eager = make_driver(preset, max_cudagraph_capture_size=0, **settings)
    for batch_size in (1, 992, 993, 1024, 1040):
        prompts = [make_random_prompt(2 + index % 40, index) for index in range(batch_size)]
        for driver in (captured, eager):
            driver.decode(driver.prefill(prompts), 1)
        # A near-tie in an MoE router may occasionally send a token to another expert.
        errors = (captured.runner.logits - eager.runner.logits).abs().amax(1)
        assert errors.isfinite().all()
        assert (errors > 1e-3).sum() <= batch_size // 500


@pytest.mark.gpu
def test_launching_a_step_never_synchronizes():
    driver = make_driver(device="cuda")
    step = driver.prefill(PROMPTS, max_tokens=4)
    del step.decode_sequence_slots[2:], step.decode_positions[2:], step.decode_tokens[2:]
    step.chunks, step.block_copies = [Chunk(3, 32, [5, 6], 7, 2)], [(1, 2)]
    step.block_table_updates = driver.block_tables
    metadata = SamplingMetadata(
        params={1: GREEDY, 2: SamplerParams(1.0, 5, 0.9, 0.0, 1)},
        edits={0: make_edits({3: (1.0, 1.0, 0.0)})},
        masks={1: make_mask(range(9))},
        logprobs={0: LogprobsRequest(2, is_raw=True), 1: LogprobsRequest(2, is_raw=False)},
        num_beam_candidates={0: 4},
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        driver.runner.execute_model(step)
        pending = driver.runner.sample_tokens(metadata)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert pending.get_output().tokens[1][0] < 9

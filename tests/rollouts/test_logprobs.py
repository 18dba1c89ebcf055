"""The accuracy and reproducibility of the logprobs that a trainer receives."""

import asyncio
import json
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvbaton import Rollouts, SamplingConfig
from kvbaton.core.errors import InvalidRequestError
from kvbaton.models.hub import resolve_model
from support import oracle
from support.checkpoints import SMOLLM, copy_checkpoint
from support.cluster import LocalCluster
from support.polling import wait_until
from support.rollouts import (
    NORM_WEIGHT,
    OLD_CHECKPOINT,
    PROMPT,
    block_step_until,
    start_cluster_with_admin,
)

# The mean of exp(|logprob difference|). For this model, transformers' own bfloat16 scores 1.02 to
# 1.04 against its float32.
MAX_BFLOAT16_MISMATCH = 1.02


async def generate_rollouts(cluster, prompts, **options):
    with Rollouts(cluster.grpc_address, cluster.control_address) as rollouts:
        sampling = SamplingConfig(**{"ignore_eos": True, "seed": 1, **options})
        return await asyncio.to_thread(rollouts.generate, prompts, sampling)


def compute_processed_logprobs(raw_logprobs, temperature=1.0, top_p=1.0):
    """Apply the documented definition of `logprobs_mode="processed"`."""
    logprobs = (raw_logprobs / temperature).log_softmax(-1)
    sorted_probs, sorted_indices = logprobs.exp().sort(descending=True)
    sorted_mask = (sorted_probs.cumsum(-1) - sorted_probs >= top_p) & (top_p < 1)
    mask = sorted_mask.scatter(-1, sorted_indices, sorted_mask)
    return logprobs.masked_fill(mask, -torch.inf).log_softmax(-1)


async def test_logprobs_match_definition_and_ignore_generation_config(tmp_path):
    checkpoint = copy_checkpoint(OLD_CHECKPOINT, tmp_path)
    generation_config = {"do_sample": True, "top_k": 2, "top_p": 0.5, "repetition_penalty": 2.0}
    (checkpoint / "generation_config.json").write_text(json.dumps(generation_config))
    prompts = [PROMPT, PROMPT[:1], PROMPT[5:30]]

    def assert_logprobs_match(prompt, rollout, mode, options):
        logprobs = oracle.compute_logprobs(OLD_CHECKPOINT, prompt + rollout.token_ids)
        logprobs = logprobs[len(prompt) - 1 :]
        if mode == "processed":
            logprobs = compute_processed_logprobs(logprobs, **options)
        expected = logprobs[range(12), rollout.token_ids].tolist()
        assert rollout.logprobs == pytest.approx(expected, abs=1e-4)

    async with LocalCluster(checkpoint) as cluster:
        for options in ({"temperature": 0.6}, {"temperature": 0.6, "top_p": 0.8}, {}):
            for mode in ("processed", "raw"):
                base_options = {"max_tokens": 12, "num_return_sequences": 2, "logprobs_mode": mode}
                groups = await generate_rollouts(cluster, prompts, **base_options, **options)
                assert [len(group) for group in groups] == [2, 2, 2]
                for prompt, group in zip(prompts, groups, strict=True):
                    for rollout in group:
                        assert_logprobs_match(prompt, rollout, mode, options)


async def test_rollouts_are_truncated_to_max_model_len_and_differ_for_equal_prompts():
    async with LocalCluster(OLD_CHECKPOINT, max_model_len=64) as cluster:
        prompts = [PROMPT, PROMPT, [7] * 64, [7]]
        groups = await generate_rollouts(cluster, prompts, max_tokens=64, min_tokens=5)
        rollouts = [group[0] for group in groups]
        assert [len(rollout.token_ids) for rollout in rollouts] == [4, 4, 0, 63]
        assert {rollout.finish_reason for rollout in rollouts} == {"length"}
        assert rollouts[0].token_ids != rollouts[1].token_ids
        assert await generate_rollouts(cluster, []) == []
        invalid_cases = [([[7] * 65], "prompt"), (["text"], "prompts"), ([[]], "prompt")]
        for invalid_prompts, field in invalid_cases:
            with pytest.raises(InvalidRequestError) as exc_info:
                await generate_rollouts(cluster, invalid_prompts, max_tokens=1)
            assert exc_info.value.field == field


async def test_bfloat16_logprobs_match_trainer_before_and_after_update():
    checkpoint = resolve_model(SMOLLM, weights=True)
    trainer = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    texts = ["To add two fractions, first", "Once upon a time", "def is_prime(n):"]
    prompts = AutoTokenizer.from_pretrained(checkpoint)(texts).input_ids

    async def generate_groups():
        return await generate_rollouts(cluster, prompts, max_tokens=32, num_return_sequences=4)

    def compute_mismatch(groups):
        return statistics.mean(map(compute_group_mismatch, prompts, groups))

    @torch.no_grad()
    def compute_group_mismatch(prompt, rollouts):
        token_ids = torch.tensor([prompt + rollout.token_ids for rollout in rollouts])
        logprobs = trainer(token_ids[:, :-1], logits_to_keep=32).logits.log_softmax(-1)
        trainer_logprobs = logprobs.gather(-1, token_ids[:, len(prompt) :, None])[..., 0]
        server_logprobs = torch.tensor([rollout.logprobs for rollout in rollouts])
        return (trainer_logprobs - server_logprobs).abs().exp().mean().item()

    settings = {"ctx": 0, "dtype": "bfloat16", "buffer_size_gb": 0.05}
    async with start_cluster_with_admin(checkpoint, **settings) as (cluster, admin):
        old_groups = await generate_groups()
        assert compute_mismatch(old_groups) < MAX_BFLOAT16_MISMATCH
        trainer.model.norm.weight.data *= 0.5
        assert compute_mismatch(old_groups) > 1.5, "the weight change is too small to detect"
        await admin.update_weights({NORM_WEIGHT: trainer.model.norm.weight}, partial=True)
        assert compute_mismatch(await generate_groups()) < MAX_BFLOAT16_MISMATCH


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_deterministic_output_is_bitwise_identical_on_every_serving_path(dtype):
    sampling = SamplingConfig(max_tokens=20, seed=3, top_p=0.9, ignore_eos=True, logprobs=2)
    settings = {"deterministic": True, "dtype": dtype}

    async def generate_output(cluster, cache_salt=""):
        reply = await cluster.client.generate(
            PROMPT, sampling.model_copy(update={"cache_salt": cache_salt})
        )
        return list(reply.outputs[0].token_ids), list(reply.outputs[0].logprobs)

    async with LocalCluster(OLD_CHECKPOINT, ctx=0, **settings) as cluster:
        expected = await generate_output(cluster)
        assert await generate_output(cluster) == expected, "with a prefix cache hit"
        other_requests = [cluster.generate_tokens(PROMPT[: 7 * n], 4 * n) for n in range(1, 6)]
        *_, batched = await asyncio.gather(*other_requests, generate_output(cluster, "uncached"))
        assert batched == expected, "in a batch"
    settings |= {"max_step_tokens": 7, "block_size_tokens": 4}
    async with LocalCluster(OLD_CHECKPOINT, **settings) as cluster:
        assert await generate_output(cluster) == expected, "with small chunks and a KV transfer"
        (worker,) = cluster.gen
        assert worker.runtime.transceiver.bytes_received
        block_step_until(worker.runtime, step_number=9, is_released=worker.task.done)
        request_task = asyncio.create_task(generate_output(cluster, "uncached"))
        await wait_until(lambda: worker.runtime.engine.num_generated_tokens >= 26)
        await cluster.add_worker("gen")
        await worker.kill()
        assert await request_task == expected, "after a failover"
        assert cluster.router.dispatcher.num_failovers == 1

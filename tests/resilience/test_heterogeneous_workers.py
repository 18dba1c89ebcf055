"""Workers with different settings or versions interoperate, or are rejected with a reason."""

from dataclasses import replace

import pytest

from kvbaton.client.admin import Admin
from kvbaton.core.errors import AuthenticationError, IncompatiblePeerError
from support import oracle
from support.checkpoints import get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.fault_injection import (
    assert_output_matches_oracle,
    count_prefilled_tokens,
    count_transfer_failures,
    make_prompt,
)
from support.polling import wait_until

PROMPT = make_prompt(600)


def assert_kv_was_transferred(cluster, gen):
    assert gen.runtime.transceiver.bytes_received
    assert (count_prefilled_tokens([gen]), count_transfer_failures(cluster)) == (0, 0)


@pytest.mark.parametrize("preset", ["llama", "gpt_oss"])
@pytest.mark.parametrize(("ctx_block_size", "gen_block_size"), [(16, 256), (256, 16), (48, 32)])
async def test_different_block_sizes_match_the_reference(preset, ctx_block_size, gen_block_size):
    model = get_tiny_checkpoint(preset)
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        await cluster.add_worker("ctx", block_size_tokens=ctx_block_size)
        gen = await cluster.add_worker("gen", block_size_tokens=gen_block_size)
        # The later prompts have partial prefix hits on both workers.
        for prompt in (PROMPT[:500], PROMPT, PROMPT[:520], PROMPT[:270] + PROMPT[:30]):
            await assert_output_matches_oracle(cluster, prompt, 4)
        assert_kv_was_transferred(cluster, gen)
        await cluster.wait_until_idle()


@pytest.mark.parametrize(
    ("ctx_dtype", "gen_dtype", "tolerance"),
    [
        ("float32", "float16", 0.02),
        ("float16", "float32", 0.02),
        ("float16", "bfloat16", 0.15),
        ("bfloat16", "float16", 0.15),
        ("float32", "float8", 1.0),
        ("float8", "bfloat16", 1.0),
    ],
)
async def test_different_kv_dtypes_match_the_reference_within_rounding_error(
    model, ctx_dtype, gen_dtype, tolerance
):
    prompt = PROMPT[:100]
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        await cluster.add_worker("ctx", kv_cache_dtype=ctx_dtype)
        gen = await cluster.add_worker("gen", kv_cache_dtype=gen_dtype)
        reply = await cluster.client.generate(prompt, make_greedy_config(8, logprobs=0))
        assert_kv_was_transferred(cluster, gen)
    (output,) = reply.outputs
    reference = oracle.compute_logprobs(model, [*prompt, *output.token_ids])[len(prompt) - 1 : -1]
    for expected, token_id, entry in zip(reference, output.token_ids, output.logprobs, strict=True):
        assert entry.logprob == pytest.approx(float(expected[token_id]), abs=tolerance)
        assert expected[token_id] >= expected.max() - tolerance
    if "float8" not in (ctx_dtype, gen_dtype):
        assert list(output.token_ids) == oracle.generate_greedy(model, prompt, 8)


async def get_rejections(cluster):
    async with Admin(cluster.control_address) as admin:
        return (await admin.status())["refusals"]


def start_worker_with_peer_info(cluster, role, **overrides):
    worker = cluster.start_worker(role)
    runtime = worker.runtime
    runtime._peer_info = replace(runtime._peer_info, package_version="9.9.9", **overrides)
    return worker


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"wire_version": 2}, "wire version"),
        ({"required_features": {"future_feature"}}, "future_feature"),
    ],
)
async def test_incompatible_version_is_rejected_and_shown_in_status(model, overrides, reason):
    async with LocalCluster(model) as cluster:
        with pytest.raises(IncompatiblePeerError, match=reason):
            await start_worker_with_peer_info(cluster, "gen", **overrides).task
        (rejection,) = await get_rejections(cluster)
        assert rejection["build"] == "9.9.9"
        assert reason in rejection["reason"]
        assert len(cluster.router.get_status().workers) == 2


async def test_worker_with_an_unknown_optional_feature_is_accepted(model):
    async with LocalCluster(model, gen=0) as cluster:
        gen = start_worker_with_peer_info(cluster, "gen", offered_features={"future_feature"})
        await wait_until(lambda: cluster.router.is_healthy)
        await assert_output_matches_oracle(cluster, PROMPT[:100], 8)
        assert_kv_was_transferred(cluster, gen)


async def test_worker_with_a_wrong_cluster_token_is_rejected(model):
    async with LocalCluster(model, ctx=0, gen=0) as cluster:
        with pytest.raises(AuthenticationError, match="KVBATON_TOKEN"):
            await cluster.start_worker("gen", token="wrong-token").task
        assert not cluster.router.get_status().workers

"""Weight update sources, their validation, and the policies for running requests."""

import asyncio

import pytest
from safetensors.torch import save_file

from kvbaton.client.weights import WeightsAdmin
from kvbaton.core.errors import GenerationError, InvalidRequestError, KvbatonError
from kvbaton.proto import weights_codec
from support import oracle
from support.checkpoints import copy_checkpoint, get_tiny_checkpoint
from support.cluster import make_greedy_config
from support.polling import wait_until
from support.rollouts import (
    NEW_CHECKPOINT,
    NORM_WEIGHT,
    OLD_CHECKPOINT,
    PROMPT,
    assert_serves_weights,
    block_step_until,
    load_tensors,
    start_cluster_with_admin,
    wait_until_all_serve,
)

EMBEDDING_WEIGHT = "model.embed_tokens.weight"
MAX_TOKENS = 24


async def test_every_source_type_updates_weights_and_resets_prefix_cache(monkeypatch):
    monkeypatch.setattr(weights_codec, "WEIGHT_BATCH_BYTES", 30_001)
    trainer = oracle.load_reference_model(OLD_CHECKPOINT)
    column_major_tensors = (
        (name, tensor.t().contiguous().t().double())
        for name, tensor in load_tensors(NEW_CHECKPOINT).items()
    )
    updates = [
        (NEW_CHECKPOINT, NEW_CHECKPOINT),
        (trainer.state_dict(), OLD_CHECKPOINT),
        (column_major_tensors, NEW_CHECKPOINT),
        (str(NEW_CHECKPOINT), NEW_CHECKPOINT),
        (trainer.named_parameters(), OLD_CHECKPOINT),
    ]
    async with start_cluster_with_admin() as (cluster, admin):
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)
        for version, (source, expected_checkpoint) in enumerate(updates, 1):
            reply = await cluster.client.generate(PROMPT, make_greedy_config(1))
            assert reply.usage.cached_tokens > 0
            assert await admin.update_weights(source) == version
            statuses = (await admin.status())["workers"]
            assert [status["weight_version"] for status in statuses] == [version] * 2
            reply = await assert_serves_weights(cluster, expected_checkpoint, version)
            assert reply.usage.cached_tokens == 0
        await cluster.wait_until_idle()


async def test_colocated_worker_is_updated_once():
    async with start_cluster_with_admin(ctx=0, gen=0) as (cluster, admin):
        await cluster.add_worker("ctx", "gen")
        assert await admin.update_weights(load_tensors(NEW_CHECKPOINT)) == 1
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)


async def test_mxfp4_experts_are_streamed_and_copied_to_new_worker():
    old_checkpoint, new_checkpoint = (get_tiny_checkpoint("gpt_oss_mxfp4", seed) for seed in (0, 1))
    async with start_cluster_with_admin(old_checkpoint, ctx=0) as (cluster, admin):
        await admin.update_weights(load_tensors(new_checkpoint))
        synchronized_worker = await cluster.add_worker("gen")
        await wait_until_all_serve(cluster, 1)
        reference_worker = cluster.start_worker("gen", model=str(new_checkpoint))
        expected_fingerprint = reference_worker.runtime.weights_version.fingerprint
        assert synchronized_worker.runtime.weights_version.fingerprint == expected_fingerprint


async def test_invalid_update_is_rejected_without_suspending_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(weights_codec, "WEIGHT_BATCH_BYTES", 40_000)
    tensors = load_tensors(NEW_CHECKPOINT)
    norm = tensors[NORM_WEIGHT]
    truncated_checkpoint = copy_checkpoint(NEW_CHECKPOINT, tmp_path)
    file_bytes = (NEW_CHECKPOINT / "model.safetensors").read_bytes()
    (truncated_checkpoint / "model.safetensors").write_bytes(file_bytes[:-9])
    tensors_without_norm = {name: tensors[name] for name in tensors if name != NORM_WEIGHT}
    cases = [
        ({"model.extra": norm, **tensors}, "unexpected tensor model.extra"),
        ({**tensors, NORM_WEIGHT: norm[:-1]}, r"norm.weight has shape \[63\]"),
        ({**tensors, NORM_WEIGHT: norm[:0]}, r"norm.weight has shape \[0\]"),
        ({**tensors, NORM_WEIGHT: norm.long()}, "norm.weight has dtype int64"),
        ({**tensors, NORM_WEIGHT: norm.byte()}, "norm.weight has dtype torch.uint8"),
        (tensors_without_norm, "is missing model.norm.weight"),
        ([*tensors.items(), (NORM_WEIGHT, norm)], "sent twice"),
        ({}, "at least one tensor"),
        (get_tiny_checkpoint(rope_theta=500.0), "another model needs a restart"),
        (truncated_checkpoint, "truncated or corrupt"),
        (tmp_path / "absent", "absent"),
    ]
    async with start_cluster_with_admin() as (cluster, admin):
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)
        for source, error_pattern in cases:
            with pytest.raises(KvbatonError, match=f"nothing was changed: .*{error_pattern}"):
                await admin.update_weights(source)
        # A suspension would have reset the prefix cache.
        assert (await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)).usage.cached_tokens > 0


async def test_client_rejects_invalid_arguments():
    norm = load_tensors(NEW_CHECKPOINT)[NORM_WEIGHT]
    cases = [
        ({NORM_WEIGHT: norm.numpy()}, {}, NORM_WEIGHT),
        ({NORM_WEIGHT: norm.to("meta")}, {}, NORM_WEIGHT),
        ({NORM_WEIGHT: norm}, {"cuda_ipc": True}, "cuda_ipc"),
        (NEW_CHECKPOINT, {"cuda_ipc": True}, "cuda_ipc"),
        (NEW_CHECKPOINT, {"running": "wait"}, "running"),
    ]
    async with start_cluster_with_admin(ctx=0) as (cluster, admin):
        for source, options, field in cases:
            with pytest.raises(InvalidRequestError) as exc_info:
                await admin.update_weights(source, **options)
            assert exc_info.value.field == field
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)


async def test_tied_lm_head_is_updated_with_embedding_and_must_equal_it(tmp_path):
    old_checkpoint = get_tiny_checkpoint(tie_word_embeddings=True)
    embedding = load_tensors(NEW_CHECKPOINT)[EMBEDDING_WEIGHT]
    new_checkpoint = copy_checkpoint(old_checkpoint, tmp_path)
    new_tensors = {**load_tensors(old_checkpoint), EMBEDDING_WEIGHT: embedding}
    save_file(new_tensors, new_checkpoint / "model.safetensors")
    async with start_cluster_with_admin(old_checkpoint) as (cluster, admin):
        conflicting_tensors = {EMBEDDING_WEIGHT: embedding, "lm_head.weight": -embedding}
        with pytest.raises(KvbatonError, match=r"nothing was changed.*ties the embeddings"):
            await admin.update_weights(conflicting_tensors, partial=True)
        await admin.update_weights({EMBEDDING_WEIGHT: embedding}, partial=True)
        await assert_serves_weights(cluster, new_checkpoint, 1)


def start_request(cluster):
    return asyncio.create_task(cluster.client.generate(PROMPT, make_greedy_config(MAX_TOKENS)))


async def assert_policy_applied(request_task, policy, old_token_counts):
    """`old_token_counts` lists how many tokens may precede the update under `recompute`."""
    if policy == "abort":
        with pytest.raises(GenerationError, match="aborted"):
            await request_task
        return
    (output,) = (await request_task).outputs
    num_old_tokens = list(output.weight_versions).count(0)
    num_new_tokens = MAX_TOKENS - num_old_tokens
    assert num_old_tokens in ([MAX_TOKENS] if policy == "finish" else old_token_counts)
    assert list(output.weight_versions) == [0] * num_old_tokens + [1] * num_new_tokens
    old_tokens = oracle.generate_greedy(OLD_CHECKPOINT, PROMPT, MAX_TOKENS)[:num_old_tokens]
    new_tokens = oracle.generate_greedy(NEW_CHECKPOINT, PROMPT + old_tokens, num_new_tokens)
    assert list(output.token_ids) == old_tokens + new_tokens


@pytest.mark.parametrize("policy", ["finish", "abort", "recompute"])
async def test_update_during_decode_applies_policy(policy):
    async with start_cluster_with_admin() as (cluster, admin):
        runtime = cluster.gen[0].runtime
        block_step_until(runtime, step_number=8, is_released=lambda: runtime.is_suspended)
        request_task = start_request(cluster)
        await wait_until(lambda: runtime.engine.num_generated_tokens >= 5)
        await admin.update_weights(NEW_CHECKPOINT, running=policy)
        await assert_policy_applied(request_task, policy, old_token_counts=range(5, 12))
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)
        await cluster.wait_until_idle()


@pytest.mark.parametrize("policy", ["finish", "abort", "recompute"])
async def test_update_between_prefill_and_commit_applies_policy(policy):
    async with start_cluster_with_admin() as (cluster, admin):
        transceiver = cluster.ctx[0].runtime.transceiver
        send, prefilled_event = transceiver.send, asyncio.Event()

        async def delay_first_commit(span_batches):
            async for spans in span_batches:
                yield spans
            if not prefilled_event.is_set():
                prefilled_event.set()
                await wait_until(
                    lambda: all(worker.runtime.is_suspended for worker in cluster.workers)
                )

        def send_with_delayed_commit(key, endpoint, span_batches):
            return send(key, endpoint, delay_first_commit(span_batches))

        transceiver.send = send_with_delayed_commit
        request_task = start_request(cluster)
        await prefilled_event.wait()
        await admin.update_weights(NEW_CHECKPOINT, running=policy)
        await assert_policy_applied(request_task, policy, old_token_counts=[0])
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)
        await cluster.wait_until_idle()


async def test_concurrent_updates_are_serialized():
    checkpoints = [NEW_CHECKPOINT, OLD_CHECKPOINT]
    async with start_cluster_with_admin() as (cluster, admin):
        versions = await asyncio.gather(*map(admin.update_weights, checkpoints))
        assert sorted(versions) == [1, 2]
        await assert_serves_weights(cluster, checkpoints[versions.index(2)], 2)


async def test_secondary_router_serves_new_weights_but_rejects_updates():
    async with (
        start_cluster_with_admin() as (cluster, admin),
        cluster.create_router(primary_address=cluster.control_address) as secondary_router,
        WeightsAdmin(f"127.0.0.1:{secondary_router.control_port}") as secondary_admin,
    ):
        with pytest.raises(KvbatonError, match=f"primary router at {cluster.control_address}"):
            await secondary_admin.update_weights(NEW_CHECKPOINT)
        await admin.update_weights(NEW_CHECKPOINT)
        registry = secondary_router.dispatcher.registry

        def get_routable_versions():
            return [worker.weights.version for worker in registry.get_routable_workers("gen")]

        await wait_until(lambda: get_routable_versions() == [1])

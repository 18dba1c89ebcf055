"""Weight updates when a worker, the trainer or the router fails."""

import asyncio
import contextlib
import errno
import tempfile
import threading

import grpc
import pytest

from kvbaton import AsyncClient
from kvbaton.client.weights import PartialUpdateError, WeightsAdmin
from kvbaton.core.cluster_token import get_cluster_token
from kvbaton.core.errors import AuthenticationError, KvbatonError
from kvbaton.proto.codec import encode_peer_info
from kvbaton.proto.rpc import build_token_metadata
from kvbaton.proto.v1 import weights_pb2 as pb
from kvbaton.proto.v1.weights_pb2_grpc import WeightsServiceStub, WorkerWeightsServiceStub
from kvbaton.proto.weights_codec import compute_checksum, encode_weight_batches
from support.cluster import LocalCluster
from support.polling import wait_until
from support.rollouts import (
    NEW_CHECKPOINT,
    NORM_WEIGHT,
    OLD_CHECKPOINT,
    PROMPT,
    assert_serves_weights,
    block_step_until,
    inject_update_failure,
    load_tensors,
    start_cluster_with_admin,
    wait_until_all_serve,
)


@contextlib.asynccontextmanager
async def open_update_call(cluster):
    async with grpc.aio.insecure_channel(cluster.control_address) as channel:
        metadata = build_token_metadata(get_cluster_token())
        call = WeightsServiceStub(channel).Update(metadata=metadata)
        await call.read()
        yield call
        call.cancel()


async def commit_update(call):
    await call.read()
    commit = pb.UpdateCommit(policy=pb.POLICY_FINISH, partial=True)
    await call.write(pb.UpdateRequest(commit=commit))
    return await call.read()


def load_partial_update():
    return {NORM_WEIGHT: load_tensors(NEW_CHECKPOINT)[NORM_WEIGHT]}


def encode_partial_update():
    (batch,) = encode_weight_batches(load_partial_update().items())
    return batch


def open_weights_channel(runtime):
    return grpc.aio.insecure_channel(runtime.build_registration("gen").weights_address)


async def assert_serves_without_worker(cluster, idle_worker, checkpoint, version):
    await asyncio.gather(*(assert_serves_weights(cluster, checkpoint, version) for _ in range(4)))
    assert idle_worker.runtime.engine.num_generated_tokens == 0


async def test_worker_with_failed_update_is_reported_and_unused_until_resynchronized():
    async with start_cluster_with_admin(ctx=0, gen=2) as (cluster, admin):
        (healthy_worker, faulty_worker), should_fail = cluster.gen, True
        inject_update_failure(faulty_worker.runtime, lambda: should_fail)
        instance_id = faulty_worker.runtime.get_peer_info().instance_id
        with pytest.raises(PartialUpdateError, match=instance_id) as exc_info:
            await admin.update_weights(NEW_CHECKPOINT)
        assert (exc_info.value.version, len(exc_info.value.failures)) == (1, 1)
        await assert_serves_without_worker(cluster, faulty_worker, NEW_CHECKPOINT, 1)
        should_fail = False
        await wait_until_all_serve(cluster, 1)
        await healthy_worker.kill()
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)


async def test_restarted_worker_copies_weights_from_peer_without_suspending_it():
    async with start_cluster_with_admin(ctx=0) as (cluster, admin):
        await admin.update_weights(load_tensors(NEW_CHECKPOINT))
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)
        restarted_worker, release_event = cluster.start_worker("gen"), asyncio.Event()
        suspend = restarted_worker.runtime.suspend

        async def wait_and_suspend(policy):
            await release_event.wait()
            await suspend(policy)

        restarted_worker.runtime.suspend = wait_and_suspend
        await wait_until(lambda: len(cluster.router.dispatcher.registry.workers) == 2)
        await assert_serves_without_worker(cluster, restarted_worker, NEW_CHECKPOINT, 1)
        release_event.set()
        await wait_until_all_serve(cluster, 1)
        block_pool = cluster.gen[0].runtime.engines.block_pool
        assert block_pool.get_cached_block_hashes(), "a suspension resets the prefix cache"
        await cluster.gen[0].kill()
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)


async def test_restarted_worker_without_peers_waits_for_complete_update():
    async with start_cluster_with_admin(ctx=0, failover_timeout_s=0) as (cluster, admin):
        await admin.update_weights(NEW_CHECKPOINT)
        await cluster.gen[0].kill()
        await cluster.add_worker("gen")
        await wait_until(lambda: len(cluster.router.dispatcher.registry.workers) == 1)
        with pytest.raises(KvbatonError, match="no generation worker"):
            await cluster.generate_tokens(PROMPT, 1)
        with pytest.raises(KvbatonError, match="send all tensors"):
            await admin.update_weights(load_partial_update(), partial=True)
        assert await admin.update_weights(NEW_CHECKPOINT) == 2
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 2)


async def test_corrupt_weights_are_not_served_or_exported_until_complete_update():
    async with start_cluster_with_admin(ctx=0) as (cluster, admin):
        runtime, should_fail = cluster.gen[0].runtime, True
        inject_update_failure(runtime, lambda: should_fail)
        with pytest.raises(KvbatonError, match="failed on every worker"):
            await admin.update_weights(NEW_CHECKPOINT)
        should_fail = False
        await admin.wake()
        assert runtime.is_suspended
        with pytest.raises(KvbatonError, match="send all tensors"):
            await admin.update_weights(load_partial_update(), partial=True)
        async with open_weights_channel(runtime) as channel:
            requests = [
                pb.VisitRequest(hello=encode_peer_info(runtime.get_peer_info())),
                pb.VisitRequest(export={}),
            ]
            call = WorkerWeightsServiceStub(channel).Visit(
                iter(requests), metadata=build_token_metadata(get_cluster_token())
            )
            _, export_response = [response async for response in call]
        assert export_response.error
        assert not export_response.HasField("parcel")
        queued_request = asyncio.create_task(assert_serves_weights(cluster, NEW_CHECKPOINT, 1))
        await admin.update_weights(NEW_CHECKPOINT)
        await queued_request


async def test_worker_with_minority_fingerprint_is_reported_and_resynchronized():
    async with start_cluster_with_admin(ctx=0, gen=3) as (cluster, admin):
        executor = cluster.gen[0].runtime.executor
        update_weights = executor.update_weights

        def load_stale_checkpoint(source, version):
            update_weights(OLD_CHECKPOINT if source == NEW_CHECKPOINT else source, version)

        executor.update_weights = load_stale_checkpoint
        with pytest.raises(PartialUpdateError, match="its fingerprint is") as exc_info:
            await admin.update_weights(NEW_CHECKPOINT)
        await wait_until_all_serve(cluster, exc_info.value.version)
        for worker in cluster.gen[1:]:
            await worker.kill()
        await assert_serves_weights(cluster, NEW_CHECKPOINT, exc_info.value.version)


async def test_worker_killed_during_stream_does_not_fail_other_workers():
    async with (
        start_cluster_with_admin(ctx=0, gen=2) as (cluster, _),
        open_update_call(cluster) as call,
    ):
        model, staging_event = cluster.gen[0].runtime.executor.model, threading.Event()
        validate_shapes = model.validate_shapes

        def validate_and_signal(shapes):
            validate_shapes(shapes)
            staging_event.set()

        model.validate_shapes = validate_and_signal
        batches = encode_weight_batches(load_tensors(NEW_CHECKPOINT).items())
        await call.write(pb.UpdateRequest(parcel=next(batches)))
        await wait_until(staging_event.is_set)
        await cluster.gen[0].kill()
        assert len((await commit_update(call)).failures) == 1
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)


async def test_trainer_that_crashes_or_stalls_during_stream_changes_no_weights(monkeypatch):
    monkeypatch.setattr("kvbaton.proto.weights_codec.WEIGHT_BATCH_BYTES", 10_000)

    def yield_tensors_then_raise():
        yield from list(load_tensors(NEW_CHECKPOINT).items())[:-1]
        raise MemoryError

    async with start_cluster_with_admin() as (cluster, admin):
        with pytest.raises(MemoryError):
            await admin.update_weights(yield_tensors_then_raise(), partial=True)
        async with open_update_call(cluster) as stalled_call:
            await stalled_call.write(pb.UpdateRequest(parcel=encode_partial_update()))
            await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)
        async with open_update_call(cluster) as uncommitted_call:
            await uncommitted_call.write(pb.UpdateRequest(parcel=encode_partial_update()))
            await uncommitted_call.done_writing()
            await uncommitted_call.read()
            with pytest.raises(grpc.aio.AioRpcError, match="before its commit"):
                await uncommitted_call.read()
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)
        assert await admin.update_weights(NEW_CHECKPOINT) == 1


async def test_update_cancelled_while_waiting_for_requests_resumes_workers():
    async with start_cluster_with_admin(ctx=0) as (cluster, admin):
        runtime, release_event = cluster.gen[0].runtime, asyncio.Event()
        block_step_until(runtime, step_number=3, is_released=release_event.is_set)
        request_task = asyncio.create_task(assert_serves_weights(cluster, OLD_CHECKPOINT, 0))
        await wait_until(lambda: runtime.engines.block_pool.num_used_blocks)
        update_task = asyncio.create_task(admin.update_weights(NEW_CHECKPOINT))
        await wait_until(lambda: runtime.is_suspended)
        update_task.cancel()
        await wait_until(lambda: not runtime.is_suspended)
        release_event.set()
        await request_task
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)


async def test_update_cancelled_while_writing_still_completes():
    async with start_cluster_with_admin() as (cluster, admin):
        executor = cluster.gen[0].runtime.executor
        update_weights = executor.update_weights
        writing_event, release_event = threading.Event(), threading.Event()

        def wait_and_update(source, version):
            writing_event.set()
            release_event.wait(60)
            update_weights(source, version)

        executor.update_weights = wait_and_update
        update_task = asyncio.create_task(admin.update_weights(load_tensors(NEW_CHECKPOINT)))
        await wait_until(writing_event.is_set)
        update_task.cancel()
        await admin.status()
        release_event.set()
        await wait_until_all_serve(cluster, 1)
        await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)


async def test_malformed_weight_batch_is_rejected_with_reason():
    def modify_chunk(**fields):
        batch = encode_partial_update()
        for name, value in fields.items():
            setattr(batch.pieces[0], name, value)
        return batch

    def replace_data(data):
        return modify_chunk(data=data, checksum=compute_checksum(data))

    (chunk,) = encode_partial_update().pieces
    ipc_tensor = pb.SharedTensor(header=chunk.header, cuda_ipc_handle=bytes(64))
    cases = [
        (modify_chunk(data=bytes([chunk.data[0] ^ 1]) + chunk.data[1:]), "checksum mismatch"),
        (replace_data(chunk.data[:8]), "has 8 of 256 bytes"),
        (replace_data(chunk.data * 2), "more than the 256 bytes"),
        (modify_chunk(offset_bytes=4), "missing or repeated"),
        (pb.Parcel(pieces=[chunk], folder=str(NEW_CHECKPOINT)), "either a directory or"),
        (pb.Parcel(shared=[ipc_tensor]), "requires workers on GPUs"),
    ]
    async with start_cluster_with_admin(ctx=0) as (cluster, _):
        for batch, error_pattern in cases:
            async with open_update_call(cluster) as call:
                await call.write(pb.UpdateRequest(parcel=batch))
                with pytest.raises(grpc.aio.AioRpcError, match=error_pattern):
                    await commit_update(call)
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)


async def test_full_disk_rejects_update_and_suggests_tmpdir(monkeypatch):
    def raise_enospc():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_enospc)
    async with start_cluster_with_admin(ctx=0) as (cluster, admin):
        with pytest.raises(KvbatonError, match=r"nothing was changed.*No space left.*TMPDIR"):
            await admin.update_weights(load_tensors(NEW_CHECKPOINT))
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)


async def test_update_export_and_sleep_require_cluster_token():
    async with (
        LocalCluster(OLD_CHECKPOINT) as cluster,
        WeightsAdmin(cluster.control_address, "wrong") as unauthenticated_admin,
    ):
        for operation in (
            unauthenticated_admin.update_weights(NEW_CHECKPOINT),
            unauthenticated_admin.update_weights(load_tensors(NEW_CHECKPOINT)),
            unauthenticated_admin.sleep(),
        ):
            with pytest.raises(AuthenticationError):
                await operation
        async with open_weights_channel(cluster.gen[0].runtime) as channel:
            call = WorkerWeightsServiceStub(channel).Visit()
            assert await call.code() is grpc.StatusCode.UNAUTHENTICATED
        await assert_serves_weights(cluster, OLD_CHECKPOINT, 0)


async def test_restarted_router_recovers_weights_version_and_sleep_level():
    cluster = LocalCluster(OLD_CHECKPOINT)
    try:
        async with cluster.create_router() as first_router:
            cluster.router = first_router
            cluster.control_address = f"127.0.0.1:{first_router.control_port}"
            await cluster.add_worker("gen")
            async with WeightsAdmin(cluster.control_address) as admin:
                await admin.update_weights(NEW_CHECKPOINT)
                await admin.sleep()
        async with (
            cluster.create_router(control_port=first_router.control_port) as cluster.router,
            WeightsAdmin(cluster.control_address) as admin,
            AsyncClient(f"127.0.0.1:{cluster.router.grpc_port}") as cluster.client,
        ):
            await wait_until(lambda: cluster.router.dispatcher.registry.workers)
            new_runtime = (await cluster.add_worker("gen")).runtime
            await wait_until(lambda: new_runtime.weights_version.version == 1)
            assert new_runtime.is_suspended
            await admin.wake()
            await assert_serves_weights(cluster, NEW_CHECKPOINT, 1)
            assert await admin.update_weights(OLD_CHECKPOINT) == 2
    finally:
        for worker in cluster.workers:
            await worker.kill()

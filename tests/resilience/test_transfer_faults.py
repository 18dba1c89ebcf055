"""A fault during a KV transfer yields the correct output or an error, and leaks no blocks."""

import asyncio
import threading

import grpc
import pytest

from kvbaton.kvtransfer.stream import SERVICE_NAME
from kvbaton.proto.rpc import build_token_metadata, open_channel
from kvbaton.proto.v1 import work_pb2
from support import kv_faults, oracle
from support.cluster import LocalCluster, make_greedy_config
from support.deployments import compute_buffer_size_gb
from support.fault_injection import (
    BackgroundStream,
    assert_output_matches_oracle,
    block_step,
    count_prefilled_tokens,
    count_transfer_failures,
    count_used_blocks,
    make_prompt,
    match_decode,
    match_prefill,
)
from support.polling import wait_until
from support.processes import find_free_ports

PROMPT_A = make_prompt(150, "A")
PROMPT_B = make_prompt(150, "B")
UNUSED_REQUEST_ID = 10**9


async def assert_idle_and_serving(cluster):
    await cluster.wait_until_idle()
    token_ids = await cluster.generate_tokens(PROMPT_A, 4, cache_salt="fresh")
    assert token_ids == oracle.generate_greedy(cluster.model_directory, PROMPT_A, 4)


def intercept_transfer_commands(cluster, ctx):
    """Divert the `Ship` commands for `ctx` to a queue. Return it and the original send function."""
    handle, commands = cluster.get_worker_handle(ctx, "ctx"), asyncio.Queue()
    send_command = handle.send_command

    def send_or_intercept(command):
        if command.HasField("ship"):
            commands.put_nowait(command)
        else:
            send_command(command)

    handle.send_command = send_or_intercept
    return commands, send_command


async def assert_transfer_rejected(ctx, send_command, transfer):
    num_failures_before = ctx.runtime.transceiver.num_failures
    send_command(work_pb2.Order(request_id=UNUSED_REQUEST_ID + num_failures_before, ship=transfer))
    await wait_until(lambda: ctx.runtime.transceiver.num_failures > num_failures_before)


async def test_corrupt_frame_is_counted_and_never_decoded(model, transport):
    expected = oracle.generate_greedy(model, PROMPT_A, 4)
    async with LocalCluster(model, transport=transport) as cluster:
        for fault in kv_faults.FAULTS:
            num_failures_before = count_transfer_failures(cluster)
            with kv_faults.corrupt_frame(fault, frame_index=1) as record:
                token_ids = await cluster.generate_tokens(PROMPT_A, 4, cache_salt=fault)
            assert (record.num_injected, token_ids) == (1, expected), fault
            assert count_transfer_failures(cluster) > num_failures_before
            await cluster.wait_until_idle()
        assert set(cluster.gen[0].runtime.transceiver.transports.values()) == {transport}


async def test_worker_accepts_transfers_after_a_bad_token_and_malformed_bytes(model, transport):
    async with LocalCluster(model, transport=transport) as cluster:
        runtime = cluster.gen[0].runtime
        address = runtime.build_registration("gen").rank_addresses[0]
        async with open_channel(address, runtime.settings) as channel:
            method = channel.stream_stream(f"/{SERVICE_NAME}/Carry")
            for token, code in [
                ("wrong-token", "UNAUTHENTICATED"),
                (runtime.token, "INVALID_ARGUMENT"),
            ]:
                call = method(metadata=build_token_metadata(token))
                with pytest.raises(grpc.aio.AioRpcError, match=code):
                    # Read first: gRPC reports a write that races with a rejection as INTERNAL.
                    await call.read()
                    await call.write(b"\xff\xff\xff")
                    await call.read()
        await assert_idle_and_serving(cluster)
        assert not count_prefilled_tokens(cluster.gen)


async def test_repeated_transfer_failures_fall_back_to_local_prefill(model):
    async with LocalCluster(model) as cluster:
        with kv_faults.corrupt_all_frames("flip_bit"):
            await assert_output_matches_oracle(cluster, PROMPT_A, 4)
        assert count_prefilled_tokens(cluster.gen) == len(PROMPT_A) - 1
        await assert_idle_and_serving(cluster)


@pytest.mark.parametrize("outcome", ["timeout", "cancel"])
async def test_late_frame_does_not_overwrite_reallocated_blocks(model, transport, outcome):
    async with LocalCluster(model, gen=0, transport=transport) as cluster:
        timeout_s = 0.5 if outcome == "timeout" else 60
        gen = await cluster.add_worker(
            "gen", transfer_timeout_s=timeout_s, buffer_size_gb=compute_buffer_size_gb(12)
        )
        with block_step([gen], match_decode(len(PROMPT_B) + 2)) as gate:
            with kv_faults.stall_frame() as stalled:
                first = BackgroundStream(cluster.client, PROMPT_A, make_greedy_config(1))
                await stalled.wait()
                await (first if outcome == "timeout" else first.cancel())
                second = BackgroundStream(cluster.client, PROMPT_B, make_greedy_config(12))
                await gate.wait_until_blocked()
            await asyncio.sleep(0.1)  # The late frame has no observable effect to wait for.
        await second
        assert second.token_ids == oracle.generate_greedy(model, PROMPT_B, 12)
        await assert_idle_and_serving(cluster)


async def test_transfer_with_wrong_tokens_or_a_used_lease_is_rejected(model, transport):
    async with LocalCluster(model, transport=transport) as cluster:
        (ctx,) = cluster.ctx
        commands, send_command = intercept_transfer_commands(cluster, ctx)
        with block_step(cluster.gen, match_decode(len(PROMPT_A) + 2)) as gate:
            stream = BackgroundStream(cluster.client, PROMPT_A, make_greedy_config(12))
            command = await commands.get()
            mismatched = work_pb2.Ship.FromString(command.ship.SerializeToString())
            mismatched.tokens[:] = PROMPT_B
            await assert_transfer_rejected(ctx, send_command, mismatched)
            send_command(command)
            await gate.wait_until_blocked()
            await assert_transfer_rejected(ctx, send_command, command.ship)
        await stream
        assert stream.token_ids == oracle.generate_greedy(model, PROMPT_A, 12)
        assert commands.empty(), "the valid request was retried"
        await cluster.wait_until_idle()


async def test_concurrent_transfers_with_random_delays_stay_independent(model, transport):
    prompts = [make_prompt(20 + seed, seed) for seed in range(50)]
    async with LocalCluster(model, ctx=2, gen=2, transport=transport) as cluster:
        with kv_faults.delay_frames(0.02):
            outputs = await asyncio.gather(
                *(cluster.generate_tokens(prompt, 2) for prompt in prompts)
            )
        assert outputs == [oracle.generate_greedy(model, prompt, 2) for prompt in prompts]
        assert (count_prefilled_tokens(cluster.gen), count_transfer_failures(cluster)) == (0, 0)
        await cluster.wait_until_idle()


async def test_worker_restarted_on_the_same_port_is_a_new_peer(model, transport):
    ctx_port, gen_port, _ = find_free_ports().values()
    async with LocalCluster(model, ctx=0, gen=0, transport=transport) as cluster:
        ctx = await cluster.add_worker("ctx", transfer_port=ctx_port)
        gen = await cluster.add_worker("gen", transfer_port=gen_port)
        commands, send_command = intercept_transfer_commands(cluster, ctx)
        with block_step([gen], match_decode(len(PROMPT_A) + 2)) as gate:
            stream = BackgroundStream(cluster.client, PROMPT_A, make_greedy_config(12))
            send_command(stale_command := await commands.get())
            await (await gate.wait_until_blocked()).kill()
        gen = await cluster.add_worker("gen", transfer_port=gen_port)
        command = await commands.get()
        await assert_transfer_rejected(ctx, send_command, stale_command.ship)
        assert not gen.runtime.transceiver.bytes_received
        send_command(command)
        await stream
        assert stream.token_ids == oracle.generate_greedy(model, PROMPT_A, 12)

        await ctx.kill()
        ctx = await cluster.add_worker("ctx", transfer_port=ctx_port)
        await assert_idle_and_serving(cluster)
        assert ctx.runtime.transceiver.bytes_sent
        assert not count_prefilled_tokens([gen])
        assert len(cluster.router.get_status().workers) == 2


async def test_client_disconnect_cancels_the_request_at_every_stage(model, transport):
    async with LocalCluster(model, transport=transport, max_running_sequences=1) as cluster:
        (ctx,), (gen,) = cluster.ctx, cluster.gen
        long_prompt = make_prompt(600)

        with block_step([ctx], match_prefill(100)) as gate:
            prefilling = BackgroundStream(cluster.client, long_prompt, make_greedy_config(500))
            await gate.wait_until_blocked()
            queued = BackgroundStream(cluster.client, PROMPT_B, make_greedy_config(500))
            await wait_until(lambda: cluster.router.get_status().queued_requests)
            await queued.cancel()
            await wait_until(lambda: not cluster.router.get_status().queued_requests)
            await prefilling.cancel()
            await wait_until(lambda: not ctx.runtime.engine.scheduler.running)
        await cluster.wait_until_idle()
        assert count_prefilled_tokens([ctx]) < 300

        with kv_faults.stall_frame() as stalled:
            transferring = BackgroundStream(cluster.client, PROMPT_B, make_greedy_config(500))
            await stalled.wait()
            await transferring.cancel()
            await cluster.wait_until_idle()
        assert not gen.runtime.engine.num_generated_tokens

        with block_step([gen], match_decode(len(PROMPT_A) + 2)) as gate:
            decoding = BackgroundStream(cluster.client, PROMPT_A, make_greedy_config(500))
            await gate.wait_until_blocked()
            await decoding.cancel()
            await wait_until(lambda: not gen.runtime.engine.scheduler.running)
        await cluster.wait_until_idle()
        assert gen.runtime.engine.num_generated_tokens < 10
        await assert_idle_and_serving(cluster)


async def test_cancel_concurrent_with_ctx_worker_crash_frees_gen_blocks(model, transport):
    async with LocalCluster(model, transport=transport) as cluster:
        with kv_faults.stall_frame(frame_index=1) as stalled:
            stream = BackgroundStream(cluster.client, PROMPT_A, make_greedy_config(4))
            await stalled.wait()
            await asyncio.gather(stream.cancel(), cluster.ctx[0].kill())
            await assert_idle_and_serving(cluster)


async def test_sender_times_out_transfers_to_a_stalled_receiver(model, transport):
    prompts = [make_prompt(60, seed) for seed in range(3)]
    async with LocalCluster(model, ctx=0, transport=transport) as cluster:
        ctx = await cluster.add_worker(
            "ctx", transfer_timeout_s=0.3, buffer_size_gb=compute_buffer_size_gb(8)
        )
        sender, unblock = ctx.runtime.transceiver, threading.Event()
        copier = cluster.gen[0].runtime.transceiver._context.copier
        blocking_task = asyncio.create_task(copier.run(lambda: unblock.wait(60)))
        try:
            outputs = asyncio.gather(*(cluster.generate_tokens(prompt, 2) for prompt in prompts))
            await wait_until(lambda: sender.num_failures >= 3 and not count_used_blocks(ctx))
        finally:
            unblock.set()
        await blocking_task
        assert await outputs == [oracle.generate_greedy(model, prompt, 2) for prompt in prompts]
        await cluster.wait_until_idle()


async def test_rejected_transfer_frees_ctx_blocks_before_the_timeout(model, transport):
    async with LocalCluster(model, transport=transport, transfer_timeout_s=3600) as cluster:
        (ctx,), (gen,) = cluster.ctx, cluster.gen
        with kv_faults.stall_frame() as stalled:
            stream = BackgroundStream(cluster.client, PROMPT_A, make_greedy_config(4))
            await stalled.wait()
            await wait_until(lambda: count_prefilled_tokens([ctx]) == len(PROMPT_A) - 1)
            intercept_transfer_commands(cluster, ctx)
            (receiver,) = gen.runtime.transceiver._receivers.values()
            receiver.fail("injected failure")
            await wait_until(lambda: not count_used_blocks(ctx))
        await stream.cancel()
        await cluster.wait_until_idle()

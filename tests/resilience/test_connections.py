"""TLS, input validation and keepalive on the cluster's internal connections."""

import asyncio
import shutil
import subprocess

import aiohttp
import grpc
import pytest

from kvbaton.client.admin import Admin
from kvbaton.core.cluster_token import get_cluster_token
from kvbaton.core.errors import LaunchError, UnavailableError
from kvbaton.core.settings.base import NodeSettings
from kvbaton.core.tasks import gather_or_cancel
from kvbaton.proto.rpc import (
    build_token_metadata,
    get_control_method_path,
    open_channel,
    open_server,
)
from kvbaton.proto.v1 import control_pb2, work_pb2
from support import oracle
from support.cluster import LocalCluster, make_greedy_config
from support.fault_injection import (
    BackgroundStream,
    count_prefilled_tokens,
    make_prompt,
)
from support.polling import wait_until
from support.routers import assert_router_serves, post_completion, wait_for_worker_count

PROMPT = make_prompt(100)


@pytest.mark.skipif(not shutil.which("openssl"), reason="requires openssl")
async def test_tls_cluster_serves_and_rejects_plaintext_connections(model, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    await asyncio.to_thread(subprocess.run, [*command.split(), *files], check=True)
    tls = {"cluster_tls_cert": cert, "cluster_tls_key": key, "cluster_tls_ca": cert}
    async with (
        LocalCluster(model, **tls) as cluster,
        cluster.create_router(cluster.control_address) as secondary,
    ):
        await wait_for_worker_count(secondary, 2)
        await assert_router_serves(model, secondary, PROMPT)
        assert not count_prefilled_tokens(cluster.gen)
        async with Admin(cluster.control_address, settings=NodeSettings(**tls)) as admin:
            assert len((await admin.status())["workers"]) == 2
        async with Admin(cluster.control_address) as admin:
            with pytest.raises(UnavailableError):
                await admin.status()
        with pytest.raises(LaunchError):
            await cluster.add_worker("gen", start_timeout_s=0.3, **dict.fromkeys(tls))


async def test_request_cannot_specify_a_transfer_address(model):
    connections = []
    listener = await asyncio.start_server(lambda *pair: connections.append(pair), "127.0.0.1")
    host, port = listener.sockets[0].getsockname()
    fields = {
        "destination_addresses": [f"{host}:{port}"],
        "kv_transfer_params": {"do_remote_prefill": True, "remote_host": host, "remote_port": port},
        "bootstrap_host": host,
    }
    async with listener, LocalCluster(model) as cluster, aiohttp.ClientSession(cluster.url) as http:
        for name, value in fields.items():
            async with post_completion(http, model, PROMPT, **{name: value}) as response:
                assert (response.status, (await response.json())["error"]["param"]) == (400, name)
        await assert_router_serves(model, cluster.router, PROMPT)
    assert not connections


def serialize_update(**fields):
    return control_pb2.JoinRequest(report=work_pb2.Report(**fields)).SerializeToString()


@pytest.mark.parametrize(
    "invalid_update",
    [
        b"\xff\xff\xff",
        serialize_update(tokens={"request_ids": [1], "choices": [0, 0], "token_ids": [5]}),
        serialize_update(tokens={"request_ids": [1], "choices": [9], "token_ids": [5]}),
        serialize_update(finished=[{"request_id": 1}]),
        serialize_update(leases=[{"request_id": 1}]),
        serialize_update(cache={"stored": range(5000)}),
    ],
    ids=["bytes", "arrays", "choice", "reason", "lease", "cache"],
)
async def test_invalid_update_disconnects_the_worker_and_fails_over(model, invalid_update):
    async with (
        LocalCluster(model, ctx=0, gen=0) as cluster,
        open_channel(cluster.control_address, NodeSettings()) as channel,
    ):
        worker = await cluster.add_worker("gen")
        registration = worker.runtime.build_registration("gen")
        await worker.kill()
        await wait_for_worker_count(cluster.router, 0)
        call = channel.stream_stream(get_control_method_path("Join"))(
            metadata=build_token_metadata(get_cluster_token())
        )
        await call.write(control_pb2.JoinRequest(introduction=registration).SerializeToString())
        await call.read()
        stream = BackgroundStream(cluster.client, PROMPT, make_greedy_config(20))
        await wait_until(lambda: any(cluster.router.dispatcher.attempts.values()))
        await call.write(invalid_update)
        with pytest.raises(grpc.aio.AioRpcError, match="INVALID_ARGUMENT"):
            while await call.read():
                pass
        await cluster.add_worker("gen")
        await stream
        assert stream.token_ids == oracle.generate_greedy(model, PROMPT, 20)


async def test_idle_call_survives_many_keepalive_intervals():
    settings, peers = NodeSettings(peer_timeout_s=0.5), []

    async def handle_wait(delay_s, call):
        peers.append(call.peer())
        await asyncio.sleep(float(delay_s))
        return b"done"

    server, port = open_server(settings, 0, "token")
    methods = {"Wait": grpc.unary_unary_rpc_method_handler(handle_wait)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    await server.start()
    try:
        async with open_channel(f"127.0.0.1:{port}", settings) as channel:
            call_wait = channel.unary_unary("/test/Wait")
            for delay_s in (b"3", b"0"):
                assert await call_wait(delay_s, metadata=build_token_metadata("token")) == b"done"
    finally:
        await server.stop(None)
    assert peers[0] == peers[1]


async def test_gather_or_cancel_keeps_a_cancellation_that_races_with_an_error():
    """Otherwise a worker that is stopped just as its connection fails would reconnect."""
    cleanup_started = asyncio.Event()

    async def raise_error():
        await asyncio.sleep(0)
        raise EOFError

    async def clean_up_slowly():
        try:
            await asyncio.Future()
        finally:
            cleanup_started.set()
            await asyncio.sleep(0.05)

    task = asyncio.create_task(gather_or_cancel(raise_error(), clean_up_slowly()))
    await cleanup_started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()

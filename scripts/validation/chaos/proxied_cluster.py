"""An in-process router, and worker processes whose connections pass through TCP proxies."""

import asyncio
import contextlib
import multiprocessing
import os
import secrets
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from kvbaton import AsyncClient
from kvbaton.client.admin import Admin
from kvbaton.cluster.entrypoints import serve_worker
from kvbaton.cluster.process import run_as_process_main
from kvbaton.core.errors import KvbatonError
from kvbaton.core.handshake import Role
from kvbaton.core.settings.roles import RouterSettings, WorkerSettings
from kvbaton.router.server import Router

WORKER_ROLES: tuple[Role, ...] = ("gen", "gen", "gen", "ctx", "ctx")
PEER_TIMEOUT_S = 2.0
WAIT_TIMEOUT_S = 120.0
# A worker listens on the first host and advertises the second, where a proxy has the same port.
_WORKER_HOST = "127.0.0.3"
_PROXY_HOST = "127.0.0.2"
_POLL_INTERVAL_S = 0.02

_process_context = multiprocessing.get_context("forkserver")


class TcpProxy:
    """Forwards data while `connected` is set. Otherwise it stalls, as a network partition does."""

    def __init__(self) -> None:
        self.connected = asyncio.Event()

    async def start(self, target_host: str, target_port: int | None = None) -> int:
        """Listen on a free port and return it. `target_port` defaults to that same port."""

        async def handle_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
                target_reader, target_writer = await asyncio.open_connection(
                    target_host, target_port or port
                )
                await asyncio.gather(
                    self._forward_data(reader, target_writer),
                    self._forward_data(target_reader, writer),
                )

        self._server = await asyncio.start_server(handle_client, _PROXY_HOST)
        port: int = self._server.sockets[0].getsockname()[1]
        return port

    async def _forward_data(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, RuntimeError):
            while data := await reader.read(1 << 16):
                await self.connected.wait()
                writer.write(data)
                await writer.drain()


class ProxiedWorker:
    """A restartable worker process behind two proxies, which are initially partitioned."""

    def __init__(self, role: Role, model: str, token: str) -> None:
        self.role = role
        self.control_proxy = TcpProxy()
        self.kv_proxy = TcpProxy()
        self._model = model
        self._token = token

    async def start_proxies(self, router_control_port: int) -> None:
        control_proxy_port = await self.control_proxy.start("127.0.0.1", router_control_port)
        self._router_address = f"{_PROXY_HOST}:{control_proxy_port}"
        self._settings = WorkerSettings(
            model=self._model,
            device="cpu",
            dtype="float32",
            buffer_size_gb=0.25,
            max_step_tokens=128,
            host=_WORKER_HOST,
            advertised_host=_PROXY_HOST,
            transfer_port=await self.kv_proxy.start(_WORKER_HOST),
            peer_timeout_s=PEER_TIMEOUT_S,
            transfer_timeout_s=PEER_TIMEOUT_S,
        )

    async def start_process(self) -> None:
        arguments = (self.role, self._settings, self._router_address, self._token)
        self.process = _process_context.Process(target=_run_worker, args=arguments, daemon=True)
        await asyncio.to_thread(self.process.start)

    def connect_proxies(self) -> None:
        self.control_proxy.connected.set()
        self.kv_proxy.connected.set()

    def send_signal(self, signal_number: signal.Signals) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, signal_number)

    async def wait_for_exit(self) -> int | None:
        """Return the exit status of the process."""
        await wait_until(lambda: not self.process.is_alive(), f"pid {self.process.pid} to exit")
        return self.process.exitcode


@dataclass(frozen=True)
class ProxiedCluster:
    router: Router
    workers: list[ProxiedWorker]
    client: AsyncClient
    admin: Admin

    async def wait_until_registered(self) -> None:
        def are_all_registered() -> bool:
            registered_pids = {worker.pid for worker in self.router.get_status().workers}
            return registered_pids == {worker.process.pid for worker in self.workers}

        await wait_until(are_all_registered, "all workers to register")

    async def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            status = self.router.get_status()
            loads = [worker.load for worker in status.workers]
            is_busy = any(load.blocks_used or load.running or load.waiting for load in loads)
            return len(loads) == len(self.workers) and not status.queued_requests and not is_busy

        await wait_until(is_idle, "all blocks to be freed")


@contextlib.asynccontextmanager
async def start_proxied_cluster(model: str) -> AsyncIterator[ProxiedCluster]:
    """Start a router and its workers. A worker can register after its `connect_proxies` call."""
    # The fork server preloads torch, so that a replacement worker starts quickly.
    _process_context.set_forkserver_preload([__name__, "kvbaton.cluster.worker_process"])
    token = secrets.token_urlsafe(16)
    settings = RouterSettings(
        model=model,
        port=0,
        grpc_port=0,
        control_port=0,
        local_prefill_max_tokens=16,
        peer_timeout_s=PEER_TIMEOUT_S,
    )
    workers = [ProxiedWorker(role, model, token) for role in WORKER_ROLES]
    async with Router(settings, token) as router, contextlib.AsyncExitStack() as stack:
        for worker in workers:
            await worker.start_proxies(router.control_port)
            await worker.start_process()
            stack.callback(worker.send_signal, signal.SIGKILL)
        async with (
            AsyncClient(f"127.0.0.1:{router.grpc_port}") as client,
            Admin(f"127.0.0.1:{router.control_port}", token) as admin,
        ):
            yield ProxiedCluster(router, workers, client, admin)


async def wait_until(condition: Callable[[], bool], description: str) -> None:
    deadline = time.monotonic() + WAIT_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise KvbatonError(f"timed out after {WAIT_TIMEOUT_S:g} s waiting for {description}")
        await asyncio.sleep(_POLL_INTERVAL_S)


def _run_worker(role: Role, settings: WorkerSettings, router_address: str, token: str) -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with run_as_process_main(role):
        serve_worker({role: settings}, router_address, token)

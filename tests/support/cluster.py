"""A router and workers that run in the test's own process and communicate over real sockets."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from kvbaton import AsyncClient, SamplingConfig
from kvbaton.cluster.worker_process import serve_roles
from kvbaton.core.cluster_token import get_cluster_token
from kvbaton.core.settings.roles import RouterSettings, WorkerSettings
from kvbaton.router.dispatch.worker_handle import format_worker_id
from kvbaton.router.server import Router
from kvbaton.worker.runtime import WorkerRuntime
from support.polling import wait_until

ROUTER_DEFAULTS = {
    "port": 0,
    "grpc_port": 0,
    "control_port": 0,
    "local_prefill_max_tokens": 0,
    "rejoin_window_s": 0,
    "peer_timeout_s": 60,
}
WORKER_DEFAULTS = {
    "device": "cpu",
    "dtype": "float32",
    "buffer_size_gb": 0.01,
    "max_step_tokens": 64,
    "peer_timeout_s": 60,
}


def make_greedy_config(max_tokens, **options):
    """Return a config for greedy sampling that ignores EOS, unless `options` override either."""
    return SamplingConfig(
        **{"temperature": 0, "ignore_eos": True, **options}, max_tokens=max_tokens
    )


@dataclass
class LocalWorker:
    """A worker that runs as `task`. Setting `shutdown_event` drains it, as SIGTERM would."""

    runtime: WorkerRuntime
    task: asyncio.Task
    shutdown_event: asyncio.Event

    async def kill(self):
        self.task.cancel()
        await asyncio.wait([self.task])


class LocalCluster:
    """An async context manager that runs a router, `ctx` context workers and `gen` generation ones.

    Each of `settings` applies to the router, the workers or both, wherever that field exists. By
    default `local_prefill_max_tokens` is 0, so that every prompt needs a KV transfer.
    """

    def __init__(self, model_directory, ctx=1, gen=1, **settings):
        self.model_directory = model_directory
        self.workers = []
        self._worker_counts = {"ctx": ctx, "gen": gen}
        self._settings = {"model": str(model_directory), **settings}
        unknown = set(settings) - {*RouterSettings.model_fields, *WorkerSettings.model_fields}
        assert not unknown, f"unknown settings: {unknown}"

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            self.router = await stack.enter_async_context(self.create_router())
            self.control_address = f"127.0.0.1:{self.router.control_port}"
            self.url = f"http://127.0.0.1:{self.router.http_port}"
            self.grpc_address = f"127.0.0.1:{self.router.grpc_port}"
            stack.push_async_callback(self._kill_workers)
            self.ctx = [await self.add_worker("ctx") for _ in range(self._worker_counts["ctx"])]
            self.gen = [await self.add_worker("gen") for _ in range(self._worker_counts["gen"])]
            self.client = await stack.enter_async_context(AsyncClient(self.grpc_address))
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._exit_stack.aclose()

    def create_router(self, primary_address=None, **overrides):
        settings = self._build_settings(RouterSettings, ROUTER_DEFAULTS, overrides)
        return Router(settings, get_cluster_token(), primary_address)

    def start_worker(self, *roles, router_address=None, token=None, **overrides):
        """Start a worker without waiting for it to register."""
        settings = self._build_settings(WorkerSettings, WORKER_DEFAULTS, overrides)
        runtime = WorkerRuntime(
            settings, Path(settings.model), token or get_cluster_token(), colocated=len(roles) > 1
        )
        shutdown_event = asyncio.Event()
        task = asyncio.create_task(
            serve_roles(runtime, roles, router_address or self.control_address, shutdown_event)
        )
        worker = LocalWorker(runtime, task, shutdown_event)
        self.workers.append(worker)
        return worker

    async def add_worker(self, *roles, **overrides):
        """Start a worker and wait until it has registered, or raise its startup error."""
        worker = self.start_worker(*roles, **overrides)
        await wait_until(
            lambda: worker.task.done() or all(self.get_worker_handle(worker, r) for r in roles)
        )
        if worker.task.done():
            worker.task.result()
        return worker

    def get_worker_handle(self, worker, role="gen"):
        """Return the router's handle for `worker`, or None if it is not registered in `role`."""
        worker_id = format_worker_id(role, worker.runtime.get_peer_info().instance_id)
        return self.router.dispatcher.registry.workers.get(worker_id)

    async def generate_tokens(self, prompt, max_tokens, **options):
        reply = await self.client.generate(prompt, make_greedy_config(max_tokens, **options))
        return list(reply.outputs[0].token_ids)

    async def wait_until_idle(self):
        """Wait until all requests have ended, and assert that no block or load count has leaked."""

        # Evaluated at each poll: the router can see a disconnect before the worker's task ends.
        def get_live_runtimes():
            return [worker.runtime for worker in self.workers if not worker.task.done()]

        def is_busy(runtime):
            return runtime.engines.block_pool.num_used_blocks or runtime.get_load_stats().waiting

        await wait_until(lambda: not any(map(is_busy, get_live_runtimes())))
        for runtime in get_live_runtimes():
            runtime.engines.block_pool.check_invariants([])
        dispatcher = self.router.dispatcher
        await wait_until(lambda: not any(dispatcher.attempts.values()))
        for handle in dispatcher.registry.workers.values():
            counts = handle.num_sequences, handle.backlog_tokens, handle.unadmitted_tokens
            assert (*counts, handle.pending_hashes) == (0, 0, 0, {})

    def _build_settings(self, settings_type, defaults, overrides):
        shared = {k: v for k, v in self._settings.items() if k in settings_type.model_fields}
        return settings_type(**{**defaults, **shared, **overrides})

    async def _kill_workers(self):
        for worker in self.workers:
            await worker.kill()
            if not worker.task.cancelled():
                worker.task.exception()  # Suppresses asyncio's "never retrieved" warning.

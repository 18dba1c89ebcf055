"""The measurements of the router benchmark."""

import asyncio
import contextlib
import logging
import random
import statistics
import time
from collections.abc import AsyncIterator
from typing import Any

import psutil

from kvbaton.bench.load.raw_http import RawHttpLoad
from kvbaton.core.handshake import PeerInfo, Role
from kvbaton.core.request import TokenizedRequest
from kvbaton.core.sampling import SamplingConfig
from kvbaton.core.settings.roles import RouterSettings
from kvbaton.models.config_loader import load_config
from kvbaton.models.hub import resolve_model
from kvbaton.models.tokenizer import compute_tokenizer_fingerprint, load_tokenizer
from kvbaton.proto.v1 import work_pb2
from kvbaton.router.dispatch.dispatcher import Dispatcher
from kvbaton.router.dispatch.worker_load import HashedPrompt
from kvbaton.router.dispatch.worker_registry import WorkerRegistry
from kvbaton.scheduler.block_hash import compute_root_hash

from ...support.processes import get_cpu_time_s, start_router_process
from .fake_worker import (
    LAYOUT,
    MAX_MODEL_LEN,
    NUM_BLOCKS,
    PEER_TIMEOUT_S,
    PROMPT_TOKENS,
    WEIGHTS,
    FakeWorker,
    build_registration,
)

# The text of every generated token. It occurs nowhere else in a response, so it can be counted.
_TOKEN_TEXT = "~"
_NUM_ROUTING_SAMPLES = 500
_CONNECT_BATCH_SIZE = 500
_REQUEST_CONCURRENCY = 128


class RouterBenchmark:
    def __init__(self, model: str) -> None:
        model_directory = resolve_model(model, weights=False)
        config, tokenizer = load_config(model_directory), load_tokenizer(model_directory)
        fingerprint = compute_tokenizer_fingerprint(tokenizer)
        self._cluster_info = PeerInfo(config.get_handshake_fields(), fingerprint)
        (self._token_id,) = tokenizer.encode(_TOKEN_TEXT, add_special_tokens=False).ids
        self._settings = RouterSettings(
            model=model, local_prefill_max_tokens=0, peer_timeout_s=PEER_TIMEOUT_S
        )

    def measure_routing(self, num_workers: int, prompt_tokens: int) -> dict[str, Any]:
        """Time `Dispatcher.submit`. Every worker has the first half of every prompt cached."""
        registry = WorkerRegistry(self._cluster_info)
        dispatcher = Dispatcher(self._settings, registry)
        prefix = list(random.randbytes(prompt_tokens // 2))
        hashed_prefix = HashedPrompt(prefix, compute_root_hash(WEIGHTS, ""))
        prefix_hashes = hashed_prefix.get_block_hashes(LAYOUT.block_size_tokens)
        for role in _assign_roles(num_workers):
            worker = registry.validate_worker(build_registration(self._cluster_info, role))
            dispatcher.add_worker(worker)
            other_hashes = (random.getrandbits(64) for _ in range(NUM_BLOCKS - len(prefix_hashes)))
            worker.apply_cache_events(work_pb2.CacheEvents(stored=[*prefix_hashes, *other_hashes]))
        sampling, durations_ms = SamplingConfig(max_tokens=16, seed=0), []
        for _ in range(_NUM_ROUTING_SAMPLES):
            suffix = list(random.randbytes(prompt_tokens - len(prefix)))
            request = TokenizedRequest(prefix + suffix, sampling)
            start_time = time.thread_time()
            stream = dispatcher.submit(request)
            durations_ms.append(1000 * (time.thread_time() - start_time))
            assert not dispatcher.get_status().queued_requests
            stream.close()
        return {
            "workers": len(registry.workers),
            "prompt_tokens": prompt_tokens,
            "median_ms": statistics.median(durations_ms),
            "p99_ms": statistics.quantiles(durations_ms, n=100)[-1],
        }

    async def measure_streams(
        self, num_workers: int, num_streams: int, tokens_per_s: int, duration_s: float
    ) -> dict[str, Any]:
        """Offer `tokens_per_s` over all streams, and measure for `duration_s` after a warm-up."""
        async with self._start_cluster(num_workers) as (url, router, workers):
            load = self._create_load(url, MAX_MODEL_LEN // 2, num_streams)
            with contextlib.closing(load):
                while count := min(_CONNECT_BATCH_SIZE, num_streams - load.num_started):
                    await load.connect(count)
                    await load.wait_until(lambda: load.num_started == load.num_connections)
                step_interval_s = num_streams / tokens_per_s
                decode_loops = asyncio.gather(
                    *(worker.run_decode_loop(step_interval_s) for worker in workers)
                )
                await asyncio.sleep(duration_s / 5)
                start = (time.monotonic(), get_cpu_time_s(router), load.num_tokens)
                await asyncio.sleep(duration_s)
                end = (time.monotonic(), get_cpu_time_s(router), load.num_tokens)
                decode_loops.cancel()
                await asyncio.gather(decode_loops, return_exceptions=True)
                elapsed_s, cpu_s, num_tokens = (b - a for a, b in zip(start, end, strict=True))
                return {
                    "streams": num_streams - load.num_errors,
                    "offered_tokens_per_s": tokens_per_s,
                    "tokens_per_s": num_tokens / elapsed_s,
                    "router_cores": cpu_s / elapsed_s,
                    "router_cpu_us_per_token": 1e6 * cpu_s / num_tokens,
                    "router_mib": _get_rss_mib(router),
                }

    async def measure_requests(self, num_requests: int) -> dict[str, Any]:
        """Send one-token requests in a closed loop, and sample memory after every tenth of them."""
        rss_samples_mib = []
        async with self._start_cluster(num_workers=4) as (url, router, _):
            load = self._create_load(url, 1, num_requests)
            start_time, start_cpu_s = time.monotonic(), get_cpu_time_s(router)
            with contextlib.closing(load):
                await load.connect(_REQUEST_CONCURRENCY)
                for decile in range(1, 11):
                    min_completed = num_requests * decile / 10
                    await load.wait_until(lambda: load.num_completed >= min_completed)  # noqa: B023
                    rss_samples_mib.append(_get_rss_mib(router))
            elapsed_s, cpu_s = time.monotonic() - start_time, get_cpu_time_s(router) - start_cpu_s
            return {
                "requests": load.num_completed,
                "tokens": load.num_tokens,
                "requests_per_s": num_requests / elapsed_s,
                "router_cpu_us_per_request": 1e6 * cpu_s / num_requests,
                "router_mib_at_each_tenth": rss_samples_mib,
            }

    def _create_load(self, url: str, max_tokens: int, num_requests: int) -> RawHttpLoad:
        return RawHttpLoad(
            url,
            self._settings.model,
            prompt_tokens=PROMPT_TOKENS,
            max_tokens=max_tokens,
            num_requests=num_requests,
            token_text=_TOKEN_TEXT,
        )

    @contextlib.asynccontextmanager
    async def _start_cluster(
        self, num_workers: int
    ) -> AsyncIterator[tuple[str, psutil.Process, list[FakeWorker]]]:
        """Yield the router's URL, its process and the workers, once all have registered."""
        peers: dict[str, FakeWorker] = {}
        workers = [
            FakeWorker(self._cluster_info, role, self._token_id, peers)
            for role in _assign_roles(num_workers)
        ]
        with start_router_process(self._settings, log_level=logging.ERROR) as cluster:
            tasks = [asyncio.create_task(w.serve_router(cluster.control_address)) for w in workers]
            try:
                async with asyncio.timeout(PEER_TIMEOUT_S):
                    for worker in workers:
                        await worker.registered.wait()
                yield cluster.url, psutil.Process(cluster.pid), workers
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)


def _assign_roles(num_workers: int) -> list[Role]:
    return ["ctx" if index % 8 == 1 else "gen" for index in range(num_workers)]


def _get_rss_mib(process: psutil.Process) -> int:
    return process.memory_info().rss >> 20

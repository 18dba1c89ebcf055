"""Injects faults while a workload runs, and checks every reply against its baseline."""

import asyncio
import itertools
import random
import signal
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvbaton.core.errors import KvbatonError

from .proxied_cluster import (
    PEER_TIMEOUT_S,
    WAIT_TIMEOUT_S,
    WORKER_ROLES,
    ProxiedCluster,
    ProxiedWorker,
    wait_until,
)
from .workload import OPTION_SETS, CaseResult, ChaosWorkload

_FAULT_TYPES = ("kill", "drain", "suspend", "partition")
# Rounds alternate between faults that exceed the heartbeat timeout and transient ones.
_FAULT_DURATIONS_S = (1.5 * PEER_TIMEOUT_S, 0.25 * PEER_TIMEOUT_S)
_CANCEL_PROBABILITY = 0.05
_REQUESTS_PER_CASE = 10


@dataclass
class FaultPeriod:
    """The time from one fault to the next, and the maximum inter-token latency within it."""

    name: str
    start_time: float
    max_itl_s: float = 0.0


class ChaosRun:
    """One run on `cluster`. Each violated expectation adds a line to `problems`."""

    def __init__(self, cluster: ProxiedCluster, seed: int) -> None:
        self.problems: list[str] = []
        self._cluster = cluster
        self._seed = seed
        self._workload = ChaosWorkload(cluster.client, seed, self._record_chunk_interval)
        self._outcome_counts: Counter[str] = Counter()
        self._periods = [FaultPeriod("none", 0.0)]

    async def run(self, min_requests: int, concurrency: int) -> None:
        """Send requests until `min_requests` were sent and one round of faults is complete."""
        num_cases = max(len(OPTION_SETS), min_requests // _REQUESTS_PER_CASE)
        baselines = await self._generate_baselines(num_cases)
        for worker in self._cluster.workers:
            worker.connect_proxies()
        await self._cluster.wait_until_registered()
        round_completed, request_indices = asyncio.Event(), itertools.count()

        async def run_client() -> None:
            while (index := next(request_indices)) < min_requests or not round_completed.is_set():
                await self._check_request(index, baselines)

        clients = asyncio.gather(*(run_client() for _ in range(concurrency)))
        try:
            await self._inject_faults(clients.done, round_completed)
        finally:
            clients.cancel()
        await clients
        await self._check_clean_shutdown()

    def build_summary(self) -> dict[str, Any]:
        max_itls_ms: dict[str, list[float]] = defaultdict(list)
        for period in self._periods:
            max_itls_ms[period.name].append(1000 * period.max_itl_s)
        return {
            **self._outcome_counts,
            "failovers": self._cluster.router.dispatcher.num_failovers,
            "faults": {
                name: {
                    "count": len(values_ms),
                    "median_max_itl_ms": round(statistics.median(values_ms)),
                    "max_itl_ms": round(max(values_ms)),
                }
                for name, values_ms in sorted(max_itls_ms.items())
            },
            "problems": self.problems,
        }

    async def _generate_baselines(self, num_cases: int) -> list[CaseResult]:
        """Run each case on a single generation worker, without prefix cache hits."""
        self._cluster.workers[0].connect_proxies()
        await wait_until(lambda: self._cluster.router.is_healthy, "the first worker to register")
        baselines = await asyncio.gather(
            *(self._workload.run_case(index, f"baseline {index}") for index in range(num_cases))
        )
        self._periods[0].max_itl_s = 0.0  # The baselines are not part of the measurement.
        return baselines

    async def _check_request(self, request_index: int, baselines: list[CaseResult]) -> None:
        rng = random.Random(f"{self._seed} request {request_index}")
        case_index = rng.randrange(len(baselines))
        cancel_after_s = rng.uniform(0, 0.3) if rng.random() < _CANCEL_PROBABILITY else None
        cache_salt = rng.choice(["shared", str(request_index)])
        name = f"request {request_index} (case {case_index})"
        try:
            async with asyncio.timeout(cancel_after_s):
                result = await self._workload.run_case(case_index, cache_salt)
        except TimeoutError:
            self._outcome_counts["cancelled"] += 1
        except KvbatonError as error:
            self.problems.append(f"{name} failed: {error}")
        else:
            self._outcome_counts["completed"] += 1
            if not result.matches(baselines[case_index]):
                self.problems.append(f"{name} differs from its baseline")

    def _record_chunk_interval(self, start_time: float, end_time: float) -> None:
        midpoint = (start_time + end_time) / 2
        period = next(period for period in reversed(self._periods) if period.start_time < midpoint)
        period.max_itl_s = max(period.max_itl_s, end_time - start_time)

    async def _inject_faults(
        self, should_stop: Callable[[], bool], round_completed: asyncio.Event
    ) -> None:
        """Inject one fault at a time. A round covers each pair of role and fault type once."""
        rng = random.Random(f"{self._seed} faults")
        faults = list(itertools.product(sorted(set(WORKER_ROLES)), _FAULT_TYPES))
        await asyncio.sleep(PEER_TIMEOUT_S / 2)  # The fault-free period.
        for duration_s in itertools.cycle(_FAULT_DURATIONS_S):
            for role, fault_type in rng.sample(faults, len(faults)):
                if should_stop():
                    return
                worker = rng.choice([w for w in self._cluster.workers if w.role == role])
                name = f"{fault_type} {role}"
                self._periods.append(FaultPeriod(name, time.monotonic()))
                print(f"after {self._outcome_counts.total()} requests: {name}", file=sys.stderr)
                await self._inject_fault(worker, fault_type, duration_s, rng)
                await self._cluster.wait_until_registered()
                await asyncio.sleep(rng.uniform(0.1, 0.5))
            round_completed.set()

    async def _inject_fault(
        self, worker: ProxiedWorker, fault_type: str, duration_s: float, rng: random.Random
    ) -> None:
        match fault_type:
            case "kill":
                worker.send_signal(signal.SIGKILL)
                await self._check_exit_status(worker, -signal.SIGKILL)
                await worker.start_process()
            case "drain":
                if rng.random() < 0.5:
                    worker.send_signal(signal.SIGTERM)
                else:
                    await self._cluster.admin.drain(str(worker.process.pid), WAIT_TIMEOUT_S)
                await self._check_exit_status(worker, 0)
                await worker.start_process()
            case "suspend":
                worker.send_signal(signal.SIGSTOP)
                await asyncio.sleep(duration_s)
                worker.send_signal(signal.SIGCONT)
            case "partition":
                control, kv = worker.control_proxy, worker.kv_proxy
                for proxy in rng.choice([[control], [kv], [control, kv]]):
                    proxy.connected.clear()
                await asyncio.sleep(duration_s)
                worker.connect_proxies()

    async def _check_exit_status(self, worker: ProxiedWorker, expected_status: int) -> None:
        if (status := await worker.wait_for_exit()) != expected_status:
            self.problems.append(
                f"a {worker.role} worker exited with status {status}; expected {expected_status}"
            )

    async def _check_clean_shutdown(self) -> None:
        await self._cluster.wait_until_idle()
        for worker in self._cluster.workers:
            worker.send_signal(signal.SIGTERM)
        for worker in self._cluster.workers:
            await self._check_exit_status(worker, 0)

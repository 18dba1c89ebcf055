"""Prometheus metrics for the whole cluster. Label values never come from a request."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ...core.reply import Usage
from ...core.request import StageTimes
from ...proto.codec import ROLE_FROM_WIRE
from ...proto.v1.control_pb2 import StatusResponse
from .backend import GenerationBackend

# The values of the labels `door` and `outcome`.
PROTOCOLS = ("http", "grpc")
OUTCOMES = ("ok", "cancelled", "invalid", "unauthenticated", "overloaded", "unavailable", "failed")

_BUCKET_BOUNDS_S = [
    float(f"{mantissa}e{exponent}")
    for exponent in range(-3, 3)
    for mantissa in (1, 1.5, 2, 3, 5, 7)
]
# Help texts by field of the `Load` message.
_WORKER_GAUGES = {
    "running": "Running sequences.",
    "waiting": "Sequences in the worker's waiting queue.",
    "blocks_used": "KV cache blocks allocated to requests.",
}
_WORKER_COUNTERS = {
    "prefilled_tokens": "Prompt tokens computed.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Tokens sampled.",
    "preemptions": "Sequences preempted to free KV cache blocks.",
    "kv_bytes_sent": "Bytes of KV cache sent.",
    "kv_bytes_received": "Bytes of KV cache received.",
    "transfer_failures": "KV transfers that were incomplete or failed verification.",
}


class LatencyHistogram:
    """Cheap enough to update per token; prometheus_client's takes a lock and a linear scan."""

    def __init__(self) -> None:
        self._bucket_counts = [0] * (len(_BUCKET_BOUNDS_S) + 1)
        self._sum_s = 0.0

    def observe(self, latency_s: float) -> None:
        self._bucket_counts[bisect_left(_BUCKET_BOUNDS_S, latency_s)] += 1
        self._sum_s += latency_s

    def build_metric(self, name: str, help_text: str) -> Metric:
        bounds = [*map(str, _BUCKET_BOUNDS_S), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._bucket_counts), strict=True))
        return HistogramMetricFamily(f"kvbaton_{name}_seconds", help_text, buckets, self._sum_s)


class RouterMetrics(Collector):
    def __init__(self, backend: GenerationBackend) -> None:
        self.ttft = LatencyHistogram()
        self.itl = LatencyHistogram()
        self.request_counts = {
            (protocol, outcome): 0 for protocol in PROTOCOLS for outcome in OUTCOMES
        }
        self.num_open_requests = 0
        self._stage_histograms = {name: LatencyHistogram() for name in vars(StageTimes())}
        self._token_counts = Counter(vars(Usage(0, 0, 0)))
        self._backend = backend
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def record_generation(self, usage: Usage, stage_times: StageTimes) -> None:
        self._token_counts.update(vars(usage))
        for name, duration_s in vars(stage_times).items():
            if duration_s:
                self._stage_histograms[name].observe(duration_s)

    def render_exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_request_metrics()
        status = self._backend.get_status()
        for name, help_text, value in (
            ("healthy", "1 if the router can serve requests.", self._backend.is_healthy),
            ("open_requests", "Requests in progress at this router.", self.num_open_requests),
            ("queued_requests", "Requests waiting for a worker.", status.queued_requests),
        ):
            yield GaugeMetricFamily(f"kvbaton_{name}", help_text, value)
        yield CounterMetricFamily(
            "kvbaton_failovers", "Requests resumed on another worker.", self._backend.num_failovers
        )
        yield from _collect_worker_metrics(status)

    def _collect_request_metrics(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "kvbaton_requests", "Finished requests.", labels=("door", "outcome")
        )
        for label_values, count in self.request_counts.items():
            requests.add_metric(label_values, count)
        yield requests
        for name, count in self._token_counts.items():
            yield CounterMetricFamily(f"kvbaton_{name}", f"Sum of {name} in usage.", count)
        yield self.ttft.build_metric("first_token", "Time to first token, from request arrival.")
        yield self.itl.build_metric("token_gap", "Inter-token latency, between streamed outputs.")
        for name, histogram in self._stage_histograms.items():
            stage = name.removesuffix("_s")
            yield histogram.build_metric(stage, f"Duration of the {stage} stage, when nonzero.")


def _collect_worker_metrics(status: StatusResponse) -> Iterator[Metric]:
    labels = ("worker", "role")
    labelled_workers = [
        ((worker.id, ROLE_FROM_WIRE.get(worker.role, "")), worker) for worker in status.workers
    ]
    for metric_class, help_texts in (
        (GaugeMetricFamily, _WORKER_GAUGES),
        (CounterMetricFamily, _WORKER_COUNTERS),
    ):
        for field, help_text in help_texts.items():
            metric = metric_class(f"kvbaton_worker_{field}", help_text, labels=labels)
            for label_values, worker in labelled_workers:
                metric.add_metric(label_values, getattr(worker.load, field))
            yield metric
    blocks = GaugeMetricFamily("kvbaton_worker_blocks", "Total KV cache blocks.", labels=labels)
    for label_values, worker in labelled_workers:
        blocks.add_metric(label_values, worker.num_blocks)
    yield blocks

"""OpenTelemetry spans for a request and its stages. Requires the `otel` extra."""

import time
from collections.abc import Iterable, Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .output_processor import OutputProcessor

_EXPORT_TIMEOUT_S = 5


class RequestTracer:
    """Builds spans from stage times when a request ends, so tracing has no per-token cost."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        resource = Resource.create({"service.name": "kvbaton"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("kvbaton")
        self._model_name = model_name

    def record_request(
        self,
        headers: Mapping[str, str],
        arrival_time: float,
        outcome: str,
        output_processors: Iterable[OutputProcessor],
    ) -> None:
        """Emit spans under the trace context in `headers`. `arrival_time` is a monotonic time."""
        clock_offset_s = time.time() - time.monotonic()

        def convert_to_epoch_ns(monotonic_time: float) -> int:
            return round((monotonic_time + clock_offset_s) * 1e9)

        request_span = self._tracer.start_span(
            "generate",
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {"gen_ai.request.model": self._model_name, "kvbaton.outcome": outcome},
            start_time=convert_to_epoch_ns(arrival_time),
        )
        if outcome not in ("ok", "cancelled"):
            request_span.set_status(StatusCode.ERROR, outcome)
        span_context = set_span_in_context(request_span)
        for processor in output_processors:
            timestamp = processor.submit_time
            for name, duration_s in vars(processor.stage_times).items():
                if duration_s:
                    stage, start_ns = name.removesuffix("_s"), convert_to_epoch_ns(timestamp)
                    stage_span = self._tracer.start_span(stage, span_context, start_time=start_ns)
                    timestamp += duration_s
                    stage_span.end(convert_to_epoch_ns(timestamp))
        request_span.end()

    def close(self) -> None:
        """Block until the remaining spans are exported."""
        self._provider.shutdown()

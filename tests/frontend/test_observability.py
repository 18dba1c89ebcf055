"""Prometheus metrics, the Grafana dashboard and OpenTelemetry spans."""

import json
import re
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.core.errors import OverloadedError
from support.frontend import start_frontend

DASHBOARD_PATH = Path(__file__).parents[2] / "deploy" / "grafana.json"


async def scrape_metrics(frontend):
    async with frontend.http.get(f"{frontend.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return [sample for family in families for sample in family.samples]


async def test_metrics_report_request_counts_and_worker_load(frontend):
    await frontend.send_request(prompt="private")
    await frontend.client.generate("XY")
    await frontend.send_invalid_request(prompt="X", private=1)
    frontend.dispatcher.submit_error = OverloadedError("full")
    await frontend.send_request(429, prompt="X")
    samples = await scrape_metrics(frontend)
    values = {
        (sample.name.removeprefix("kvbaton_"), *sample.labels.values()): sample.value
        for sample in samples
    }
    expected = {
        ("requests_total", "http", "ok"): 1,
        ("requests_total", "grpc", "ok"): 1,
        ("requests_total", "http", "invalid"): 1,
        ("requests_total", "http", "overloaded"): 1,
        ("prompt_tokens_total",): sum(
            len(request.prompt) for request in frontend.dispatcher.requests
        ),
        ("completion_tokens_total",): 12,
        ("cached_tokens_total",): 2,
        ("first_token_seconds_count",): 2,
        ("transfer_seconds_bucket", "0.002"): 0,
        ("transfer_seconds_bucket", "0.003"): 2,
        ("open_requests",): 0,
        ("queued_requests",): 7,
        ("failovers_total",): 3,
        ("worker_blocks_used", "gen", "w1"): 5,
        ("worker_blocks", "gen", "w1"): 9,
        ("worker_kv_bytes_received_total", "gen", "w1"): 4096,
    }
    assert {key: values[key] for key in expected} == expected
    assert values["token_gap_seconds_count",] > 0
    assert "private" not in repr(samples)


async def test_dashboard_queries_use_existing_metrics_and_labels(frontend):
    labels = {sample.name: set(sample.labels) for sample in await scrape_metrics(frontend)}
    panels = json.loads(DASHBOARD_PATH.read_text())["panels"]
    queries = [target for panel in panels for target in panel["targets"]]
    assert len(queries) >= len(panels) > 8
    for query in queries:
        names = re.findall(r"kvbaton_\w+", query["expr"])
        groups = re.findall(r"by \((.*?)\)", query["expr"])
        used_labels = {label for group in groups for label in group.split(", ")}
        used_labels |= set(re.findall(r"{{(\w+)}}", query["legendFormat"]))
        assert names
        assert all(used_labels <= labels[name] for name in names), query


async def test_stage_spans_are_children_of_incoming_trace_context():
    trace = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    bodies = []

    async def handle_export(request):
        bodies.append(await request.read())
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", handle_export)
    trace_id, parent_id = "ab" * 16, "cd" * 8
    headers = {"Traceparent": f"00-{trace_id}-{parent_id}-01"}
    async with (
        TestServer(app) as collector,
        start_frontend(otlp_endpoint=str(collector.make_url("/v1/traces"))) as frontend,
        frontend.post({"prompt": "private"}, headers=headers) as response,
    ):
        assert response.status == 200
    spans = {
        span.name: span
        for resource in trace.ExportTraceServiceRequest.FromString(b"".join(bodies)).resource_spans
        for span in resource.scope_spans[0].spans
    }
    root_span = spans.pop("generate")
    assert (root_span.trace_id.hex(), root_span.parent_span_id.hex()) == (trace_id, parent_id)
    assert {span.parent_span_id for span in spans.values()} == {root_span.span_id}
    durations_ms = {
        name: round((span.end_time_unix_nano - span.start_time_unix_nano) / 1e6)
        for name, span in spans.items()
    }
    assert durations_ms == {"queue": 1, "prefill": 2, "transfer": 3, "decode": 4}
    assert b"private" not in b"".join(bodies)

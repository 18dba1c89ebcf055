"""Lists the public names that exist only at run time, by observing the output of real servers."""

import asyncio
import json
import os
import tempfile
from pathlib import Path

import grpc
import msgpack
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.client.admin import Admin
from kvbaton.core import errors
from kvbaton.proto.v1 import control_pb2, control_pb2_grpc
from support import goldens
from support.frontend import MODEL_NAME, start_frontend
from support.processes import find_free_ports, run_command

_COMMON_OPTIONS = {"return_token_ids": True, "prompt_logprobs": 0}
_REQUESTS = {
    "completions": {"prompt": "XY", "logprobs": 0, **_COMMON_OPTIONS},
    "chat/completions": {
        "messages": [{"role": "user", "content": "Hi"}],
        "logprobs": True,
        **_COMMON_OPTIONS,
    },
}
# The keys of these objects are data, not names.
_MAPPING_KEYS = ("top_logprobs", "prompt_logprobs", "transports")


def list_runtime_names():
    return [*asyncio.run(_probe_servers()), *_list_home_files()]


async def _probe_servers():
    names = await _list_status_keys() + await _list_spans()
    async with start_frontend() as frontend:
        for probe in (_list_responses, _list_metrics, _list_benchmark_keys, _list_error_codes):
            names += [name async for name in probe(frontend)]
    return names


def _walk_keys(value, prefix=""):
    """Yield the dotted path of each key in a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from _walk_keys(item, prefix)
    elif isinstance(value, dict):
        for key, child in value.items():
            yield prefix + key
            if key not in _MAPPING_KEYS:
                yield from _walk_keys(child, f"{prefix}{key}.")


async def _list_status_keys():
    class FakeControlServicer(control_pb2_grpc.ControlServiceServicer):
        async def Status(self, _request, _context):
            return goldens.fill_message(control_pb2.StatusResponse())

    server = grpc.aio.server()
    control_pb2_grpc.add_ControlServiceServicer_to_server(FakeControlServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with Admin(f"127.0.0.1:{port}", token="unchecked") as admin:
            return [f"status {key}" for key in _walk_keys(await admin.status())]
    finally:
        await server.stop(None)


async def _list_spans():
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    exported = ExportTraceServiceRequest()

    async def collect_spans(request):
        exported.MergeFromString(await request.read())
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect_spans)
    async with (
        TestServer(app) as collector,
        start_frontend(otlp_endpoint=str(collector.make_url("/v1/traces"))) as frontend,
    ):
        await frontend.send_request(prompt="X")
    names = []
    for resource in exported.resource_spans:
        for span in resource.scope_spans[0].spans:
            names.append(f"span {span.name}")
            names += [f"span {span.name} {attribute.key}" for attribute in span.attributes]
    return names


async def _list_responses(frontend):
    for route, body in _REQUESTS.items():
        for key in _walk_keys(await frontend.send_request(**body)):
            yield f"http POST /v1/{route} {key}"
    for route in ("/health", "/metrics", "/v1/models", f"/v1/models/{MODEL_NAME}"):
        async with frontend.http.get(frontend.url + route, raise_for_status=True) as response:
            yield f"http GET {route}"
            if route == "/v1/models":
                for key in _walk_keys(await response.json()):
                    yield f"http GET {route} {key}"


async def _list_error_codes(frontend):
    cases = [
        ({"model": "unknown"}, None),
        ({}, errors.InvalidRequestError("prompt", "is invalid")),
        ({}, errors.AuthenticationError("wrong key")),
        ({}, errors.OverloadedError("queue is full")),
        ({}, errors.UnavailableError("no worker")),
        ({}, errors.GenerationError("failed")),
    ]
    for options, frontend.dispatcher.submit_error in cases:
        async with frontend.post({"prompt": "X", **options}) as response:
            error = (await response.json())["error"]
        yield f"http error {response.status} {error['type']} {error['code']}"


async def _list_metrics(frontend):
    async with frontend.http.get(f"{frontend.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    for family in (family for family in families if family.name.startswith("kvbaton_")):
        yield f"metric {family.name} {family.type}"
        for sample in family.samples:
            for label, value in sample.labels.items():
                # Bucket bounds and worker ids are data, not names.
                suffix = "" if label in ("le", "worker") else f"={value}"
                yield f"metric {family.name} label {label}{suffix}"


async def _list_benchmark_keys(frontend):
    """List the stored keys that no pydantic schema describes."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["--url", frontend.url, "--output", directory, "--generators", 1]
        arguments += ["--requests", 1, "--prompt-tokens", 4, "--output-tokens", 2]
        status, output = await asyncio.to_thread(run_command, "bench", *arguments)
        assert status == 0, output
        (series,) = json.loads(Path(directory, "results.json").read_text())["series"]  # noqa: ASYNC240
        records = msgpack.unpackb(Path(directory, "records/0001.msgpack").read_bytes())  # noqa: ASYNC240
    for key in series["server"]:
        yield f"stored kvbaton-results series.server.{key}"
    for key in _walk_keys(records):
        yield f"stored {records['format']} {key}"


def _list_home_files():
    port = find_free_ports()["control_port"]
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "XDG_CONFIG_HOME": "", "XDG_STATE_HOME": "", "KVBATON_TOKEN": ""}
        # No server is running, but each command creates its files before it fails.
        run_command("status", "--router", f"127.0.0.1:{port}", env=env)
        run_command("down", "--control-port", port, env=env)
        paths = [path.relative_to(home) for path in Path(home).glob("**/kvbaton/*")]
    return [f"file ~/{path}".replace(f"/{os.uname().nodename}", "/HOSTNAME") for path in paths]

"""Real load generators against a fake server with known latencies."""

import asyncio
import time

import pytest

from kvbaton.bench.load.clients import open_load_client
from kvbaton.bench.load.endpoint import ServerEndpoint, normalize_base_url
from kvbaton.bench.load.load_generator_pool import run_workload, start_local_generators
from kvbaton.bench.load.load_spec import build_load_spec
from kvbaton.bench.load.probe import probe_endpoint
from kvbaton.bench.load.settings import ClientSettings
from kvbaton.bench.results.schema import Series
from kvbaton.bench.results.slo import SloSettings
from kvbaton.bench.results.summary import summarize_run
from kvbaton.bench.workload.schedule import RequestSchedule
from kvbaton.bench.workload.settings import Workload
from kvbaton.core.errors import AuthenticationError, GenerationError, SettingsError
from support.fake_server import FakeServer
from support.frontend import start_frontend


@pytest.fixture(scope="module")
def generators():
    with start_local_generators(2) as handles:
        yield handles


def measure_run(generators, address, timeout_s=60, **flags):
    workload = Workload(**{"prompt_tokens": "8", "output_tokens": "4"} | flags)
    slo = SloSettings(ttft_limit_ms=1000, gap_limit_ms=50)
    series = Series(label="", gpus=1, workload=workload, goal=slo, server={})
    endpoint = probe_endpoint(ServerEndpoint(address), ClientSettings())
    users = RequestSchedule(workload).build_users(workload.rate)
    spec = build_load_spec(endpoint, workload, workload.rate, users, timeout_s)
    records, utilization = run_workload(generators, spec, on_progress=lambda _: None)
    return summarize_run(records, utilization, series, workload.rate)


def measure_http_run(generators, server, **options):
    return measure_run(generators, normalize_base_url(server.url), **options)


@pytest.mark.parametrize("rejected_fields", [(), ("prompt",)], ids=["completions", "chat"])
def test_measured_ttft_and_itl_match_the_server(generators, rejected_fields):
    with FakeServer(ttft_s=0.4, itl_s=0.1, rejected_fields=rejected_fields).serve() as server:
        run = measure_http_run(generators, server, requests=3, users=3, output_tokens="7")
    # The upper bounds allow for a loaded machine.
    assert 400 <= run.ttft_ms.p50 < 900
    assert run.gap_ms.p50 == pytest.approx(100, rel=0.4)
    assert (run.failed, run.output_tokens, len(run.timeline.arrivals_ms)) == (0, 21, 7)


def test_closed_loop_limits_concurrency_and_open_loop_does_not(generators):
    with FakeServer(ttft_s=0.2).serve() as server:
        measure_http_run(generators, server, requests=6, users=3)
        assert server.peak_concurrency <= 3
    with FakeServer(ttft_s=0.1, max_concurrency=1).serve() as server:
        run = measure_http_run(generators, server, requests=10, rate=1000)
        assert run.ttft_ms.max > 950


def test_each_run_sends_the_same_prompts_with_a_new_cache_salt(generators):
    with FakeServer().serve() as server:
        for _ in range(2):
            run = measure_http_run(generators, server, requests=1, choices=2, top_p=0.5)
    first, second = server.bodies
    assert first.pop("cache_salt") != second.pop("cache_salt")
    assert first == second
    assert (len(first["prompt"]), first["n"], first["top_p"]) == (8, 2, 0.5)
    assert first["model"] == "fake-model"
    assert (run.output_tokens, len(run.timeline.arrivals_ms)) == (8, 4)


def test_every_kind_of_failure_is_counted(generators):
    malformed_bodies = [b"data: [1]\n", b"data: {\n", b'data: {"choices": [3]}\n', b"{}"]
    faults = ["http_error", "truncate", "error_event", *malformed_bodies, "missing_token"]
    with FakeServer(faults=dict(enumerate(faults))).serve() as server:
        run = measure_http_run(generators, server, requests=10, users=1)
    assert (run.requests, run.failed, run.output_tokens) == (10, 7, 11)
    assert "1 responses did not have the requested length" in run.warnings[-1]


def test_hanging_request_fails_at_its_timeout(generators):
    with FakeServer(faults={0: "hang"}).serve() as server:
        start_time = time.monotonic()
        run = measure_http_run(generators, server, timeout_s=0.2, requests=1)
        assert time.monotonic() - start_time < 30
    assert run.errors == {"timed out after request_timeout_s=0.2": 1}


def test_strict_server_receives_text_prompts_no_extensions_and_the_api_key(generators, monkeypatch):
    with FakeServer(
        rejected_fields=("token_ids", "ignore_eos"), api_key="secret"
    ).serve() as server:
        with pytest.raises(AuthenticationError, match="KVBATON_API_KEY"):
            measure_http_run(generators, server)
        monkeypatch.setenv("KVBATON_API_KEY", "secret")
        assert not measure_http_run(generators, server, requests=1).failed
    assert len(server.bodies[0]["prompt"].split()) == 8


async def test_grpc_and_http_report_token_counts_and_stage_times(generators):
    async with start_frontend() as frontend:
        for address in (frontend.grpc_address, normalize_base_url(frontend.url)):
            run = await asyncio.to_thread(measure_run, generators, address, requests=2, choices=2)
            assert (run.failed, run.prompt_tokens, run.output_tokens) == (0, 16, 16)
            means_ms = {stage: stats.mean for stage, stats in run.stages_ms.items()}
            assert means_ms == {"queue": 1, "prefill": 2, "transfer": 3, "decode": 4}


def test_measure_request_returns_a_record_and_raises_on_failure():
    async def send_requests(url):
        async with open_load_client(ServerEndpoint(url), keep_alive=True) as client:
            options = {"max_tokens": 3, "num_return_sequences": 2}
            record = await client.measure_request([40, 41], options)
            with pytest.raises(GenerationError, match="HTTP 500"):
                await client.measure_request([40, 41], options)
        return record

    with FakeServer(ttft_s=0.1, faults={1: "http_error"}).serve() as server:
        record = asyncio.run(send_requests(normalize_base_url(server.url)))
    assert (record.wanted_tokens, record.output_tokens, len(record.arrivals_s)) == (6, 6, 3)
    assert 0.1 <= record.arrivals_s[0] <= record.arrivals_s[-1] <= record.ended_s


def test_url_may_be_a_root_a_base_url_or_a_route():
    urls = ["h:1", "http://h:1/", "http://h:1/v1/", "http://h:1/v1/chat/completions"]
    assert set(map(normalize_base_url, urls)) == {"http://h:1/v1"}
    for url in ("http://me:secret@h", "ftp://h", "http://h:port"):
        with pytest.raises(SettingsError, match="--url must have the form"):
            normalize_base_url(url)

"""API keys, TLS, startup validation, client timeouts and preprocessing limits."""

import asyncio
import json
import socket
import ssl
import subprocess
import threading

import grpc
import pytest

from kvbaton import AsyncClient, Client, SamplingConfig
from kvbaton.core import errors
from kvbaton.core.settings.frontend import API_KEY_VARIABLE, FrontendSettings
from kvbaton.proto.v1 import inference_pb2, inference_pb2_grpc
from kvbaton.router.frontend import preprocessing_executor
from kvbaton.router.frontend.authenticator import Authenticator
from kvbaton.router.text import grammar
from kvbaton.router.text.vocabulary import Vocabulary
from support.frontend import start_frontend
from support.polling import wait_until

LARGE_OUTPUT_OPTIONS = {"max_tokens": 2000, "logprobs": 128, "num_return_sequences": 8}


@pytest.fixture
def key_file(tmp_path):
    path = tmp_path / "keys"
    path.write_bytes(b"\xef\xbb\xbfalice-key \r\n\r\n# Bob\r\nbob-key")
    return path


async def test_all_routes_except_health_require_api_key(key_file):
    async with start_frontend(api_key_file=key_file) as frontend:
        for authorization, status in (
            ("", 401),
            ("Bearer alice", 401),
            ("Basic bob-key", 401),
            ("bearer bob-key", 200),
        ):
            headers = {"Authorization": authorization}
            for request in (
                frontend.post({"prompt": "X"}, headers=headers),
                frontend.http.get(f"{frontend.url}/v1/models", headers=headers),
                frontend.http.get(f"{frontend.url}/metrics", headers=headers),
            ):
                async with request as response:
                    assert response.status == status
                    assert "-key" not in await response.text()
        async with frontend.http.get(f"{frontend.url}/health") as response:
            assert response.status == 200
        client = frontend.client
        for call in (client.generate("X"), client.model_info(), anext(client.stream("X"))):
            with pytest.raises(errors.AuthenticationError):
                await call
    assert len(frontend.dispatcher.requests) == 1


async def test_server_and_client_read_api_key_from_environment(monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "secret\n")
    async with start_frontend() as frontend:
        assert (await frontend.client.generate("X")).text == "Hello"
        await frontend.send_request(401, prompt="X")


@pytest.mark.parametrize("shared", [False, True])
async def test_cache_salt_isolates_api_keys_unless_sharing_is_enabled(key_file, shared):
    async with start_frontend(api_key_file=key_file, share_cache_across_keys=shared) as frontend:

        async def get_salt(key, requested_salt=""):
            async with AsyncClient(frontend.grpc_address, api_key=key) as client:
                await client.generate("X", SamplingConfig(cache_salt=requested_salt))
            return frontend.last_request.sampling.cache_salt

        alice_salt = await get_salt("alice-key")
        assert alice_salt == await get_salt("alice-key") != await get_salt("alice-key", "private")
        assert (await get_salt("bob-key") == alice_salt) == shared
        assert (await get_salt("bob-key", alice_salt) == alice_salt) == shared


def test_non_loopback_host_requires_api_key_or_allow_anonymous(key_file):
    for host in ("0.0.0.0", "::"):
        with pytest.raises(errors.SettingsError, match="--allow-anonymous"):
            Authenticator(FrontendSettings(host=host))
    anonymous = Authenticator(FrontendSettings(host="0.0.0.0", allow_anonymous=True))
    assert anonymous.authenticate({}) == b""
    with_keys = Authenticator(FrontendSettings(host="::", api_key_file=key_file))
    assert with_keys.authenticate({"authorization": "Bearer bob-key"})


@pytest.mark.parametrize("content", [None, b"", b"# none\n", "key".encode("utf-16"), b"two keys"])
def test_invalid_key_file_fails_at_startup(tmp_path, content):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(errors.SettingsError, match="key"):
        Authenticator(FrontendSettings(api_key_file=tmp_path / "keys"))


@pytest.fixture(scope="module")
def tls_settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return {"tls_cert": directory / "cert.pem", "tls_key": directory / "key.pem"}


async def test_both_ports_serve_tls_and_grpc_rejects_plaintext(tls_settings):
    async with start_frontend(**tls_settings) as frontend:
        ssl_context = ssl.create_default_context(cafile=tls_settings["tls_cert"])
        url = frontend.url.replace("http", "https") + "/v1/completions"
        async with frontend.http.post(
            url, json={"prompt": "X", "stream": True}, ssl=ssl_context
        ) as response:
            assert (await response.text()).endswith("[DONE]\n\n")
        async with AsyncClient(frontend.grpc_address, tls=tls_settings["tls_cert"]) as client:
            assert (await client.generate("X")).text == "Hello"
        with Client(frontend.grpc_address, tls=tls_settings["tls_cert"]) as client:
            assert (await asyncio.to_thread(client.generate, "X")).text == "Hello"
        async with AsyncClient(frontend.grpc_address, tls=True) as default_ca_client:
            for client in (frontend.client, default_ca_client):
                with pytest.raises(errors.UnavailableError):
                    await client.generate("X")


async def test_incomplete_tls_settings_are_rejected(tls_settings):
    for key_path, expected_error in (
        (None, "must be set together"),
        (tls_settings["tls_cert"], "cannot load tls_cert"),
    ):
        with pytest.raises(errors.SettingsError, match=expected_error):
            async with start_frontend(tls_cert=tls_settings["tls_cert"], tls_key=key_path):
                pass


@pytest.mark.parametrize("setting", ["port", "grpc_port"])
async def test_port_in_use_raises_launch_error(setting):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        with pytest.raises(errors.LaunchError, match=str(port)):
            async with start_frontend(**{setting: port}):
                pass


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_stalled_reader_times_out_without_blocking_other_requests(protocol):
    async with start_frontend(client_timeout_s=0.3) as frontend:
        frontend.dispatcher.max_model_len, frontend.dispatcher.script = 4000, [72] * 1999
        small_window = [("grpc.http2.bdp_probe", 0)]
        async with grpc.aio.insecure_channel(frontend.grpc_address, small_window) as channel:
            if protocol == "http":
                body = json.dumps({"prompt": "X", "stream": True, **LARGE_OUTPUT_OPTIONS})
                disconnect = (await frontend.send_raw_request(body.encode()))[1].close
            else:
                request = inference_pb2.GenerateRequest(text="X", sampling=LARGE_OUTPUT_OPTIONS)
                stub = inference_pb2_grpc.InferenceServiceStub(channel)
                disconnect = stub.GenerateStream(request).cancel
            await wait_until(lambda: frontend.dispatcher.requests)
            assert (await frontend.client.generate("X", SamplingConfig(max_tokens=2))).text == "HH"
            await wait_until(lambda: not frontend.dispatcher.open_streams, 60)
            disconnect()


async def test_stalled_upload_times_out():
    async with start_frontend(client_timeout_s=0.1) as frontend:
        reader, writer = await frontend.send_raw_request(b"{", "Content-Length: 99")
        assert await asyncio.wait_for(reader.read(), 20) == b""
        writer.close()


@pytest.mark.parametrize(
    ("target_class", "method_name", "body"),
    [
        (Vocabulary, "exceeds_token_limit", {"prompt": "X" * 200_000}),
        (grammar.GrammarCompiler, "compile", {"prompt": "X", "regex": "H.*"}),
    ],
)
async def test_slow_preprocessing_is_bounded_and_blocks_no_other_request(
    frontend, monkeypatch, target_class, method_name, body
):
    release, original, blocked_calls = threading.Event(), getattr(target_class, method_name), []

    def block_in_slow_pool(*args):
        if threading.current_thread().name.startswith("kvbaton-slow"):
            blocked_calls.append(method_name)
            release.wait(20)
        return original(*args)

    async def get_response_status():
        async with frontend.post(body) as response:
            return response.status

    monkeypatch.setattr(target_class, method_name, block_in_slow_pool)
    slow_requests = [asyncio.create_task(get_response_status()) for _ in range(3)]
    await wait_until(lambda: len(blocked_calls) == 2)
    frontend.dispatcher.max_model_len = 9000
    assert (await frontend.client.generate("X" * 5000)).text == "Hello"
    monkeypatch.setattr(preprocessing_executor, "_MAX_BACKLOG_S", 0.1)
    await frontend.send_request(429, prompt="X")
    assert not any(task.done() for task in slow_requests)
    release.set()
    assert set(await asyncio.gather(*slow_requests)) <= {200, 400}

"""The wheel serves with the newest dependencies that its own metadata allows.

This downloads several GB, so pytest collects it only when given its path, as .ci/run does.
"""

import json
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

import pytest

from support.checkpoints import SMOLLM
from support.polling import wait_until_blocking
from support.processes import ROOT, get_worker_statuses, start_server


@pytest.fixture
def venv_directory():
    # pytest would keep tmp_path, and its several GB, after the run.
    with tempfile.TemporaryDirectory() as directory:
        venv.create(directory, symlinks=True)
        yield Path(directory)


@pytest.mark.timeout(1800)
def test_unconstrained_wheel_serves_through_a_kv_transfer(venv_directory, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", venv_directory / "bin/python"]
    subprocess.run([*pip, "install", "--no-compile", "--only-binary=:all:", wheel], check=True)
    program = [venv_directory / "bin/kvbaton"]
    process_options = {"program": program, "cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    with start_server(
        SMOLLM, process_options=process_options, device="cpu", local_prefill_max_tokens=0
    ) as server:
        addresses = server.wait_for_addresses()
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        request = urllib.request.Request(
            f"{addresses['url']}/v1/chat/completions",
            json.dumps({"messages": messages, "temperature": 0, "max_tokens": 16}).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=120) as response:
            assert "Paris" in json.load(response)["choices"][0]["message"]["content"]
        wait_until_blocking(
            lambda: any(
                worker["kv_bytes_received"] for worker in get_worker_statuses(addresses["control"])
            ),
            "the KV transfer to be counted",
            timeout_s=20,
        )

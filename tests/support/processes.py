"""Runs the `kvbaton` command in real processes, and checks that none of them leaks."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

from kvbaton import Client, SamplingConfig
from kvbaton.client.admin import Admin
from support.checkpoints import get_tiny_checkpoint
from support.polling import wait_until_blocking

ROOT = Path(__file__).resolve().parents[2]
KVBATON_COMMAND = (sys.executable, "-m", "kvbaton.cli")
EPHEMERAL_PORTS = {"port": 0, "grpc_port": 0, "control_port": 0}
PROCESS_TIMEOUT_S = 120

_ADDRESSES_PATTERN = r"at (?P<url>\S+) \(gRPC (?P<grpc>\S+), control (?P<control>\S+)\)"
_TREE_ID_VARIABLE = "KVBATON_TEST_PROCESS_TREE"


def build_flags(**settings):
    """Convert `max_model_len=8, share_process=False` to `--max-model-len 8 --no-share-process`."""
    arguments = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            arguments += [f"--{flag}", str(value)]
    return arguments


class CommandProcess:
    """A running command. Leaving the `with` block kills it and all its descendants."""

    def __init__(self, *arguments, program=KVBATON_COMMAND, env=None, cwd=ROOT):
        # Descendants inherit this id, so they can be found after their parent has exited.
        self._tree_id = uuid.uuid4().hex
        self._log_file = tempfile.NamedTemporaryFile("a", prefix="kvbaton-log-")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, program), *map(str, arguments)],
            env={**os.environ, _TREE_ID_VARIABLE: self._tree_id, "SPT_NOENV": "1", **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.output)
        self.process.kill()
        self.process.wait()
        for process in self.list_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._log_file.close()

    @property
    def output(self):
        return Path(self._log_file.name).read_text(errors="replace")

    def wait_for_output(self, pattern):
        def search_output():
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not has_exited, f"exited without printing {pattern!r}:\n{self.output}"
            return match

        return wait_until_blocking(search_output, f"output matching {pattern!r}", PROCESS_TIMEOUT_S)

    def wait_for_addresses(self):
        """Wait for the startup banner, and return its "url", "grpc" and "control" addresses."""
        return self.wait_for_output(_ADDRESSES_PATTERN).groupdict()

    def wait(self):
        return self.process.wait(PROCESS_TIMEOUT_S)

    def interrupt(self):
        """Send SIGINT to the process group, as Ctrl-C does."""
        os.killpg(self.process.pid, signal.SIGINT)

    def list_processes(self):
        """Return the live ones among this process and its descendants."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"], ad_value=())
            if dict(process.info["environ"]).get(_TREE_ID_VARIABLE) == self._tree_id
        ]

    def list_listening_addresses(self):
        addresses = []
        for process in self.list_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                connections = process.net_connections()
                addresses += [each.laddr for each in connections if each.status == "LISTEN"]
        return addresses

    def assert_no_process_remains(self):
        self.wait()
        with contextlib.suppress(AssertionError):
            wait_until_blocking(lambda: not self.list_processes(), "process exit", timeout_s=30)
        assert not [process.info["cmdline"][:3] for process in self.list_processes()]


def run_command(*arguments, **options):
    """Run a command to completion, and return its exit status and its output."""
    with CommandProcess(*arguments, **options) as command:
        return command.wait(), command.output


def start_server(model, *arguments, process_options=None, **settings):
    flags = build_flags(**EPHEMERAL_PORTS | settings)
    return CommandProcess("serve", model, *arguments, *flags, **(process_options or {}))


def get_worker_statuses(control_address):
    async def request_status():
        async with Admin(control_address) as admin:
            return await admin.status()

    return asyncio.run(request_status())["workers"]


def assert_serves(grpc_address):
    """Check a server of the default tiny checkpoint. A new cache salt prevents prefix hits."""
    from support import oracle

    prompt, salt = list(range(40, 80)), uuid.uuid4().hex
    sampling = SamplingConfig(temperature=0, max_tokens=8, ignore_eos=True, cache_salt=salt)
    with Client(grpc_address) as client:
        (output,) = client.generate(prompt, sampling, timeout_s=PROCESS_TIMEOUT_S).outputs
    assert list(output.token_ids) == oracle.generate_greedy(get_tiny_checkpoint(), prompt, 8)


def find_free_ports():
    """Return port settings that a test can reuse, because they are below the ephemeral range."""
    ports = []
    for port in range(20000 + os.getpid() % 1000 * 10, 32000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == len(EPHEMERAL_PORTS):
            return dict(zip(EPHEMERAL_PORTS, ports, strict=True))
    raise AssertionError("no free ports")

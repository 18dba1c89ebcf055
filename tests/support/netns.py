"""Several hosts on one machine: network namespaces on a bridge, with no route to anything else."""

import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class NamespaceHost:
    namespace: str
    address: str

    @property
    def command_prefix(self):
        """Runs a command in this host's namespace. `ip` execs it, so the pid stays the same."""
        return ("ip", "netns", "exec", self.namespace)

    def set_connected(self, connected):
        _run_ip(self.namespace, "link set eth0", "up" if connected else "down")


@contextmanager
def create_hosts(count):
    """Yield `count` hosts, or skip the test. The machine's own network is not modified."""
    if not shutil.which("ip"):
        pytest.skip("needs the `ip` command, from iproute2")
    name = f"kvbaton-{uuid.uuid4().hex[:8]}"
    hosts = [NamespaceHost(f"{name}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    with ExitStack() as stack:
        try:
            for namespace in (name, *(host.namespace for host in hosts)):
                _run_checked("ip", "netns", "add", namespace)
                stack.callback(_run_checked, "ip", "netns", "delete", namespace)
            _connect_to_bridge(name, hosts)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs permission to create network namespaces: {error.stderr.strip()}")
        yield hosts


def _connect_to_bridge(bridge_namespace, hosts):
    _run_ip(bridge_namespace, "link add bridge0 up type bridge")
    for index, host in enumerate(hosts):
        _run_ip(
            bridge_namespace, f"link add port{index} type veth peer name eth0 netns", host.namespace
        )
        _run_ip(bridge_namespace, f"link set port{index} master bridge0 up")
        _run_ip(host.namespace, f"address add {host.address}/24 dev eth0")
        _run_ip(host.namespace, "link set lo up")
        host.set_connected(True)


def _run_ip(namespace, command, *arguments):
    _run_checked("ip", "-n", namespace, *command.split(), *arguments)


def _run_checked(*command):
    subprocess.run(command, check=True, capture_output=True, text=True, timeout=60)

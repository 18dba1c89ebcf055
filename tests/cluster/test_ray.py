"""Launching on real Ray clusters: a private one, and one that spans three network namespaces."""

import ipaddress
import json
import os
import re
import secrets
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvbaton.cluster.ray_session import OFFLINE_RAY_ENVIRONMENT
from support import netns, oracle
from support.checkpoints import copy_checkpoint, get_tiny_checkpoint
from support.polling import wait_until_blocking
from support.processes import (
    KVBATON_COMMAND,
    ROOT,
    CommandProcess,
    assert_serves,
    run_command,
    start_server,
)

pytest.importorskip("ray")

RAY_NODE_SCRIPT = Path(__file__).with_name("ray_node.py")
HTTP_POST_SCRIPT = """
import sys, urllib.request as http
request = http.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
print(http.build_opener(http.ProxyHandler({})).open(request).read().decode())
"""
COUNT_RAY_RESOURCES_SCRIPT = """
import ray, sys
ray.init(sys.argv[1], logging_level="ERROR")
actors = [a for a in ray._private.state.actors().values() if a["State"] != "DEAD"]
groups = [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]
sys.exit(len(actors) + len(groups))
"""


def test_private_ray_serves_on_loopback_and_exits_with_its_launcher():
    with start_server(
        get_tiny_checkpoint(), ray="local", device="cpu", share_process=True
    ) as server:
        assert_serves(server.wait_for_addresses()["grpc"])
        addresses = [
            ipaddress.ip_address(address.ip) for address in server.list_listening_addresses()
        ]
        assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)
        lines = [" ".join(process.cmdline()) for process in server.list_processes()]
        assert any("raylet" in line for line in lines)
        assert not any(os.environ["KVBATON_TOKEN"] in line for line in lines)
        server.process.kill()
        server.assert_no_process_remains()


@pytest.fixture(scope="module")
def cluster():
    """A head without CPUs, and two nodes with one each."""
    with ExitStack() as stack:
        hosts = stack.enter_context(netns.create_hosts(3))
        temp_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="", dir="/tmp"))
        env = OFFLINE_RAY_ENVIRONMENT | {
            "HOME": temp_directory,
            "PYTHONPATH": str(ROOT),
            "RAY_AUTH_MODE": "token",
        }
        env["RAY_AUTH_TOKEN"] = secrets.token_hex(32)

        def start_node(host, *head):
            program = (*host.command_prefix, sys.executable, RAY_NODE_SCRIPT)
            return stack.enter_context(
                CommandProcess(temp_directory, host.address, *head, program=program, env=env)
            )

        address = start_node(hosts[0]).wait_for_output(r"head at (\S+) ")[1]
        nodes = [start_node(host, address) for host in hosts[1:]]
        for node in nodes:
            node.wait_for_output("joined")
        yield SimpleNamespace(
            address=address,
            hosts=hosts,
            nodes=nodes,
            kvbaton={
                "program": (*hosts[0].command_prefix, *KVBATON_COMMAND),
                "env": env | {"RAY_ADDRESS": address},
            },
            python={"program": (*hosts[0].command_prefix, sys.executable, "-c"), "env": env},
        )


def start_server_on_ray(cluster, model, **settings):
    defaults = {"host": "0.0.0.0", "allow_anonymous": True, "local_prefill_max_tokens": 0}
    return start_server(
        model, process_options=cluster.kvbaton, **{"ray": cluster.address, **defaults, **settings}
    )


def assert_ray_resources_released(cluster):
    wait_until_blocking(
        lambda: run_command(COUNT_RAY_RESOURCES_SCRIPT, cluster.address, **cluster.python)[0] == 0,
        "Ray's actors and placement groups to be removed",
    )
    processes = [process for node in cluster.nodes for process in node.list_processes()]
    assert not [process for process in processes if "kvbaton.cluster" in process.info["cmdline"]]


def test_kv_transfers_between_hosts_and_a_dead_actor_is_replaced(cluster):
    model_directory, prompt = get_tiny_checkpoint(), list(range(40, 80))
    request = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "ignore_eos": True}

    with start_server_on_ray(cluster, model_directory) as server:
        addresses = server.wait_for_addresses()

        def get_workers_by_role():
            arguments = ("status", "--json", "--router", addresses["control"])
            status = json.loads(run_command(*arguments, **cluster.kvbaton)[1])
            return {worker["role"]: worker for worker in status["workers"]}

        def assert_transfers_kv(salt):
            body = json.dumps(request | {"return_token_ids": True, "cache_salt": salt})
            url = f"{addresses['url']}/v1/completions"
            _, response = run_command(HTTP_POST_SCRIPT, url, body, **cluster.python)
            expected = oracle.generate_greedy(model_directory, prompt, 8)
            assert json.loads(response)["choices"][0]["token_ids"] == expected
            wait_until_blocking(
                lambda: get_workers_by_role()["gen"]["kv_bytes_received"], "KV to be counted"
            )

        assert_transfers_kv("first")
        before = get_workers_by_role()
        worker_hosts = {worker["host"] for worker in before.values()}
        assert worker_hosts == {host.address for host in cluster.hosts[1:]}
        processes = [process for node in cluster.nodes for process in node.list_processes()]
        (worker,) = (process for process in processes if process.pid == before["gen"]["pid"])
        worker.parent().send_signal(signal.SIGKILL)
        wait_until_blocking(
            lambda: get_workers_by_role().get("gen", before["gen"])["pid"] != worker.pid,
            "a new worker",
        )
        assert_transfers_kv("second")
        server.interrupt()
        server.assert_no_process_remains()
    assert_ray_resources_released(cluster)


def test_insufficient_cpus_fail_the_launch_and_release_ray_resources(cluster):
    with start_server_on_ray(
        cluster, get_tiny_checkpoint(), gen=2, ray_placement_timeout_s=3
    ) as server:
        assert server.wait() == 1
        assert re.search(r"error: .* no node with 1 CPU \(the cluster has 2", server.output)
    assert_ray_resources_released(cluster)


def test_worker_load_failure_fails_the_launch_and_releases_ray_resources(cluster, tmp_path):
    model_directory = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    (model_directory / "model.safetensors").write_bytes(b"corrupt")
    with start_server_on_ray(cluster, model_directory, ctx=0, ray="auto") as server:
        assert server.wait() == 1
        assert re.search(r"error: the gen worker .* did not start: .*safetensors", server.output)
    assert_ray_resources_released(cluster)

"""Operating a running cluster: security defaults, status, worker failures, scaling and draining."""

import ipaddress
import os
import re
import signal

import psutil
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import copy_checkpoint, get_tiny_checkpoint
from support.polling import wait_until_blocking
from support.processes import (
    ROOT,
    CommandProcess,
    assert_serves,
    get_worker_statuses,
    run_command,
    start_server,
)


@pytest.fixture(scope="module")
def server():
    timeouts = {"peer_timeout_s": 4, "hang_timeout_s": 1}
    with start_server(
        get_tiny_checkpoint(), device="cpu", local_prefill_max_tokens=0, **timeouts
    ) as command:
        command.wait_for_addresses()
        yield command


def get_pids(server, role):
    workers = get_worker_statuses(server.wait_for_addresses()["control"])
    return [worker["pid"] for worker in workers if worker["role"] == role]


def run_admin(server, *arguments):
    status, output = run_command(*arguments, "--router", server.wait_for_addresses()["control"])
    assert status == 0, output
    return output


def start_gen_worker(server, model_directory):
    control_address = server.wait_for_addresses()["control"]
    return CommandProcess(
        "gen-worker", model_directory, "--device=cpu", "--router", control_address
    )


def test_every_listening_socket_is_on_loopback(server):
    addresses = [ipaddress.ip_address(address.ip) for address in server.list_listening_addresses()]
    assert len(addresses) >= 5
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)


def test_source_never_unpickles():
    unsafe_pattern = (
        r"(import|from) (pickle|cloudpickle|marshal|shelve)|torch\.load\(|allow_pickle=True"
        r"|(broadcast|gather|scatter|send|recv)_object"
    )
    files = [path for part in (ROOT / "kvbaton").iterdir() for path in part.glob("**/*.py")]
    assert len(files) > 50
    assert not [path for path in files if re.search(unsafe_pattern, path.read_text())]


def test_token_is_not_in_command_lines_or_logs(server):
    texts = [server.output, *(" ".join(process.cmdline()) for process in server.list_processes())]
    assert len(texts) >= 4
    assert not any(os.environ["KVBATON_TOKEN"] in text for text in texts)


def test_wrong_token_is_rejected(server):
    arguments = ("status", "--router", server.wait_for_addresses()["control"])
    status, output = run_command(*arguments, env={"KVBATON_TOKEN": "another"})
    assert status == 1
    assert "KVBATON_TOKEN" in output


def test_status_watch_prints_until_interrupted(server):
    with CommandProcess(
        "status", "--watch", "--json", "--router", server.wait_for_addresses()["control"]
    ) as watch:
        wait_until_blocking(lambda: watch.output.count('"workers"') >= 2, "a second line")
        watch.interrupt()
        watch.wait()
        assert "Traceback" not in watch.output


def test_worker_with_one_different_weight_is_rejected(server, tmp_path):
    model_directory = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    tensors = load_file(model_directory / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][77, 5] += 1e-3
    save_file(tensors, model_directory / "model.safetensors")
    with start_gen_worker(server, model_directory) as worker:
        assert worker.wait() == 1
        assert re.search(r"^error: .*weights", worker.output, re.MULTILINE)
        assert "Traceback" not in worker.output
    assert re.search(f"Rejected pid {worker.process.pid}.*weights", run_admin(server, "status"))
    assert_serves(server.wait_for_addresses()["grpc"])


def test_worker_with_a_copy_of_the_checkpoint_joins_and_exits_on_sigterm(server, tmp_path):
    with start_gen_worker(server, copy_checkpoint(get_tiny_checkpoint(), tmp_path)) as worker:
        wait_until_blocking(
            lambda: worker.process.pid in get_pids(server, "gen"), "the worker to join"
        )
        assert_serves(server.wait_for_addresses()["grpc"])
        worker.process.terminate()
        assert worker.wait() == 0


def test_killed_and_hung_workers_are_replaced(server):
    (killed,), (hung,) = get_pids(server, "ctx"), get_pids(server, "gen")
    os.kill(killed, signal.SIGKILL)
    os.kill(hung, signal.SIGSTOP)
    wait_until_blocking(
        lambda: set(get_pids(server, "ctx")) - {killed} and set(get_pids(server, "gen")) - {hung},
        "both to be replaced",
    )
    assert not psutil.pid_exists(hung)
    assert_serves(server.wait_for_addresses()["grpc"])


def test_scale_converts_and_starts_workers_and_drain_removes_one(server):
    (converted,), (kept,) = get_pids(server, "ctx"), get_pids(server, "gen")
    run_admin(server, "scale", "--ctx", "0", "--gen", "2")
    wait_until_blocking(
        lambda: {*get_pids(server, "gen")} == {converted, kept}, "the role to change"
    )
    run_admin(server, "scale", "--ctx", "1")
    wait_until_blocking(lambda: get_pids(server, "ctx"), "a new context worker")
    run_admin(server, "drain", str(converted))
    wait_until_blocking(lambda: not psutil.pid_exists(converted), "the drained process to exit")
    assert_serves(server.wait_for_addresses()["grpc"])
    assert get_pids(server, "gen") == [kept]

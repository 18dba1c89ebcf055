"""Startup and shutdown: however a cluster stops, no process remains and its ports are free."""

import re
import socket

import psutil
import pytest
import yaml

from kvbaton import Client, SamplingConfig
from kvbaton.cluster import launch
from kvbaton.core.errors import LaunchError
from support import oracle
from support.checkpoints import copy_checkpoint, get_tiny_checkpoint
from support.polling import wait_until_blocking
from support.processes import (
    EPHEMERAL_PORTS,
    CommandProcess,
    assert_serves,
    build_flags,
    find_free_ports,
    get_worker_statuses,
    run_command,
    start_server,
)

# One worker process is quicker to start than two.
COLOCATED = {"device": "cpu", "share_process": True, "local_prefill_max_tokens": 0}


@pytest.fixture(scope="module")
def ports():
    """Each launch reuses the previous one's ports, which checks that they were released."""
    return find_free_ports()


@pytest.mark.parametrize("log_message", ["starting the ctx", "Ready"])
@pytest.mark.parametrize("stop_method", ["ctrl-c", "kill"])
def test_workers_exit_with_their_launcher(ports, stop_method, log_message):
    with start_server(get_tiny_checkpoint(), **ports, **COLOCATED) as server:
        server.wait_for_output(log_message)
        assert len(server.list_processes()) >= 2
        if log_message == "Ready":
            assert_serves(server.wait_for_addresses()["grpc"])
        if stop_method == "ctrl-c":
            server.interrupt()
        else:
            server.process.kill()
        server.assert_no_process_remains()
        assert "Traceback" not in server.output


def test_worker_load_failure_fails_the_launch_with_its_cause(tmp_path):
    model_directory = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    (model_directory / "model.safetensors").write_bytes(b"corrupt")
    with start_server(model_directory, **COLOCATED) as server:
        assert server.wait() == 1
        assert re.search(
            r"error: the ctx\+gen worker .* did not start: .*safetensors", server.output
        )
        server.assert_no_process_remains()


def test_port_in_use_is_named_in_the_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(LaunchError, match=str(port)):  # noqa: SIM117
            with launch(get_tiny_checkpoint(), **EPHEMERAL_PORTS | {"port": port}):
                pass


def test_python_api_launches_aggregated_serving_from_a_nemo_rl_file(tmp_path):
    engine = {"buffer_size_gb": 2**-10, "block_size_tokens": 256, "refit_backend": "gloo"}
    generation = {"max_new_tokens": "${policy.max_total_sequence_length}", "temperature": 0}
    policy = {"model_name": str(get_tiny_checkpoint()), "max_total_sequence_length": 50}
    policy["generation"] = generation | {"top_k": None, "mcore_generation_config": engine}
    config, prompt = tmp_path / "grpo.yaml", list(range(40, 80))
    config.write_text(yaml.safe_dump({"policy": policy}))
    with (
        launch(config=config, ctx=0, gen_worker={"device": "cpu"}, **EPHEMERAL_PORTS) as cluster,
        Client(cluster.grpc_address) as client,
    ):
        (worker,) = get_worker_statuses(cluster.control_address)
        (output,) = client.generate(prompt, SamplingConfig(ignore_eos=True)).outputs
    # 1 MiB holds 8 blocks of this model, and the block pool may reserve one for padding.
    assert worker["num_blocks"] in (7, 8)
    assert list(output.token_ids) == oracle.generate_greedy(get_tiny_checkpoint(), prompt, 10)
    assert not psutil.pid_exists(cluster.pid)
    assert not psutil.pid_exists(worker["pid"])


def test_detached_server_runs_until_down(ports, tmp_path):
    model, options = get_tiny_checkpoint(), {"env": {"XDG_STATE_HOME": str(tmp_path)}}
    with start_server(model, "--detach", process_options=options, **ports, **COLOCATED) as command:
        assert command.wait() == 0
        assert_serves(command.wait_for_addresses()["grpc"])
        assert run_command("down", "--control-port", ports["control_port"], **options)[0] == 0
        assert not command.list_processes()


def wait_for_worker(router):
    control_address = router.wait_for_addresses()["control"]
    (worker,) = wait_until_blocking(lambda: get_worker_statuses(control_address), "worker to join")
    return worker


def test_worker_joins_a_late_router_a_restarted_one_and_a_secondary_one(ports):
    model, control_address = get_tiny_checkpoint(), f"127.0.0.1:{ports['control_port']}"
    secondary_flags = build_flags(follow=control_address, **EPHEMERAL_PORTS)
    with CommandProcess("gen-worker", model, "--device", "cpu", "--router", control_address):
        with CommandProcess("router", model, *build_flags(**ports)) as first:
            worker = wait_for_worker(first)
        with CommandProcess("router", model, *build_flags(**ports)) as restarted:
            assert wait_for_worker(restarted)["pid"] == worker["pid"]
            with CommandProcess("router", model, *secondary_flags) as secondary:
                wait_for_worker(secondary)
                assert_serves(secondary.wait_for_addresses()["grpc"])
            restarted.process.terminate()
            assert restarted.wait() == 0

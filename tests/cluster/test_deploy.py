"""Validates the files in deploy/ against Ray's schema and kvbaton's flags."""

import json
import re
import shlex

import pytest
import typer.main
import yaml

from kvbaton.cli.main import build_app
from support.processes import ROOT

pytest.importorskip("ray")


def read_example(name):
    return (ROOT / "deploy" / name).read_text()


def test_ray_up_config_matches_the_ray_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(yaml.safe_load(read_example("ray-cluster.yaml"))))


def test_ray_up_config_overrides_the_default_ami_and_exposes_gpus():
    config = yaml.safe_load(read_example("ray-cluster.yaml"))
    for node_type in config["available_node_types"].values():
        assert node_type["node_config"]["ImageId"].startswith("ami-")
    assert "--gpus all" in config["docker"]["worker_run_options"]


def test_image_has_the_dependencies_of_ray_up():
    dockerfile = read_example("Dockerfile")
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-" in dockerfile
    (packages,) = re.findall(r"apt-get install (.*)", dockerfile)
    assert {"openssh-client", "rsync"} <= set(packages.split())
    (user,) = re.findall(r"useradd .* (\w+)$", dockerfile, re.MULTILINE)
    assert f"ENV HOME=/home/{user}\n" in dockerfile


def test_kuberay_example_requests_enough_gpus_for_its_workers():
    from ray.autoscaler._private.kuberay import autoscaling_config

    job, service = yaml.safe_load_all(read_example("kuberay.yaml"))
    spec = job["spec"]["rayClusterSpec"]
    # This validates its result against the schema.
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "kvbaton", "namespace": "default"}, "spec": spec}
    )
    nodes = config["available_node_types"]["gpu"]
    flags = parse_flags(shlex.split(job["spec"]["entrypoint"]))
    assert nodes["min_workers"] * nodes["resources"]["GPU"] >= int(flags["ctx"]) + int(flags["gen"])
    assert nodes["resources"]["CPU"] >= int(flags["ray_cpus_per_worker"])
    assert service["spec"]["selector"] == spec["headGroupSpec"]["template"]["metadata"]["labels"]


def test_other_examples_use_existing_flags():
    (command,) = re.findall(r"kvbaton serve .*", read_example("ray-cluster.yaml"))
    assert parse_flags(shlex.split(command))["ray"] == "auto"
    (command,) = re.findall(r"^CMD (.*)", read_example("Dockerfile"), re.MULTILINE)
    assert parse_flags(json.loads(command))["host"] == "0.0.0.0"


def parse_flags(arguments):
    command = typer.main.get_command(build_app()).commands[arguments[1]]
    return command.make_context(arguments[1], arguments[2:]).params

"""Help, flag parsing and error reporting of the command, without a cluster."""

import io
import sys

import pytest
from rich.console import Console
from typer.testing import CliRunner

from kvbaton.cli import status_view
from kvbaton.cli.main import build_app
from kvbaton.core.settings.launch import SETTINGS_MODELS
from support.processes import find_free_ports, run_command


def test_help_does_not_import_heavy_packages():
    status, output = run_command(
        "--help", program=(sys.executable, "-X", "importtime", "-m", "kvbaton.cli")
    )
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert status == 0
    assert "typer" in imported
    assert not imported & {"torch", "ray", "grpc", "numpy", "aiohttp", "huggingface_hub"}


def test_local_launcher_imports_neither_torch_nor_ray():
    code = "import sys, kvbaton.cluster.launcher; print({'torch', 'ray'} & set(sys.modules))"
    assert run_command("-c", code, program=[sys.executable]) == (0, "set()\n")


def test_serve_has_a_described_flag_for_every_setting():
    output = CliRunner().invoke(build_app(), ["serve", "--help"]).output
    for model in SETTINGS_MODELS:
        for name, field in model.model_fields.items():
            assert name == "model" or f"--{name.replace('_', '-')} " in output
            assert field.description


def test_flags_of_every_type_reach_the_settings(monkeypatch, tmp_path):
    loaded_settings = []
    monkeypatch.setattr("kvbaton.cluster.process.os._exit", lambda _: None)
    monkeypatch.setattr("kvbaton.cluster.process.logging.basicConfig", lambda **_: None)
    monkeypatch.setattr(
        "kvbaton.cluster.launcher.serve_cluster",
        lambda settings, _: loaded_settings.append(settings),
    )
    (tmp_path / "c.yaml").write_text("model: from/file\ngen: 2\nenable_prefix_caching: true")
    arguments = ["serve", "--config", str(tmp_path / "c.yaml")]
    arguments += ["--ctx", "0", "--buffer-size-gb=0.5"]
    arguments += ["--no-enable-prefix-caching", "--default-sampling", '{"top_k": 3}']
    CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
    (settings,) = loaded_settings
    assert (settings.launcher.ctx, settings.launcher.gen) == (0, 2)
    assert (settings.router.model, settings.router.default_sampling) == ("from/file", {"top_k": 3})
    assert settings.gen_worker.buffer_size_gb == 0.5
    assert not settings.gen_worker.enable_prefix_caching


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("serve --gen 0", "gen: "),
        ("serve ./absent", "./absent does not exist"),
        ("router --config absent.yaml", "cannot read absent.yaml"),
        ("gen-worker --router localhost", "HOST:PORT"),
        ("status --router 127.0.0.1:{port}", "cannot reach a router's control port"),
        ("generate hello --target 127.0.0.1:{port}", "127.0.0.1:"),
        ("generate hello --temperature -1", "temperature: "),
        ("scale", "--ctx, --gen or both"),
        ("down --control-port {port}", "no detached server"),
    ],
)
def test_user_error_prints_one_line(arguments, expected_message, tmp_path):
    arguments = arguments.format_map(find_free_ports()).split()
    status, output = run_command(*arguments, env={"XDG_STATE_HOME": str(tmp_path)})
    assert status == 1
    (line,) = [line for line in output.splitlines() if "] loading " not in line]
    assert line.startswith("error: ")
    assert expected_message in line


def test_status_table_escapes_peer_supplied_text():
    rejection = {"pid": 1, "host": "h", "build": "[bold]", "reason": "\x1b[2J[/x]"}
    status = {"model": "m", "queued_requests": 0, "max_model_len": 0, "target": None}
    console = Console(file=io.StringIO(), width=200)
    console.print(status_view.render_status(status | {"workers": [], "refusals": [rejection]}))
    assert "(build [bold]):  [2J[/x]" in console.file.getvalue()

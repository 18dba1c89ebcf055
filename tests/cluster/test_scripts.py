"""How the scripts select an interpreter, and what they say about Ray on Python 3.15."""

import importlib.util
import runpy
import shutil
import subprocess
import sys

import pytest

from kvbaton.cluster import launcher
from kvbaton.core.errors import LaunchError
from kvbaton.core.settings.launch import load_settings
from support.processes import ROOT

# A fake interpreter runs the scripts' version check with its own version and path.
FAKE_PYTHON = """#!/bin/sh
{guard}
exec {real} -S -c "import sys; sys.version_info, sys.executable = {version}, '$0'; $2"
"""
# As a pyenv shim behaves when the version in .python-version is not installed.
PYENV_GUARD = "[ -f .python-version ] && exit 127"


@pytest.fixture
def checkout(tmp_path):
    """A copy of the scripts, with a bin/ directory that is their whole PATH."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in (".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/dirname").symlink_to(shutil.which("dirname"))
    return tmp_path


def find_python(checkout, minor_versions, guard=""):
    for name, minor in minor_versions.items():
        path = checkout / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(FAKE_PYTHON.format(guard=guard, real=sys.executable, version=(3, minor)))
        path.chmod(0o755)
    return subprocess.run(
        [shutil.which("bash"), "-euc", "source scripts/environment.sh; find_python"],
        cwd=checkout,
        env={"PATH": str(checkout / "bin")},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("minor_versions", "expected"),
    [
        ({"bin/python3": 15, "bin/python3.14": 14}, "bin/python3.14"),
        ({"bin/python3": 15}, "bin/python3"),
        ({"bin/python3": 11, "bin/python3.12": 12}, "bin/python3.12"),
        ({".venv/bin/python": 12, "bin/python3.14": 14}, ".venv/bin/python"),
        ({".venv/bin/python": 11, "bin/python3.14": 14}, "bin/python3.14"),
    ],
)
def test_scripts_select_the_preferred_supported_interpreter(checkout, minor_versions, expected):
    assert find_python(checkout, minor_versions).stdout == f"{checkout / expected}\n"


def test_pyenv_without_the_preferred_version_falls_back_to_its_default(checkout):
    result = find_python(checkout, {"bin/python3": 15}, PYENV_GUARD)
    assert result.stdout == f"{checkout / 'bin/python3'}\n"


def test_scripts_reject_python_3_11(checkout):
    result = find_python(checkout, {"bin/python3": 11})
    assert result.returncode == 1
    assert "needs Python 3.12 or later" in result.stderr


def test_venv_of_another_python_version_is_recreated(checkout, monkeypatch):
    stale_packages = checkout / ".venv/lib/python3.11/site-packages"
    stale_packages.mkdir(parents=True)
    (checkout / ".venv/bin").mkdir()
    (checkout / ".venv/bin/python").touch()
    monkeypatch.setattr(subprocess, "call", lambda *_, **__: 0)  # ensurepip and pip
    runpy.run_path(checkout / "scripts/make_venv.py")["prepare_venv"](set())
    assert not stale_packages.exists()
    version = subprocess.check_output([checkout / ".venv/bin/python", "-V"], text=True)
    assert version.split()[1] == sys.version.split()[0]


def test_ray_extra_on_python_3_15_is_rejected_before_any_install(checkout, monkeypatch):
    prepare_venv = runpy.run_path(checkout / "scripts/make_venv.py")["prepare_venv"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"--ray needs Python"):
        patch.setattr(sys, "version_info", (3, 15, 0))
        prepare_venv({"ray"})
    assert not (checkout / ".venv").exists()


@pytest.mark.parametrize(("minor", "expected"), [(14, "its extra, ray"), (15, "Python 3.14")])
def test_missing_ray_is_reported_before_the_model_is_resolved(minor, expected, monkeypatch):
    settings = load_settings({"ray": "local", "model": "./no/such/model"})
    with monkeypatch.context() as patch, pytest.raises(LaunchError, match=expected):
        patch.setattr(sys, "version_info", (3, minor, 0))
        patch.setattr(importlib.util, "find_spec", lambda _: None)
        launcher.serve_cluster(settings, print)

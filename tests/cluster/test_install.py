"""The package serves when installed outside the checkout. It uses this Python's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from support.checkpoints import get_tiny_checkpoint
from support.processes import ROOT, assert_serves, start_server

OFFLINE_PIP_FLAGS = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")


def run_checked(*command, cwd=None):
    subprocess.run(list(map(str, command)), check=True, cwd=cwd, timeout=200)


def list_package_files(package_directory):
    """Return the relative paths of all subpackages' files. Subpackages may be symlinks."""
    return {
        path.relative_to(package_directory)
        for subpackage in package_directory.iterdir()
        for path in subpackage.glob("**/*.*")
        if path.suffix != ".pyc"
    }


@pytest.fixture
def source(tmp_path):
    """A new git repository with the working tree's files, except those that git ignores."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs a git checkout")
    repository = tmp_path / "source"
    run_checked("git", "init", "--quiet", repository)
    git = ("git", "--git-dir", repository / ".git", "-c", "user.name=t", "-c", "user.email=t@test")
    run_checked(*git, "--work-tree", ROOT, "add", ".", cwd=ROOT)
    run_checked(
        *git, "-c", "commit.gpgsign=false", "commit", "--quiet", "--no-verify", "-m", "Snapshot"
    )
    run_checked("git", "reset", "--quiet", "--hard", cwd=repository)
    return repository


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_serves(origin, source, tmp_path):
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        pip_wheel = (sys.executable, "-m", "pip", "wheel", *OFFLINE_PIP_FLAGS)
        run_checked(*pip_wheel, "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    venv_directory = tmp_path / "venv"
    venv.create(venv_directory, symlinks=True)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    # Python ignores the .pth files in a directory that a .pth file adds, so the editable install
    # of the checkout is not importable.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip_install = (venv_directory / "bin/python", "-m", "pip", "install", *OFFLINE_PIP_FLAGS)
    run_checked(*pip_install, "--ignore-installed", requirement)
    expected_files = list_package_files(source / "kvbaton")
    shutil.rmtree(source)
    process_options = {
        "program": [venv_directory / "bin/kvbaton"],
        "cwd": tmp_path,
        "env": {"PYTHONPATH": ""},
    }
    with start_server(
        get_tiny_checkpoint(), process_options=process_options, device="cpu", share_process=True
    ) as server:
        assert_serves(server.wait_for_addresses()["grpc"])
        assert f"{venv_directory}/bin/kvbaton generate" in server.output
    assert (site_packages / "kvbaton/cluster/worker_process.py").exists()
    assert list_package_files(site_packages / "kvbaton") == expected_files

"""The child-process launcher that the cluster, ranks, grammar sandbox and load generators share."""

import os
import signal

import psutil
import pytest

from kvbaton.core.child_process import ChildProcess
from support.polling import wait_until_blocking

CHILD_SOURCE = """
import os, subprocess, sys
from kvbaton.core.child_process import open_parent_socket

parent = open_parent_socket()
if "--spawn" in sys.argv:
    print(subprocess.Popen(["sleep", "60"]).pid, file=parent.makefile("w", 1))
else:
    print(os.environ["GREETING"], repr(sys.stdin.read()), file=parent.makefile("w", 1))
parent.recv(1)
"""


@pytest.fixture(autouse=True)
def child_module(tmp_path, monkeypatch):
    (tmp_path / "example_child.py").write_text(CHILD_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)


def read_line(child):
    with child.socket.makefile() as reader:
        return reader.readline().strip()


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_child_gets_the_import_path_and_environment_and_exits_on_eof():
    with ChildProcess("example_child", environment={"GREETING": "hello"}) as child:
        assert read_line(child) == "hello ''"
        assert os.getpgid(child.pid) == os.getpgid(0)
        assert child.wait(timeout_s=0.01) is None
        child.socket.close()
        assert child.wait(timeout_s=60) == 0


@pytest.mark.parametrize("isolation", ["process_group", "session"])
def test_killing_an_isolated_child_kills_its_descendants(isolation):
    with ChildProcess("example_child", "--spawn", isolation=isolation) as child:
        descendant_pid = int(read_line(child))
        child.kill()
        assert child.poll() == -signal.SIGKILL
        wait_until_blocking(lambda: has_exited(descendant_pid), "descendant to exit", timeout_s=30)

import subprocess
import sys

import pytest
import torch

from kvbaton.engine.device.cpu_threads import CpuThreadAllocator, create_thread_allocator

# Calls the allocator method named on each input line, and prints the resulting thread count.
PEER_SCRIPT = """
import sys, torch
from kvbaton.engine.device.cpu_threads import CpuThreadAllocator
torch.set_num_threads(6)
allocator = CpuThreadAllocator(sys.argv[1])
for line in sys.stdin:
    getattr(allocator, line.strip())()
    print(torch.get_num_threads(), flush=True)
"""


@pytest.fixture
def six_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(original_count)


def test_cores_are_divided_among_busy_processes_only(tmp_path, six_threads):
    def call_peer(method):
        print(method, file=peer.stdin, flush=True)
        return int(peer.stdout.readline())

    def acquire_locally():
        allocator.acquire()
        return torch.get_num_threads()

    allocator = CpuThreadAllocator(tmp_path / "lock")
    command = [sys.executable, "-c", PEER_SCRIPT, tmp_path / "lock"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        assert (acquire_locally(), call_peer("acquire"), acquire_locally()) == (6, 3, 3)
        allocator.release()
        assert (call_peer("acquire"), acquire_locally()) == (6, 3)
        call_peer("release")
        assert acquire_locally() == 6
        call_peer("acquire")
        peer.kill()
    assert acquire_locally() == 6


def test_symlink_at_the_lock_path_is_not_followed(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert create_thread_allocator()
    [lock_path] = tmp_path.iterdir()
    lock_path.unlink()
    lock_path.symlink_to(tmp_path / "target")
    assert create_thread_allocator() is None
    assert "OMP_NUM_THREADS" in caplog.text
    assert not (tmp_path / "target").exists()


def test_omp_num_threads_disables_the_allocator(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert create_thread_allocator() is None

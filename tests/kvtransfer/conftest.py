import importlib.util
import sys

import pytest

from support.kv_workers import FakeKVWorker

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
requires_nixl = pytest.mark.skipif(
    not importlib.util.find_spec("nixl"), reason="needs the nixl extra"
)


@pytest.fixture(
    params=[
        pytest.param("shm", marks=requires_linux),
        pytest.param("nixl", marks=requires_nixl),
        "tcp",
        "grpc",
    ]
)
def transport(request):
    """Each transport that runs on a CPU."""
    return request.param


@pytest.fixture
async def worker_pair(transport):
    """A sender with random KV and a receiver with none, for each transport."""
    async with (
        FakeKVWorker(transport=transport) as sender,
        FakeKVWorker(transport=transport, seed=1) as receiver,
    ):
        yield sender.randomize_kv(), receiver


@pytest.fixture
async def sender():
    async with FakeKVWorker() as worker:
        yield worker.randomize_kv()


@pytest.fixture
async def receiver():
    async with FakeKVWorker(seed=1) as worker:
        yield worker

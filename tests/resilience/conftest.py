import importlib.util
import sys

import pytest

from support.checkpoints import get_tiny_checkpoint


@pytest.fixture
def model():
    return get_tiny_checkpoint()


@pytest.fixture(params=["shm", "nixl", "tcp", "grpc"])
def transport(request):
    if request.param == "shm" and sys.platform != "linux":
        pytest.skip("requires Linux")
    if request.param == "nixl" and not importlib.util.find_spec("nixl"):
        pytest.skip("requires the nixl extra")
    return request.param

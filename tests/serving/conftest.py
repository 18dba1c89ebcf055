import contextlib

import pytest
import pytest_asyncio

from support.checkpoints import get_tiny_checkpoint
from support.deployments import DEPLOYMENTS, start_cluster


@pytest.fixture(scope="session")
def checkpoint():
    return get_tiny_checkpoint()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def clusters(checkpoint):
    """A cluster for each deployment, shared by a module. Its tests must use the module's loop."""
    async with contextlib.AsyncExitStack() as stack:
        yield {
            deployment: await stack.enter_async_context(start_cluster(deployment, checkpoint))
            for deployment in DEPLOYMENTS
        }


@pytest.fixture(params=DEPLOYMENTS)
def cluster(request, clusters):
    return clusters[request.param]

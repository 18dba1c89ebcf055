"""Two checkpoints of one tiny model, and hooks that block or fail a worker at a chosen point."""

import contextlib
import time

import pytest
from safetensors.torch import load_file

from kvbaton.client.weights import WeightsAdmin
from support import oracle
from support.checkpoints import get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.polling import wait_until

OLD_CHECKPOINT, NEW_CHECKPOINT = get_tiny_checkpoint(), get_tiny_checkpoint(seed=1)
PROMPT = list(range(40, 100))
NORM_WEIGHT = "model.norm.weight"


def load_tensors(checkpoint):
    return load_file(checkpoint / "model.safetensors")


@contextlib.asynccontextmanager
async def start_cluster_with_admin(checkpoint=OLD_CHECKPOINT, **settings):
    async with (
        LocalCluster(checkpoint, **settings) as cluster,
        WeightsAdmin(cluster.control_address) as admin,
    ):
        yield cluster, admin


async def assert_serves_weights(cluster, checkpoint, version):
    """Check a reply against transformers on `checkpoint`, and its weight versions. Returns it."""
    reply = await cluster.client.generate(PROMPT, make_greedy_config(6, logprobs=0), timeout_s=60)
    (output,) = reply.outputs
    assert list(output.token_ids) == oracle.generate_greedy(checkpoint, PROMPT, 6)
    logprobs = oracle.compute_logprobs(checkpoint, [*PROMPT, *output.token_ids])
    expected = logprobs[len(PROMPT) - 1 : -1].max(-1).values.tolist()
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=1e-4)
    assert list(output.weight_versions) == [version] * 6
    return reply


async def wait_until_all_serve(cluster, version):
    registry = cluster.router.dispatcher.registry

    def serves_version(worker):
        is_routable = worker in registry.get_routable_workers(worker.role)
        return is_routable and worker.weights.version == version

    await wait_until(lambda: all(map(serves_version, registry.workers.values())))


def block_step_until(runtime, step_number, is_released):
    """Block the `step_number`-th step from now, counted from 1, until `is_released()`."""
    runner, num_steps = runtime.engine.runner, 0
    execute_model = runner.execute_model

    def wait_and_execute(scheduler_output):
        nonlocal num_steps
        num_steps += 1
        deadline = time.monotonic() + 60
        while num_steps == step_number and not is_released() and time.monotonic() < deadline:
            time.sleep(0.002)
        execute_model(scheduler_output)

    runner.execute_model = wait_and_execute


def inject_update_failure(runtime, should_fail):
    """While `should_fail()`, a weight update corrupts one tensor and then raises."""
    executor = runtime.executor
    update_weights = executor.update_weights

    def update_or_fail(source, version):
        if not should_fail():
            return update_weights(source, version)
        executor.model.weight_store.shards[NORM_WEIGHT].target.neg_()
        raise RuntimeError("the device failed")

    executor.update_weights = update_or_fail

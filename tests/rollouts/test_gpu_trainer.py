"""This process is the trainer. The workers run in other processes, as CUDA IPC requires."""

import pytest
import torch

from kvbaton import KvbatonError, Rollouts
from kvbaton.cluster import launch
from support import oracle
from support.cluster import make_greedy_config
from support.processes import EPHEMERAL_PORTS
from support.rollouts import NEW_CHECKPOINT, OLD_CHECKPOINT, PROMPT, load_tensors

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive]

KV_CACHE_GIB = 4


@pytest.fixture(scope="module")
def rollouts():
    settings = {
        "dtype": "float32",
        "buffer_size_gb": KV_CACHE_GIB,
        "max_step_tokens": 64,
        "max_cudagraph_capture_size": 16,
        "start_timeout_s": 120,
    }
    with (
        launch(OLD_CHECKPOINT, share_process=True, **settings, **EPHEMERAL_PORTS) as cluster,
        Rollouts(cluster.grpc_address, cluster.control_address) as rollouts,
    ):
        yield rollouts


def load_gpu_tensors(checkpoint):
    return {name: tensor.cuda() for name, tensor in load_tensors(checkpoint).items()}


def assert_serves_weights(rollouts, checkpoint, version):
    ((rollout,),) = rollouts.generate([PROMPT], make_greedy_config(8), timeout_s=60)
    assert rollout.token_ids == oracle.generate_greedy(checkpoint, PROMPT, 8)
    assert rollout.weight_versions == [version] * 8


def test_cuda_graphs_use_weights_updated_by_cuda_ipc_or_stream(rollouts):
    new_tensors = load_gpu_tensors(NEW_CHECKPOINT)
    version = rollouts.update_weights(new_tensors, cuda_ipc=True)
    assert_serves_weights(rollouts, NEW_CHECKPOINT, version)
    version = rollouts.update_weights(load_gpu_tensors(OLD_CHECKPOINT))
    assert_serves_weights(rollouts, OLD_CHECKPOINT, version)
    with pytest.raises(KvbatonError, match=r"nothing was changed.*is missing"):
        rollouts.update_weights(dict(list(new_tensors.items())[1:]), cuda_ipc=True)
    # Reopening the same allocations requires that the worker has closed their handles.
    version = rollouts.update_weights(new_tensors, cuda_ipc=True)
    assert_serves_weights(rollouts, NEW_CHECKPOINT, version)


def test_sleep_frees_kv_cache_and_update_does_not_reallocate_it(rollouts):
    tensors = load_gpu_tensors(OLD_CHECKPOINT)
    initial_free_bytes, _ = torch.cuda.mem_get_info()
    rollouts.sleep(weights=True)
    version = rollouts.update_weights(tensors, cuda_ipc=True)
    assert torch.cuda.mem_get_info()[0] - initial_free_bytes > 0.9 * KV_CACHE_GIB * 2**30
    rollouts.wake()
    assert_serves_weights(rollouts, OLD_CHECKPOINT, version)

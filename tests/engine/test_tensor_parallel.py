"""Executors of several ranks, compared with a single rank and with transformers."""

import ipaddress
import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from kvbaton.core.settings.device import DeviceSettings
from kvbaton.engine.distributed.commands import GatherWeightCommand
from kvbaton.engine.distributed.tensor_parallel_group import TensorParallelGroup
from kvbaton.engine.executor import Executor
from kvbaton.engine.sampling.metadata import LogprobsRequest, SamplerParams
from support.checkpoints import get_tiny_checkpoint
from support.oracle import generate_greedy
from support.runner_driver import (
    DEFAULT_SETTINGS,
    RunnerDriver,
    load_executor,
    make_edits,
    make_mask,
    make_random_prompt,
)

RANK_SCRIPT = Path(__file__).parents[1] / "support" / "rank_process.py"
PROMPTS = [make_random_prompt(length) for length in (1, 17, 50)]
UNEVEN_SHARDS = {"vocab_size": 323, "intermediate_size": 90, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def rank_processes():
    command = [sys.executable, RANK_SCRIPT]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, text=True) for _ in range(3)]
    yield processes
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def load_sharded(rank_processes, tmp_path):
    """A context manager that yields the driver's executor in a group of `num_ranks`."""

    @contextmanager
    def load(checkpoint, num_ranks, **fields):
        fields = DEFAULT_SETTINGS | fields | {"tensor_parallel_size": num_ranks}
        rendezvous_path = Path(tempfile.mkdtemp(dir=tmp_path), "ranks")
        for rank, process in enumerate(rank_processes[: num_ranks - 1], 1):
            arguments = [fields, str(checkpoint), rank, str(rendezvous_path)]
            print(json.dumps(arguments), file=process.stdin, flush=True)
        settings = DeviceSettings(**fields)
        group = TensorParallelGroup(settings, 0, rendezvous_path, timeout_s=120)
        yield Executor(settings, checkpoint, group)
        group.broadcast_command(GatherWeightCommand("nonexistent"))  # Ends the ranks' loops.

    return load


@pytest.mark.parametrize(
    ("num_ranks", "preset", "overrides"),
    [
        (2, "qwen3", {}),
        (4, "llama", UNEVEN_SHARDS | {"attention_bias": True, "mlp_bias": True}),
        (2, "mixtral", {}),
        (2, "gpt_oss", {}),
        (4, "gpt_oss_mxfp4", {"intermediate_size": 224}),
    ],
)
def test_sharding_preserves_tokens_and_fingerprint(load_sharded, num_ranks, preset, overrides):
    checkpoint = get_tiny_checkpoint(preset, **overrides)
    with load_sharded(checkpoint, num_ranks) as executor:
        assert executor.kv_cache.paged_cache.pages.shape[3] == 1
        assert executor.model.weights_version == load_executor(checkpoint).model.weights_version
        generated = RunnerDriver(executor).generate(PROMPTS, 4, chunk_tokens=30)
    assert generated == [generate_greedy(checkpoint, prompt, 4) for prompt in PROMPTS]


def test_all_ranks_sample_the_same_tokens(load_sharded):
    def sample_tokens(executor):
        driver = RunnerDriver(executor)
        outputs = driver.decode(
            driver.prefill(PROMPTS, max_tokens=5, num_top_logprobs=1),
            5,
            SamplerParams(1.5, 50, 0.95, 0.0, 2**63 + 5),
            edits={0: make_edits({3: (4.0, 1.2, 1.0)}), 2: make_edits({9: (1.0, 9.0, 0.0)})},
            masks={1: make_mask(range(100, 200))},
            logprobs={1: LogprobsRequest(2, is_raw=False)},
            num_beam_candidates={2: 2},
        )
        return [output.tokens for output in outputs]

    settings = {"deterministic": True, "kv_cache_dtype": "float8"}
    unsharded = load_executor(get_tiny_checkpoint(), **settings)
    with load_sharded(get_tiny_checkpoint(), 2, **settings) as sharded:
        assert sharded.kv_cache.paged_cache.scales.equal(unsharded.kv_cache.paged_cache.scales)
        assert sample_tokens(sharded) == sample_tokens(unsharded)


def test_update_export_and_sleep_reach_every_rank(load_sharded):
    old_checkpoint, new_checkpoint = get_tiny_checkpoint("qwen2"), get_tiny_checkpoint("qwen2", 1)
    prompt = PROMPTS[1]
    with load_sharded(old_checkpoint, 4) as executor:
        driver, original_version = RunnerDriver(executor), executor.model.weights_version
        exported = dict(executor.export_weights())
        executor.update_weights(new_checkpoint, version=1)
        assert driver.generate([prompt], 3) == [generate_greedy(new_checkpoint, prompt, 3)]
        executor.sleep(offload_weights=True)
        executor.update_weights(exported, version=0)
        executor.wake_up()
        assert executor.model.weights_version == original_version
        assert driver.generate([prompt], 3) == [generate_greedy(old_checkpoint, prompt, 3)]


def test_ranks_listen_on_loopback_only(load_sharded, rank_processes):
    with load_sharded(get_tiny_checkpoint(), 2):
        sockets = psutil.Process(rank_processes[0].pid).net_connections()
    assert sockets
    assert all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in sockets)


@pytest.mark.gpu
def test_two_gpus_match_the_reference(load_sharded):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with load_sharded(get_tiny_checkpoint(), 2, device="cuda") as executor:
        generated = RunnerDriver(executor).generate(PROMPTS, 4)
    assert generated == [generate_greedy(get_tiny_checkpoint(), prompt, 4) for prompt in PROMPTS]

"""The blocking API, the NeMo-RL adapter and the CLI, against a server in separate processes."""

import subprocess
import sys
from collections import UserDict

import pytest
import torch

from kvbaton import KvbatonError, Rollouts
from kvbaton.client.nemo import NemoGeneration
from support import oracle, processes
from support.cluster import make_greedy_config
from support.rollouts import NEW_CHECKPOINT, OLD_CHECKPOINT, PROMPT, load_tensors

PAD_TOKEN_ID = 256
NEMO_CONFIG = {
    "max_new_tokens": 2048,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": None,
    "stop_token_ids": None,
    "stop_strings": None,
    "colocated": {"enabled": True},
    "_pad_token_id": PAD_TOKEN_ID,
}


class FakeBatchedDataDict(UserDict):
    """Replaces NeMo-RL's BatchedDataDict."""


@pytest.fixture(scope="module")
def addresses():
    settings = {"device": "cpu", "max_model_len": 24, "buffer_size_gb": 0.01}
    with processes.start_server(OLD_CHECKPOINT, "--share-process", **settings) as server:
        yield server.wait_for_addresses()


@pytest.fixture
def rollouts(addresses):
    with Rollouts(addresses["grpc"], addresses["control"]) as rollouts:
        rollouts.update_weights(OLD_CHECKPOINT)
        yield rollouts


def is_asleep(addresses):
    statuses = processes.get_worker_statuses(addresses["control"])
    return {status["suspended"] for status in statuses} == {True}


def make_batch(*prompts):
    max_length = max(map(len, prompts))
    padded_prompts = [prompt + [PAD_TOKEN_ID] * (max_length - len(prompt)) for prompt in prompts]
    return FakeBatchedDataDict(
        input_ids=torch.tensor(padded_prompts),
        input_lengths=torch.tensor([len(prompt) for prompt in prompts]),
    )


def test_adapter_returns_right_padded_rows_in_input_batch_type(rollouts):
    long_prompt, short_prompt = PROMPT[:20], PROMPT[:5]
    long_output = oracle.generate_greedy(OLD_CHECKPOINT, long_prompt, 4)
    short_output = oracle.generate_greedy(OLD_CHECKPOINT, short_prompt, 6)
    adapter = NemoGeneration({**NEMO_CONFIG, "stop_token_ids": [short_output[-1]]}, rollouts)
    result = adapter.generate(make_batch(long_prompt, short_prompt), greedy=True)
    assert type(result) is FakeBatchedDataDict
    assert result["output_ids"].tolist() == [
        long_prompt + long_output + [PAD_TOKEN_ID] * 2,
        short_prompt + short_output + [PAD_TOKEN_ID] * 15,
    ]
    assert result["generation_lengths"].tolist() == [4, 6]
    assert result["unpadded_sequence_lengths"].tolist() == [24, 11]
    assert result["truncated"].tolist() == [True, False]
    logprobs = oracle.compute_logprobs(OLD_CHECKPOINT, short_prompt + short_output)
    expected = [0] * 5 + logprobs[4:-1].max(-1).values.tolist() + [0] * 15
    assert result["logprobs"][1].tolist() == pytest.approx(expected, abs=1e-4)


def test_adapter_applies_stop_strings_per_row(rollouts):
    ((rollout,),) = rollouts.generate([PROMPT[:5]], make_greedy_config(19))
    letter = next(char for char in rollout.text if char.isascii() and char.isalpha())
    batch = make_batch(PROMPT[:5], PROMPT[:5])
    batch["stop_strings"] = [None, [letter]]
    adapter = NemoGeneration({**NEMO_CONFIG, "ignore_eos": True}, rollouts)
    assert adapter.generate(batch, greedy=True)["truncated"].tolist() == [True, False]


def test_adapter_supports_colocated_training_step(rollouts, addresses):
    adapter = NemoGeneration({**NEMO_CONFIG, "max_new_tokens": 3}, rollouts)
    assert adapter.finish_generation(release_gpu=False)
    assert not is_asleep(addresses)
    assert adapter.finish_generation()
    assert adapter.prepare_for_generation(tags=["weights"])
    assert adapter.update_weights(load_tensors(NEW_CHECKPOINT))
    assert is_asleep(addresses)
    assert adapter.prepare_for_generation(tags=["kv_cache"])
    result = adapter.generate(make_batch(PROMPT[:9]), greedy=True)
    expected = oracle.generate_greedy(NEW_CHECKPOINT, PROMPT[:9], 3)
    assert result["output_ids"][0, 9:].tolist() == expected
    with pytest.raises(KvbatonError, match=r"call update_weights"):
        adapter.update_weights_via_ipc_zmq()


def test_cli_updates_sleeping_cluster_from_relative_path(rollouts, addresses):
    def run_cli(*arguments):
        return processes.run_command(
            *arguments, "--router", addresses["control"], cwd=NEW_CHECKPOINT.parent
        )

    assert run_cli("sleep", "--weights", "--running", "abort") == (0, "The workers are asleep.\n")
    exit_status, output = run_cli("update-weights", NEW_CHECKPOINT.name)
    assert exit_status == 0
    assert is_asleep(addresses)
    assert run_cli("wake") == (0, "The workers are awake.\n")
    ((rollout,),) = rollouts.generate([PROMPT[:9]], make_greedy_config(3))
    assert rollout.token_ids == oracle.generate_greedy(NEW_CHECKPOINT, PROMPT[:9], 3)
    assert output == f"The weights are now version {rollout.weight_versions[0]}.\n"


def test_adapter_does_not_import_torch():
    code = "import sys, kvbaton.client.nemo; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=processes.ROOT).returncode == 0

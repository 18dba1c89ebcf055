import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.core.errors import CheckpointError
from kvbaton.models.weights import EMBEDDING_WEIGHT, LM_HEAD_WEIGHT
from support import oracle
from support.checkpoints import copy_checkpoint, get_tiny_checkpoint
from support.runner_driver import RunnerDriver, load_executor, make_random_prompt

PROMPT = make_random_prompt(20)
UP_WEIGHT = "model.layers.1.mlp.up_proj.weight"
GATE_WEIGHT = "model.layers.1.mlp.gate_proj.weight"


def load_tensors(checkpoint):
    return load_file(checkpoint / "model.safetensors")


def load_weights_version(checkpoint):
    return load_executor(checkpoint).model.weights_version


def copy_with_tensors(checkpoint, parent, replacements):
    """A value of None in `replacements` removes that tensor."""
    copy = copy_checkpoint(checkpoint, parent)
    tensors = load_tensors(checkpoint) | replacements
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, copy / "model.safetensors", metadata={"format": "pt"})
    return copy


def copy_as_two_files(checkpoint, parent):
    copy = copy_checkpoint(checkpoint, parent)
    (copy / "model.safetensors").unlink()
    tensors = load_tensors(checkpoint)
    weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file_name in set(weight_map.values()):
        file_tensors = {name: tensors[name] for name in tensors if weight_map[name] == file_name}
        save_file(file_tensors, copy / file_name)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return copy


def test_tied_checkpoint_may_also_store_an_identical_lm_head(tmp_path):
    tied = get_tiny_checkpoint(tie_word_embeddings=True)
    lm_head = {LM_HEAD_WEIGHT: load_tensors(tied)[EMBEDDING_WEIGHT]}
    executor = load_executor(copy_with_tensors(tied, tmp_path, lm_head))
    assert RunnerDriver(executor).generate([PROMPT], 5) == [oracle.generate_greedy(tied, PROMPT, 5)]
    assert executor.model.weights_version == load_weights_version(tied)


def test_tied_checkpoint_with_a_different_lm_head_is_rejected(tmp_path):
    tied = get_tiny_checkpoint(tie_word_embeddings=True)
    with pytest.raises(CheckpointError, match="set tie_word_embeddings to false"):
        load_executor(copy_with_tensors(tied, tmp_path, {LM_HEAD_WEIGHT: torch.ones(320, 64)}))


@pytest.mark.parametrize(
    ("replacements", "error_pattern"),
    [
        ({LM_HEAD_WEIGHT: None}, f"is missing {LM_HEAD_WEIGHT}"),
        ({UP_WEIGHT: None}, f"is missing {UP_WEIGHT}"),
        (
            {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)},
            "unexpected tensor .*q_proj.bias",
        ),
        ({UP_WEIGHT: torch.ones(64, 128)}, rf"{UP_WEIGHT} has shape \[64, 128\].*\[128, 64\]"),
        ({UP_WEIGHT: torch.ones(128, 64, dtype=torch.int8)}, f"{UP_WEIGHT} has dtype torch.int8"),
    ],
)
def test_mismatched_tensor_is_rejected_by_name(tmp_path, replacements, error_pattern):
    with pytest.raises(CheckpointError, match=error_pattern):
        load_executor(copy_with_tensors(get_tiny_checkpoint(), tmp_path, replacements))


def test_file_sharding_and_stored_rope_frequencies_do_not_change_the_weights_version(tmp_path):
    inv_freq = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    with_inv_freq = copy_with_tensors(get_tiny_checkpoint(), tmp_path, inv_freq)
    checkpoint = copy_as_two_files(with_inv_freq, tmp_path)
    assert load_weights_version(checkpoint) == load_weights_version(get_tiny_checkpoint())


def test_error_for_a_truncated_or_missing_file_names_the_file(tmp_path):
    checkpoint = copy_as_two_files(get_tiny_checkpoint(), tmp_path)
    path = checkpoint / "model-1.safetensors"
    for inject_fault in (lambda: path.write_bytes(path.read_bytes()[:-4]), path.unlink):
        inject_fault()
        with pytest.raises(CheckpointError, match=path.name):
            load_executor(checkpoint)
    (checkpoint / "model.safetensors.index.json").unlink()
    with pytest.raises(CheckpointError, match="only safetensors"):
        load_executor(checkpoint)


@pytest.mark.parametrize("preset", ["qwen3_moe", "gpt_oss", "gpt_oss_mxfp4"])
def test_flipping_one_bit_of_any_tensor_changes_the_fingerprint(preset):
    executor = load_executor(get_tiny_checkpoint(preset, num_hidden_layers=1), dtype="bfloat16")
    fingerprints = {executor.model.weights_version.fingerprint}
    for expected_count, (name, tensor) in enumerate(list(executor.export_weights()), 2):
        tensor.view(torch.uint8).view(-1)[-1] ^= 0x80
        executor.update_weights({name: tensor}, version=1)
        fingerprints.add(executor.model.weights_version.fingerprint)
        assert len(fingerprints) == expected_count


def test_permuting_values_changes_the_fingerprint():
    executor, tensors = load_executor(get_tiny_checkpoint()), load_tensors(get_tiny_checkpoint())
    permutations = [
        {},
        {UP_WEIGHT: tensors[UP_WEIGHT].flip(0)},
        {UP_WEIGHT: tensors[UP_WEIGHT].flip(1)},
        {UP_WEIGHT: tensors[GATE_WEIGHT], GATE_WEIGHT: tensors[UP_WEIGHT]},
    ]
    fingerprints = set()
    for permutation in permutations:
        executor.update_weights(tensors | permutation, version=1)
        fingerprints.add(executor.model.weights_version.fingerprint)
    assert len(fingerprints) == 4


def test_weights_fingerprint_never_changes_between_versions():
    executor = load_executor(get_tiny_checkpoint(), dtype="bfloat16")
    tensors = {
        name: (torch.arange(tensor.numel()) % 251 - 100.0).view(tensor.shape)
        for name, tensor in executor.export_weights()
    }
    executor.update_weights(tensors, version=1)
    assert executor.model.weights_version.fingerprint == "7b93a9c0e9ff6cdc"

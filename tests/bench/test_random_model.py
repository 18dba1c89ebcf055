"""Model presets, and checkpoints with random weights."""

import json
import math

import pytest
import torch

from kvbaton.bench.model_presets import MODEL_PRESETS
from kvbaton.bench.random_model import write_random_model
from kvbaton.core.errors import SettingsError
from kvbaton.models.checkpoint import open_checkpoint
from kvbaton.models.config_loader import load_config
from kvbaton.models.loader import build_meta_store
from kvbaton.models.tokenizer import load_tokenizer
from support.checkpoints import get_tiny_checkpoint

# By tensor name suffix. An MXFP4 block packs two parameters per byte, and scales are not counted.
PARAMETERS_PER_ELEMENT = {"blocks": 2, "scales": 0}


def load_meta_store(model_directory):
    return build_meta_store(load_config(model_directory), torch.bfloat16)


@pytest.mark.parametrize(
    ("preset", "expected_billions"),
    [("llama-8b", 8.03), ("qwen3-0.6b", 0.6), ("qwen2.5-1.5b", 1.54), ("gpt-oss-20b", 20.91)],
)
def test_preset_has_the_published_parameter_count(tmp_path, preset, expected_billions):
    (tmp_path / "config.json").write_text(json.dumps(MODEL_PRESETS[preset]))
    num_parameters = sum(
        math.prod(weight.shape) * PARAMETERS_PER_ELEMENT.get(name.rpartition("_")[2], 1)
        for name, weight in load_meta_store(tmp_path).shards.items()
    )
    assert round(num_parameters / 1e9, 2) == expected_billions


@pytest.mark.parametrize("preset", ["qwen3", "mixtral", "gpt_oss_mxfp4"])
def test_random_model_is_a_complete_checkpoint(tmp_path, preset):
    write_random_model(str(get_tiny_checkpoint(preset)), tmp_path)
    load_meta_store(tmp_path).validate_tensors(open_checkpoint(tmp_path), complete=True)
    assert load_tokenizer(tmp_path).get_vocab_size() == load_config(tmp_path).vocab_size


def test_non_empty_directory_is_not_modified(tmp_path):
    (tmp_path / "config.json").write_text("original")
    with pytest.raises(SettingsError, match="not empty"):
        write_random_model("tiny", tmp_path)
    assert (tmp_path / "config.json").read_text() == "original"

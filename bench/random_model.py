"""Writes a checkpoint with a real model's tensor shapes and seeded random weights."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ..core.errors import SettingsError
from ..models.config import ModelConfig
from ..models.config_loader import load_config
from ..models.hub import WEIGHTS_INDEX_FILE, read_json, resolve_model
from ..models.loader import build_meta_store
from ..models.weights import EMBEDDING_WEIGHT, LM_HEAD_WEIGHT
from .model_presets import BOS_TOKEN_ID, EOS_TOKEN_ID, MODEL_PRESETS

_SHARD_BYTES = 1 << 30
# A low gain on the projections into the residual stream keeps a deep model's activations finite.
_RESIDUAL_GAIN = 0.3
_RESIDUAL_PROJECTIONS = ("o_proj", "down_proj", ".w2.")
# Gives the logits enough variance for top_p to exclude a part of the vocabulary.
_LM_HEAD_GAIN = 2.0
_BIAS_STD = 0.01
_FP4_RMS = 2.9
_MXFP4_GROUP_SIZE, _MXFP4_EXPONENT_BIAS = 32, 127
_CHAT_TEMPLATE = "{% for turn in messages %}[{{ turn.role }}] {{ turn.content }}\n{% endfor %}"


def write_random_model(shape: str, model_directory: Path) -> None:
    """Write a config, a tokenizer and weights to `model_directory`, which must be new or empty.

    `shape` is a key of `MODEL_PRESETS`, or a model name or directory whose config.json is used.
    """
    if model_directory.exists() and (
        not model_directory.is_dir() or any(model_directory.iterdir())
    ):
        raise SettingsError(f"{model_directory} exists and is not empty; choose another directory")
    hf_config = _read_config(shape) | {"bos_token_id": BOS_TOKEN_ID, "eos_token_id": EOS_TOKEN_ID}
    try:
        model_directory.mkdir(parents=True, exist_ok=True)
        (model_directory / "config.json").write_text(json.dumps(hf_config, indent=2))
        config = load_config(model_directory)
        _write_tokenizer(model_directory, config.vocab_size)
        _write_weights(model_directory, config)
    except BaseException as error:
        shutil.rmtree(model_directory, ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise SettingsError(f"cannot write {model_directory}: {error}") from None
        raise


def _read_config(shape: str) -> dict[str, Any]:
    if shape in MODEL_PRESETS:
        return dict(MODEL_PRESETS[shape])
    if "/" not in shape and not Path(shape).is_dir():
        raise SettingsError(f"{shape!r} is neither a model nor one of {', '.join(MODEL_PRESETS)}")
    return read_json(resolve_model(shape, weights=False) / "config.json")


def _write_weights(model_directory: Path, config: ModelConfig) -> None:
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(_generate_checkpoint_shards(config), 1):
        file_name = f"model-{number:05}.safetensors"
        save_file(tensors, model_directory / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file_name)
    index = {"metadata": {}, "weight_map": weight_map}
    (model_directory / WEIGHTS_INDEX_FILE).write_text(json.dumps(index))


def _generate_checkpoint_shards(config: ModelConfig) -> Iterator[dict[str, torch.Tensor]]:
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    size_bytes = 0
    for name, weight in build_meta_store(config, torch.bfloat16).shards.items():
        if size_bytes > _SHARD_BYTES:
            yield tensors
            tensors, size_bytes = {}, 0
        tensor = torch.empty(weight.shape, dtype=weight.target.dtype, device=generator.device)
        tensors[name] = _initialize_tensor(tensor, name, config, generator).cpu()
        size_bytes += tensor.nbytes
    yield tensors


def _initialize_tensor(
    tensor: torch.Tensor, name: str, config: ModelConfig, generator: torch.Generator
) -> torch.Tensor:
    gain = _RESIDUAL_GAIN if any(part in name for part in _RESIDUAL_PROJECTIONS) else 1.0
    if name.endswith("norm.weight"):
        return tensor.fill_(1)
    if name.endswith("_blocks"):
        return tensor.random_(generator=generator)
    if name.endswith("_scales"):
        scale = gain / _FP4_RMS / math.sqrt(tensor.shape[-1] * _MXFP4_GROUP_SIZE)
        return tensor.fill_(_MXFP4_EXPONENT_BIAS + round(math.log2(scale)))
    if name.endswith("bias"):
        std = _BIAS_STD
    elif name.endswith("sinks") or (name == EMBEDDING_WEIGHT and not config.tie_word_embeddings):
        std = 1.0
    elif name in (EMBEDDING_WEIGHT, LM_HEAD_WEIGHT):
        std = _LM_HEAD_GAIN / math.sqrt(tensor.shape[-1])
    else:
        std = gain / math.sqrt(tensor.shape[-1])
    return tensor.normal_(std=std, generator=generator)


def _write_tokenizer(model_directory: Path, vocab_size: int) -> None:
    """Write a byte-level tokenizer without merges. An id N above the special tokens is " tN"."""
    if vocab_size <= EOS_TOKEN_ID:
        raise SettingsError(
            f"vocab_size is {vocab_size}; a random model requires more than {EOS_TOKEN_ID}"
        )
    special_tokens = {"bos_token": "<|begin|>", "eos_token": "<|end|>"}
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special_tokens.values()]
    tokens += (f"Ġt{token_id}" for token_id in range(len(tokens), vocab_size))
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, range(vocab_size), strict=True)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens.values()))
    tokenizer.save(str(model_directory / "tokenizer.json"))
    tokenizer_config = special_tokens | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": _CHAT_TEMPLATE,
    }
    (model_directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))

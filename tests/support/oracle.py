"""Reference results from transformers, in float32 by default. Models and tokens are cached."""

import json
import warnings
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM


def load_reference_model(model_directory, dtype=torch.float32):
    return _load_cached_model(str(model_directory), dtype)


def generate_greedy(model_directory, prompt_ids, max_tokens) -> list[int]:
    """Return `max_tokens` tokens, ignoring EOS."""
    return list(_generate_cached(str(model_directory), tuple(prompt_ids), max_tokens))


@torch.no_grad()
def compute_logprobs(model_directory, token_ids, dtype=torch.float32) -> torch.Tensor:
    """Return [tokens, vocabulary]; row i is the distribution of the token after `token_ids[i]`."""
    logits = load_reference_model(model_directory, dtype)(torch.tensor([list(token_ids)])).logits
    return logits[0].float().log_softmax(-1)


@cache
def _load_cached_model(model_directory, dtype):
    config_path = Path(model_directory, "config.json")
    if config_path.exists() and "quantization_config" in json.loads(config_path.read_text()):
        return _load_dequantized_model(model_directory, dtype)
    return AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype).eval()


def _load_dequantized_model(model_directory, dtype):
    """The MXFP4 loader of transformers needs more packages, so only its dequantization is used."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = AutoConfig.from_pretrained(model_directory)
    del config.quantization_config
    tensors = load_file(Path(model_directory, "model.safetensors"))
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.load_state_dict(tensors)
    return model.eval()


@cache
@torch.no_grad()
def _generate_cached(model_directory, prompt_ids, max_tokens):
    model, tokens, past_key_values = load_reference_model(model_directory), [], None
    for _ in range(max_tokens):
        inputs = torch.tensor([tokens[-1:] or prompt_ids])
        # The oldest supported transformers does not know the new name of `past_key_values`.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            output = model(
                inputs, past_key_values=past_key_values, use_cache=True, logits_to_keep=1
            )
            past_key_values = output.past_key_values
        tokens.append(int(output.logits[0, -1].argmax()))
    return tuple(tokens)

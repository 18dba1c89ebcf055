"""Parses a Hugging Face config.json into a `ModelConfig`."""

import math
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..core.errors import CheckpointError
from .config import ModelConfig, RopeConfig
from .hub import read_json
from .registry import ARCHITECTURES, ArchitectureSpec

_MAX_LAYERS = 4096
# Keys that change the model's output, with the values that are implemented.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1.0,),
    "rope_interleaved": (False,),
    "swiglu_alpha": (1.702,),
    "is_causal": (True,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "per_layer_config": ({},),
}


def load_config(model_directory: Path) -> ModelConfig:
    """Raise `CheckpointError` if config.json is invalid, or needs an unimplemented feature."""
    path = model_directory / "config.json"
    hf_config = read_json(path)
    try:
        return _parse_config(hf_config)
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
    except KeyError as error:
        reason = f"{error} is missing"
    except (CheckpointError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        reason = str(error)
    raise CheckpointError(f"{path}: {reason}")


def _parse_config(hf_config: dict[str, Any]) -> ModelConfig:
    _validate_supported("model_type", hf_config.get("model_type"), tuple(ARCHITECTURES))
    spec = ARCHITECTURES[hf_config["model_type"]]
    hf_config = spec.defaults | hf_config | spec.overrides
    for architecture in hf_config.get("architectures") or ():
        _validate_supported("architectures", architecture, (spec.architecture,))
    for key, supported in _SUPPORTED_VALUES.items():
        if hf_config.get(key) is not None:
            _validate_supported(key, hf_config[key], supported)
    num_heads = _get_positive_int(hf_config, "num_attention_heads")
    rope = _parse_rope(hf_config)
    max_positions = _get_positive_int(hf_config, "max_position_embeddings", 1 << 31)
    if rope.rope_type == "yarn":  # Qwen's guides add YaRN without raising max_position_embeddings.
        max_positions = max(max_positions, int(rope.factor * rope.original_max_position_embeddings))
    head_dim = hf_config.get("head_dim") or _get_positive_int(hf_config, "hidden_size") // num_heads
    derived_fields = {
        "num_key_value_heads": hf_config.get("num_key_value_heads") or num_heads,
        "head_dim": head_dim,
        "max_position_embeddings": max_positions,
        "qkv_bias": hf_config["attention_bias"],
        "output_bias": hf_config["attention_bias"] and spec.supports_output_bias,
        "layer_windows": _parse_layer_windows(hf_config, spec),
        "rope": rope,
        "experts": _parse_experts(hf_config, spec),
        "dtype": hf_config.get("dtype") or hf_config.get("torch_dtype"),
    }
    return ModelConfig.model_validate(hf_config | derived_fields)


def _validate_supported(key: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        hint = f"use {' or '.join(map(repr, supported))}" if supported else "remove it"
        raise CheckpointError(f"{key} = {value!r} is not implemented; {hint}")


def _get_positive_int(hf_config: dict[str, Any], key: str, max_value: int = 1 << 20) -> int:
    value = hf_config[key]
    if not isinstance(value, int) or not 0 < value <= max_value:
        raise CheckpointError(f"{key} must be an integer from 1 to {max_value}, not {value!r}")
    return value


def _parse_layer_windows(hf_config: dict[str, Any], spec: ArchitectureSpec) -> list[int | None]:
    layers = range(_get_positive_int(hf_config, "num_hidden_layers", _MAX_LAYERS))
    window = hf_config["sliding_window"] if hf_config["use_sliding_window"] else None
    if layer_types := hf_config.get("layer_types"):
        for layer_type in layer_types:
            _validate_supported("layer_types", layer_type, ("full_attention", "sliding_attention"))
        return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]
    if period := spec.sliding_window_pattern:
        return [window if (layer + 1) % period else None for layer in layers]
    return [window if layer >= hf_config["max_window_layers"] else None for layer in layers]


def _parse_rope(hf_config: dict[str, Any]) -> RopeConfig:
    params = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    if not isinstance(params, dict):
        raise CheckpointError("rope_scaling and rope_parameters must be JSON objects")
    params = {key: value for key, value in params.items() if value is not None}
    rope_type = params.get("rope_type", params.get("type", "default"))
    _validate_supported("rope_type", rope_type, ("default", "linear", "llama3", "yarn"))
    _validate_supported("partial_rotary_factor", params.get("partial_rotary_factor", 1.0), (1.0,))
    if nested_keys := [key for key, value in params.items() if isinstance(value, dict)]:
        raise CheckpointError(
            f"rope_parameters.{nested_keys[0]}: per-layer RoPE parameters are not implemented"
        )
    rope_theta = params.get("rope_theta", hf_config["rope_theta"])
    fields = {"rope_type": rope_type, "rope_theta": rope_theta}
    if rope_type != "default":
        fields["factor"] = params["factor"]
    if rope_type in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        fields[key] = hf_config.get(key) or params.get(key) or hf_config["max_position_embeddings"]
    if rope_type == "llama3":
        fields |= {key: params[key] for key in ("low_freq_factor", "high_freq_factor")}
    if rope_type == "yarn":
        fields |= _parse_yarn(params)
    return RopeConfig.model_validate(fields)


def _parse_yarn(params: dict[str, Any]) -> dict[str, Any]:
    def get_mscale(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(1, params["factor"]))

    if params.get("mscale") and params.get("mscale_all_dim"):
        default_factor = get_mscale(params["mscale"]) / get_mscale(params["mscale_all_dim"])
    else:
        default_factor = get_mscale(1)
    return {
        "beta_fast": params.get("beta_fast") or 32,
        "beta_slow": params.get("beta_slow") or 1,
        "truncate": params.get("truncate", True),
        "attention_factor": params.get("attention_factor", default_factor),
    }


def _parse_experts(hf_config: dict[str, Any], spec: ArchitectureSpec) -> dict[str, Any] | None:
    if quantization_config := hf_config.get("quantization_config"):
        quant_method = quantization_config.get("quant_method")
        if quant_method not in spec.quant_methods:
            raise CheckpointError(
                f"quantization_config ({quant_method}) is not implemented for "
                f"{hf_config['model_type']}; use the unquantized checkpoint"
            )
    if spec.default_num_experts is None:
        return None
    num_experts = hf_config.get("num_local_experts") or hf_config.get("num_experts")
    intermediate_size = hf_config.get("moe_intermediate_size") or hf_config["intermediate_size"]
    dense_layers = hf_config.get("mlp_only_layers") or ()
    sparse_step = hf_config.get("decoder_sparse_step", 1)
    return {
        "num_experts": num_experts or spec.default_num_experts,
        "num_experts_per_tok": hf_config["num_experts_per_tok"],
        "moe_intermediate_size": intermediate_size,
        "norm_topk_prob": hf_config["norm_topk_prob"],
        "expert_layers": [
            layer
            for layer in range(hf_config["num_hidden_layers"])
            if layer not in dense_layers and (layer + 1) % sparse_step == 0
        ],
        "swiglu_limit": hf_config["swiglu_limit"] if "swiglu_limit" in spec.defaults else None,
        "mxfp4": bool(quantization_config),
    }

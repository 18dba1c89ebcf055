"""Converts an unmodified NeMo-RL training config into kvbaton settings."""

import logging
import operator
import warnings
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import SettingsError
from .config_file import read_yaml, validate_known_keys

logger = logging.getLogger(__name__)

MAX_FILES = 64
_GENERATION_SECTION = "policy.generation"
_ENGINE_SECTION = f"{_GENERATION_SECTION}.mcore_generation_config"

_POLICY_KEYS = {
    "model_name": "model",
    "max_total_sequence_length": "max_model_len",
    "precision": "dtype",
}
_SAMPLING_KEYS = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop_token_ids": "stop_token_ids",
    "stop_strings": "stop",
}
_ENGINE_KEYS = {
    "block_size_tokens": "block_size_tokens",
    "buffer_guaranteed_fraction": "buffer_guaranteed_fraction",
    "buffer_size_gb": "buffer_size_gb",
    "enable_chunked_prefill": "enable_chunked_prefill",
    "enable_prefix_caching": "enable_prefix_caching",
    "max_model_len": "max_model_len",
    "max_requests": "max_running_sequences",
    "max_tokens": "max_step_tokens",
    "num_cuda_graphs": "num_cuda_graphs",
    "tensor_model_parallel_size": "tensor_parallel_size",
    "unified_memory_level": "unified_memory_level",
    "use_cuda_graphs_for_non_decode_steps": "use_cuda_graphs_for_non_decode_steps",
}
_TRANSLATED_KEYS = ("cuda_graph_impl", "inference_cuda_graph_scope", "logprobs_mode")
# Options of Megatron's scheduler, server, weight transfer or parallelism, or of unsupported models.
_IGNORED_KEYS = """
    activation_checkpointing allow_stale_multimodal_embeddings async_engine async_sched_mode
    context_parallel_size cuda_graph_max_tokens cuda_graph_sizing_distribution env_vars
    expert_model_parallel_size expert_tensor_parallel_size expose_http_server fp8_cfg
    http_server_num_replicas image_dynamic_resolution image_dynamic_resolution_model_length
    image_dynamic_resolution_resize_mode image_dynamic_resolution_rounding_mode
    kv_cache_management_mode logging_step_interval mamba_inference_conv_states_dtype
    mamba_inference_ssm_states_dtype materialize_only_last_token_logits megatron_inference_wrapper
    model_overrides moe_pad_experts_for_cuda_graph_inference multimodal_prompt_config
    num_speculative_tokens parsers pipeline_model_parallel_size prefix_cache_ttl_seconds
    prefix_caching_coordinator_policy prefix_caching_eviction_policy prefix_caching_mamba_gb
    prefix_caching_routing_alpha refit_backend refit_execution_batch_bytes request_seeded_sampling
    sequence_parallel transformer_impl use_flashinfer_sampling video_maintain_aspect_ratio
    video_num_frames video_target_num_patches video_temporal_patch_size
    vision_embedding_cache_max_bytes vision_model_type
""".split()  # noqa: SIM905
_RESOLVERS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}


def read_nemo_rl(path: Path) -> dict[str, Any]:
    """Return the settings in `path`. Unused keys stay unresolved: they may lack a resolver."""
    for name, function in _RESOLVERS.items():
        if not OmegaConf.has_resolver(name):
            # OmegaConf 2.4 renames this, but NeMo-RL's own environment has 2.3.
            with warnings.catch_warnings(action="ignore"):
                OmegaConf.register_new_resolver(name, lambda a, b, apply=function: apply(a, b))
    try:
        config = OmegaConf.create(_read_with_defaults(path, []), flags={"allow_objects": True})
        return _convert_settings(config, path)
    except OmegaConfBaseException as error:
        raise SettingsError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from None


def _convert_settings(config: DictConfig, path: Path) -> dict[str, Any]:
    settings = _read_section(config, "policy", _POLICY_KEYS)
    if "model" not in settings:
        raise SettingsError(f"{path} looks like a NeMo-RL file, but sets no policy.model_name")
    tokenizer = _resolve_value(config, "policy.tokenizer.name") or settings["model"]
    if tokenizer != settings["model"]:
        logger.warning("%s: policy.tokenizer is ignored; the model's tokenizer is used", path)
    sampling = _read_section(config, _GENERATION_SECTION, _SAMPLING_KEYS)
    if sampling.get("top_k") == -1:
        del sampling["top_k"]
    if mode := _resolve_value(config, f"{_ENGINE_SECTION}.logprobs_mode"):
        sampling["logprobs_mode"] = str(mode).removesuffix("_logprobs")
    router_settings = {"default_sampling": sampling, "use_generation_config": False}
    return settings | _convert_engine_settings(config, path) | router_settings


def _convert_engine_settings(config: DictConfig, path: Path) -> dict[str, Any]:
    section = OmegaConf.select(config, _ENGINE_SECTION) or DictConfig({})
    if not isinstance(section, DictConfig):
        raise SettingsError(
            f"{path}: {_ENGINE_SECTION} must be a mapping of the form 'name: value'"
        )
    keys = list(section)
    # The section may also override any key of the trainer's own Megatron settings.
    trainer = OmegaConf.select(config, "policy.megatron_cfg")
    ignored = {*_IGNORED_KEYS, *(map(str, trainer) if isinstance(trainer, DictConfig) else ())}
    ignored -= {*_ENGINE_KEYS, *_TRANSLATED_KEYS}
    validate_known_keys(
        keys, {*_ENGINE_KEYS, *_TRANSLATED_KEYS, *ignored}, f"{path}: {_ENGINE_SECTION}: "
    )
    if unused := sorted(ignored.intersection(keys)):
        logger.warning("%s: these keys are ignored: %s", path, ", ".join(unused))
    settings = _read_section(config, _ENGINE_SECTION, _ENGINE_KEYS)
    # In NeMo-RL, -1 selects the default capture sizes, and null disables CUDA graphs.
    graphs_disabled = "num_cuda_graphs" in keys and "num_cuda_graphs" not in settings
    if settings.get("num_cuda_graphs") == -1:
        del settings["num_cuda_graphs"]
    scopes = (section.get("cuda_graph_impl"), section.get("inference_cuda_graph_scope"))
    if graphs_disabled or "none" in scopes:
        settings["max_cudagraph_capture_size"] = 0
    return settings


def _read_section(config: DictConfig, section: str, names: dict[str, str]) -> dict[str, Any]:
    values = {setting: _resolve_value(config, f"{section}.{key}") for key, setting in names.items()}
    return {name: value for name, value in values.items() if value is not None}


def _resolve_value(config: DictConfig, key: str) -> Any:
    value = OmegaConf.select(config, key, throw_on_missing=True)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _read_with_defaults(path: Path, visited: list[Path]) -> dict[str, Any]:
    """Return the content of `path`, merged over that of the files that its `defaults` lists."""
    visited.append(path)
    if len(visited) > MAX_FILES:
        raise SettingsError(
            f"{visited[0]}: `defaults` forms a loop, or lists more than {MAX_FILES} files"
        )
    document = read_yaml(path)
    parents = document.pop("defaults", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = _merge_mappings(merged, _read_with_defaults(path.parent / str(parent), visited))
    return _merge_mappings(merged, document)


def _merge_mappings(base: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    replaces = overrides.get("_override_") or not isinstance(base, dict)
    merged = {} if replaces else dict(base)
    for key, value in overrides.items():
        if key != "_override_":
            merged[key] = (
                _merge_mappings(merged.get(key), value) if isinstance(value, dict) else value
            )
    return merged

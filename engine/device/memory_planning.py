"""Derives the batch limits and the KV cache's size from the settings and the available memory."""

import logging
from typing import NamedTuple

import psutil
import torch

from ...core.errors import SettingsError
from ...core.layout import count_blocks
from ...core.settings.device import DeviceSettings
from ...models.config import ModelConfig
from .load_plan import LoadPlan

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_LARGE_GPU_BYTES = 32 * _GIB
# The default KV cache on a CPU is the smaller of these two.
_CPU_CACHE_BYTES = 2 * _GIB
_CPU_CACHE_TOKENS = 1 << 17
_DEFAULT_UNCHUNKED_MODEL_LEN = 1 << 15
_MAX_BLOCKS = 1 << 22


class BatchLimits(NamedTuple):
    max_model_len: int
    max_step_tokens: int
    max_running_sequences: int


def has_memory_for_packing(weight_bytes: int) -> bool:
    """Return whether host memory, which workers share, allows a packed copy of the weights."""
    return weight_bytes <= psutil.virtual_memory().total // 8


def compute_batch_limits(
    settings: DeviceSettings, config: ModelConfig, device: torch.device
) -> BatchLimits:
    """Fill in the defaults. The KV cache's capacity may lower `max_model_len` afterwards."""
    max_model_len = settings.max_model_len or config.max_position_embeddings
    if max_model_len > config.max_position_embeddings:
        raise SettingsError(
            f"max_model_len {max_model_len} exceeds the model's {config.max_position_embeddings} "
            "positions; lower it"
        )
    default_step_tokens, default_sequences = _get_default_batch_limits(settings, device)
    max_sequences = settings.max_running_sequences or default_sequences
    if settings.enable_chunked_prefill:
        max_step_tokens = settings.max_step_tokens or max(default_step_tokens, max_sequences)
        return BatchLimits(max_model_len, max_step_tokens, min(max_sequences, max_step_tokens))
    return _compute_unchunked_limits(settings, max_model_len, max_sequences)


def _get_default_batch_limits(settings: DeviceSettings, device: torch.device) -> tuple[int, int]:
    """Return the default `max_step_tokens` and `max_running_sequences`."""
    if device.type == "cpu":
        return 512, 256
    if torch.cuda.get_device_properties(device).total_memory < _LARGE_GPU_BYTES:
        return 2048, 256
    return 8192, max(1024, settings.max_cudagraph_capture_size)


def _compute_unchunked_limits(
    settings: DeviceSettings, max_model_len: int, max_sequences: int
) -> BatchLimits:
    """A step must fit the longest prompt plus one decode token for each other sequence."""
    prompt_tokens = settings.max_model_len or min(max_model_len, _DEFAULT_UNCHUNKED_MODEL_LEN)
    step_tokens = settings.max_step_tokens or prompt_tokens + max_sequences
    if settings.max_step_tokens and not settings.max_running_sequences:
        decode_tokens = step_tokens - prompt_tokens if settings.max_model_len else step_tokens // 4
        max_sequences = min(max_sequences, max(1, decode_tokens))
    max_prompt_tokens = step_tokens - max_sequences
    if max_prompt_tokens < (required_tokens := settings.max_model_len or 2):
        raise SettingsError(
            f"with enable_chunked_prefill off, max_step_tokens ({step_tokens}) must hold a whole "
            f"prompt and the decode tokens; raise it to {required_tokens + max_sequences}, or "
            "lower max_model_len"
        )
    if max_prompt_tokens < max_model_len:
        logger.warning(
            "max_model_len is %d: a prompt must fit one step of max_step_tokens", max_prompt_tokens
        )
    return BatchLimits(min(max_model_len, max_prompt_tokens), step_tokens, max_sequences)


def compute_num_blocks(plan: LoadPlan, limits: BatchLimits, block_bytes: int) -> int:
    """Return the KV cache's size, including the null block. The weights must not be allocated."""
    settings, device, num_groups = plan.settings, plan.device, len(plan.config.layer_groups)
    if settings.buffer_size_gb is not None:
        cache_bytes = int(settings.buffer_size_gb * _GIB)
    elif device.type == "cpu":
        max_blocks = 1 + num_groups * count_blocks(_CPU_CACHE_TOKENS, settings.block_size_tokens)
        cache_bytes = min(_CPU_CACHE_BYTES, max_blocks * block_bytes)
    else:
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        # The CUDA driver allocates later, for graphs, kernels and transfers.
        driver_bytes = _GIB + total_bytes // 50
        workspace_bytes = driver_bytes + _estimate_runner_bytes(settings, plan.config, limits)
        remaining_bytes = free_bytes - plan.weight_bytes - workspace_bytes
        cache_bytes = min(remaining_bytes, _MAX_BLOCKS * block_bytes)
        if cache_bytes < 0:
            raise SettingsError(
                f"{device} has {free_bytes / _GIB:.1f} GiB free, but the weights need "
                f"{plan.weight_bytes / _GIB:.1f} GiB and the workspace "
                f"{workspace_bytes / _GIB:.1f} GiB; raise tensor_parallel_size, or lower "
                "max_step_tokens and max_running_sequences"
            )
    min_blocks = 1 + num_groups * count_blocks(2, settings.block_size_tokens)
    if cache_bytes < min_blocks * block_bytes:
        raise SettingsError(
            f"a KV cache of {cache_bytes} bytes holds no sequence; the minimum is {min_blocks} "
            f"blocks of {block_bytes} bytes. Raise buffer_size_gb or lower block_size_tokens"
        )
    return cache_bytes // block_bytes


def _estimate_runner_bytes(
    settings: DeviceSettings, config: ModelConfig, limits: BatchLimits
) -> int:
    """Estimate the activations, logits and block tables of two model runners."""
    mlp_size, hidden_size = config.intermediate_size, config.hidden_size
    if experts := config.experts:
        expert_size = experts.moe_intermediate_size + hidden_size
        mlp_size = max(mlp_size, experts.num_experts_per_tok * expert_size)
    query_size = config.num_attention_heads * config.head_dim
    bytes_per_token = 2 * (3 * mlp_size + 4 * hidden_size + 3 * query_size)
    # Activations are allocated once for eager steps, and once for each partition's graphs.
    activation_bytes = 4 * limits.max_step_tokens * bytes_per_token
    table_length = count_blocks(limits.max_model_len, settings.block_size_tokens)
    table_entries = len(config.layer_groups) * table_length
    # Computing logprobs makes copies of the logits.
    bytes_per_sequence = 4 * (4 * config.vocab_size + 2 * table_entries)
    return activation_bytes + limits.max_running_sequences * bytes_per_sequence

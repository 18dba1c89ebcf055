"""Settings of the weights, the KV cache and CUDA graphs."""

from typing import Literal

from pydantic import Field

from .base import SettingsModel


class DeviceSettings(SettingsModel):
    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|cuda(:\d+)?)$",
        description="auto, cpu, cuda or cuda:N.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="Data type of the weights and activations."
    )
    kv_cache_dtype: Literal["auto", "float32", "bfloat16", "float16", "float8"] = Field(
        default="auto", description="Data type of the KV cache. Default: dtype."
    )
    tensor_parallel_size: int = Field(
        default=1,
        ge=1,
        le=64,
        description="Number of ranks, each a process with one GPU, that shard a worker's model.",
    )
    deterministic: bool = Field(
        default=False,
        description="Make outputs bitwise independent of the batch; slower, especially on a CPU.",
    )
    max_model_len: int | None = Field(
        default=None,
        ge=2,
        description="Maximum tokens in a sequence. Default: the model's limit, or the KV "
        "cache's capacity.",
    )
    block_size_tokens: int = Field(default=16, ge=1, le=1024, description="Tokens in a KV block.")
    buffer_size_gb: float | None = Field(
        default=None,
        gt=0,
        description="Size of the KV cache in GiB. Default: from the free memory.",
    )
    unified_memory_level: int = Field(
        default=0,
        ge=0,
        le=1,
        description="1: offload cached and preempted blocks to pinned host memory instead of "
        "recomputing them. Uses twice the KV cache's size, up to half the machine's memory.",
    )
    max_step_tokens: int | None = Field(
        default=None, ge=1, le=1 << 22, description="Maximum tokens in a step. Default: by device."
    )
    max_running_sequences: int | None = Field(
        default=None,
        ge=1,
        le=1 << 15,
        description="Maximum sequences in a step. Default: by device.",
    )
    enable_chunked_prefill: bool = Field(
        default=True, description="Split long prompts over several steps."
    )
    max_cudagraph_capture_size: int = Field(
        default=1024,
        ge=0,
        le=1 << 15,
        description="Maximum batch size that runs in a CUDA graph; 0 disables graphs.",
    )
    num_cuda_graphs: int | None = Field(
        default=None,
        ge=1,
        le=1 << 12,
        description="Capture this many evenly spaced batch sizes. Default: built-in capture sizes.",
    )
    use_cuda_graphs_for_non_decode_steps: bool = Field(
        default=True, description="Also use CUDA graphs for small prefill and mixed steps."
    )
    enable_sm_partitions: bool = Field(
        default=False,
        description="When both roles are colocated in one process, prefill long prompts in a "
        "second engine on a separate SM partition.",
    )

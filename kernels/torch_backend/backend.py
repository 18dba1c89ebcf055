"""The `KernelBackend` for CPUs."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..attention_metadata import AttentionMetadata
from ..kv_cache import PagedKVCache
from .activation import silu_and_mul, silu_and_mul_per_token
from .attention import TorchPagedAttention
from .linear import linear, linear_per_token, pack_weight, refine_top_logits
from .moe import fused_moe, fused_moe_per_token
from .norm import add_rms_norm
from .sampling import sample_tokens
from .transfer import gather_kv, scatter_kv


class TorchBackend:
    """Implements `KernelBackend`.

    torch's CPU kernels round differently for different batch sizes, so a `deterministic` backend
    runs them on one token at a time.
    """

    pack_weight = staticmethod(pack_weight)
    add_rms_norm = staticmethod(add_rms_norm)
    sample_tokens = staticmethod(sample_tokens)
    gather_kv = staticmethod(gather_kv)
    scatter_kv = staticmethod(scatter_kv)

    def __init__(self, deterministic: bool = False) -> None:
        self._deterministic = deterministic
        self.linear = linear_per_token if deterministic else linear
        self.silu_and_mul = silu_and_mul_per_token if deterministic else silu_and_mul
        self.fused_moe = fused_moe_per_token if deterministic else fused_moe

    def compile_in_parallel(self) -> AbstractContextManager[None]:
        return nullcontext()

    def select_fused_linear(self, residual: Tensor) -> None:
        return None

    def compute_logits(
        self, hidden_states: Tensor, weight: Tensor, packed_weight: Tensor, out: Tensor
    ) -> None:
        out.copy_(self.linear(hidden_states, packed_weight))
        if hidden_states.dtype != torch.float32:
            refine_top_logits(hidden_states, weight, out)

    def create_attention(
        self, metadata: AttentionMetadata, kv_cache: PagedKVCache
    ) -> TorchPagedAttention:
        return TorchPagedAttention(metadata, kv_cache, self._deterministic)

"""The `KernelBackend` for NVIDIA GPUs."""

import torch
from torch import Tensor

from ..attention_metadata import AttentionMetadata
from ..kv_cache import KVLocation, PagedKVCache
from ..moe import MoEParams
from .activation import silu_and_mul
from .attention import TritonPagedAttention
from .compilation import compile_in_parallel
from .matmul import batch_invariant_matmul
from .matvec import FusedMatvec, matvec, prefers_matvec
from .moe import fused_moe
from .norm import add_rms_norm
from .sampling import sample_tokens
from .transfer import copy_kv


class TritonBackend:
    """Implements `KernelBackend`. Dense matmuls use cuBLAS, unless small or `deterministic`."""

    compile_in_parallel = staticmethod(compile_in_parallel)
    add_rms_norm = staticmethod(add_rms_norm)
    silu_and_mul = staticmethod(silu_and_mul)
    sample_tokens = staticmethod(sample_tokens)

    def __init__(self, deterministic: bool = False) -> None:
        self._deterministic = deterministic
        self._fused_matvec = FusedMatvec()

    def pack_weight(self, weight: Tensor) -> Tensor:
        return weight

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._deterministic:
            output = inputs.new_empty(len(inputs), len(weight))
            return batch_invariant_matmul(inputs, weight, bias, output)
        if prefers_matvec(inputs, len(weight)):
            return matvec(inputs, weight, bias, inputs.new_empty(len(inputs), len(weight)))
        return torch.nn.functional.linear(inputs, weight, bias)

    def select_fused_linear(self, residual: Tensor) -> FusedMatvec | None:
        return self._fused_matvec if not self._deterministic and prefers_matvec(residual) else None

    def compute_logits(
        self, hidden_states: Tensor, weight: Tensor, packed_weight: Tensor, out: Tensor
    ) -> None:
        if self._deterministic:
            batch_invariant_matmul(hidden_states, weight, None, out)
        elif hidden_states.dtype == torch.float32:
            torch.mm(hidden_states, weight.T, out=out)
        else:
            torch.mm(hidden_states, weight.T, out_dtype=torch.float32, out=out)

    def create_attention(
        self, metadata: AttentionMetadata, kv_cache: PagedKVCache
    ) -> TritonPagedAttention:
        return TritonPagedAttention(metadata, kv_cache, self._deterministic)

    def fused_moe(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        sequence_slots: Tensor,
        params: MoEParams,
    ) -> Tensor:
        return fused_moe(hidden_states, router_logits, sequence_slots, params, self._deterministic)

    def gather_kv(
        self, kv_cache: PagedKVCache, location: KVLocation, contiguous_buffer: Tensor
    ) -> int:
        return copy_kv(kv_cache, location, contiguous_buffer, None, to_pages=False)

    def scatter_kv(
        self,
        kv_cache: PagedKVCache,
        location: KVLocation,
        contiguous_buffer: Tensor,
        scale_factors: Tensor | None,
    ) -> int:
        return copy_kv(kv_cache, location, contiguous_buffer, scale_factors, to_pages=True)

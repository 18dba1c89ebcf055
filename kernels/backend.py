"""The interface that each kernel backend implements."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from .attention_metadata import AttentionMetadata
from .kv_cache import CacheLayer, KVLocation, PagedKVCache
from .moe import MoEParams
from .sampling import SampledTokens, SamplingTensors


class QKNorm(NamedTuple):
    """The RMS norms of each query head and each key head, applied before the rotary embedding."""

    query_weight: Tensor  # [head dim]
    key_weight: Tensor  # [head dim]
    eps: float


class PagedAttention(Protocol):
    """The attention kernels, bound to one forward pass's metadata and to the KV cache.

    An instance caches the plans that the first layer of each group computes for the other layers,
    so it must not be reused for another forward pass.
    """

    @property
    def metadata(self) -> AttentionMetadata: ...

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor, layer: CacheLayer, qk_norm: QKNorm | None = None
    ) -> Tensor:
        """Apply RoPE, write keys and values to the cache, and return the queries.

        `qkv` is [tokens, (heads + 2 * KV heads) * head dim], and may be overwritten. `cos_sin` is
        float32 [positions, head dim], cosines then sines, and must be the same for all layers.
        Element i of a head pairs with element i + head dim / 2 (NeoX style). The result is
        [tokens, heads, head dim].
        """

    def attend(
        self, queries: Tensor, layer: CacheLayer, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """Compute causal attention for `queries` from `rope_and_cache`.

        `sinks` has one logit for each head, which enters the softmax denominator and has no value.
        The result is [tokens, heads * head dim].
        """


class FusedLinearKernels(Protocol):
    """Matmuls for very small batches that include their adjacent operations in one launch."""

    def norm_linear(
        self,
        residual: Tensor,
        norm_weight: Tensor,
        eps: float,
        weight: Tensor,
        bias: Tensor | None,
        gated: bool,
    ) -> Tensor:
        """Apply RMS norm, `linear` and, if `gated`, `silu_and_mul` to `residual`."""

    def linear_add(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor
    ) -> None:
        """Add `linear(inputs, weight, bias)` to `residual` in place."""


class KernelBackend(Protocol):
    """The kernels for one type of device. Tensor arguments are contiguous and on that device.

    A backend has no mutable state, so threads may share it. If it was created as deterministic, a
    token's results are bitwise independent of the other tokens in the batch and of their number.
    """

    def compile_in_parallel(self) -> AbstractContextManager[None]:
        """Return a context in which kernel calls may only compile, leaving outputs undefined."""

    def pack_weight(self, weight: Tensor) -> Tensor:
        """Return a copy of `weight` in a layout that `linear` reads faster, or `weight` itself."""

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply `inputs` [tokens, in] by the transpose of `weight` [out, in], and add `bias`.

        All have the same dtype. `weight` may be a result of `pack_weight`.
        """

    def select_fused_linear(self, residual: Tensor) -> FusedLinearKernels | None:
        """Return the fused matmuls if they are faster for the shape of `residual`, else None."""

    def compute_logits(
        self, hidden_states: Tensor, weight: Tensor, packed_weight: Tensor, out: Tensor
    ) -> None:
        """Write `linear(hidden_states, weight)` to float32 `out`, with float32 precision.

        `packed_weight` is `weight` or its result from `pack_weight`.
        """

    def add_rms_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `update`, if any, to `residual` in place, and return the RMS norm of the sum.

        Both are [tokens, hidden size]; `update` may have a leading dimension of partial sums.
        `residual` is float32, because rounding it in every layer would nearly double the error of
        bfloat16 logprobs. The result has the dtype of `weight`.
        """

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        """Return silu(gate) * up, where `gate_up` is [tokens, 2 * width] with the gate first."""

    def create_attention(
        self, metadata: AttentionMetadata, kv_cache: PagedKVCache
    ) -> PagedAttention:
        """Bind the attention kernels to one forward pass. This launches nothing."""

    def fused_moe(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        sequence_slots: Tensor,
        params: MoEParams,
    ) -> Tensor:
        """Route each token by `router_logits` [tokens, experts], and apply its experts' MLPs.

        The result is [partial sums, tokens, hidden size], which `add_rms_norm` reduces. Ties go to
        the lowest expert index. A token in sequence slot 0 is not routed, and its output is zero.
        """

    def sample_tokens(
        self,
        logits: Tensor,
        params: SamplingTensors,
        sequence_slots: Tensor,
        positions: Tensor,
        out: SampledTokens,
    ) -> None:
        """Sample a token from each row of float32 `logits` [rows, vocabulary] into `out`.

        `sequence_slots` and `positions` are int32 [rows], and slot 0 is padding. Greedy rows ignore
        the filters, and their ties go to the lowest token id. A row's result depends only on its
        logits, its slot's parameters and its position.
        """

    def gather_kv(
        self, kv_cache: PagedKVCache, location: KVLocation, contiguous_buffer: Tensor
    ) -> int:
        """Copy the KV at `location` into `contiguous_buffer`, and wait for the copy.

        The buffer has the cache's dtype and a shape from `KVCacheSpec.get_contiguous_shape`. The
        result is its digest: `xxh3_64` on a CPU, and `weighted_sum_64` on a GPU.
        """

    def scatter_kv(
        self,
        kv_cache: PagedKVCache,
        location: KVLocation,
        contiguous_buffer: Tensor,
        scale_factors: Tensor | None,
    ) -> int:
        """Copy `contiguous_buffer` to `location`, wait for the copy, and return its digest.

        Values are multiplied by float32 `scale_factors` [layers, 2 (K, V)], if given, and converted
        to the cache's dtype. The digest is that of `gather_kv`, over the unconverted buffer.
        """

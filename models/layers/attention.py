"""Grouped-query self-attention over the paged KV cache, sharded by head."""

import torch
from torch import Tensor

from ...core.layout import get_rank_kv_heads
from ...kernels.backend import PagedAttention, QKNorm
from ...kernels.kv_cache import CacheLayer
from ..config import ModelConfig
from ..parallel import ParallelContext
from ..quantization.base import OutputShard
from .context import LayerContext
from .linear import MergedColumnParallelLinear, RowParallelLinear
from .norm import ResidualStream, RMSNorm
from .rotary_embedding import RotaryEmbedding


class Attention:
    """The forward pass is `write_kv` and then `attend`, so that a caller can skip the second.

    An architecture may set `qk_norm` and `sinks` after construction.
    """

    def __init__(
        self,
        config: ModelConfig,
        context: LayerContext,
        prefix: str,
        cache_layer: CacheLayer,
        rotary_embedding: RotaryEmbedding,
    ) -> None:
        self.cache_layer = cache_layer
        self.rotary_embedding = rotary_embedding
        self.scale = config.head_dim**-0.5
        query, key, value = _get_qkv_shards(config, context.parallel, prefix)
        self._local_kv_size = len(key.local_range)
        self.qkv_proj = MergedColumnParallelLinear(
            context, [query, key, value], config.hidden_size, bias=config.qkv_bias
        )
        self.o_proj = RowParallelLinear(
            context, f"{prefix}.o_proj", query.size, config.hidden_size, bias=config.output_bias
        )
        self.qk_norm: QKNorm | None = None
        self.sinks: Tensor | None = None

    def write_kv(self, residual: ResidualStream, norm: RMSNorm, kernels: PagedAttention) -> Tensor:
        """Write the tokens' keys and values to the KV cache, and return their queries."""
        qkv = self.qkv_proj.forward(residual, norm)
        cos_sin = self.rotary_embedding.cos_sin_cache
        return kernels.rope_and_cache(qkv, cos_sin, self.cache_layer, self.qk_norm)

    def attend(self, queries: Tensor, residual: ResidualStream, kernels: PagedAttention) -> None:
        """Add the attention output for `queries` to `residual`."""
        output = kernels.attend(queries, self.cache_layer, self.scale, self.sinks)
        self.o_proj.forward(output, residual)

    def compute_kv_bounds(self, norm: RMSNorm) -> Tensor:
        """Return upper bounds on the magnitude of this rank's keys and values, for any input.

        An RMS-normalized vector of n elements has L2 norm sqrt(n), which bounds its dot products.
        """
        kv_rows = slice(-2 * self._local_kv_size, None)
        weight = self.qkv_proj.method.dequantize_rows(kv_rows) * norm.weight
        bounds: Tensor = torch.linalg.vector_norm(weight, dim=1) * len(norm.weight) ** 0.5
        if self.qkv_proj.bias is not None:
            bounds += self.qkv_proj.bias[kv_rows].abs()
        bounds = bounds.view(2, -1).amax(1)
        if self.qk_norm:
            bounds[0] = self.qk_norm.key_weight.abs().max().float() / self.scale
        bounds[0] *= self.rotary_embedding.max_amplification
        return bounds


def _get_qkv_shards(
    config: ModelConfig, parallel: ParallelContext, prefix: str
) -> tuple[OutputShard, OutputShard, OutputShard]:
    head_dim, num_kv_heads = config.head_dim, config.num_key_value_heads
    query_size, kv_size = config.num_attention_heads * head_dim, num_kv_heads * head_dim
    kv_heads = get_rank_kv_heads(num_kv_heads, parallel.rank, parallel.size)
    kv_range = range(kv_heads.start * head_dim, kv_heads.stop * head_dim)
    # With fewer KV heads than ranks, consecutive ranks replicate a head.
    is_replica = kv_heads == get_rank_kv_heads(num_kv_heads, parallel.rank - 1, parallel.size)
    return (
        OutputShard(f"{prefix}.q_proj", query_size, parallel.get_shard_range(query_size)),
        OutputShard(f"{prefix}.k_proj", kv_size, kv_range, is_replica),
        OutputShard(f"{prefix}.v_proj", kv_size, kv_range, is_replica),
    )

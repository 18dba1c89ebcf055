"""Orders the attention kernels' launches within one forward pass."""

import torch
from torch import Tensor

from ..attention_metadata import QUERY_TILE_TOKENS, AttentionMetadata
from ..backend import QKNorm
from ..kv_cache import CacheLayer, PagedKVCache
from .decode_attention import decode_attention
from .decode_plan import DecodePlan, build_decode_plans
from .prefill_attention import prefill_attention
from .rope import rope_and_cache


class TritonPagedAttention:
    """Implements `PagedAttention`."""

    def __init__(
        self, metadata: AttentionMetadata, kv_cache: PagedKVCache, deterministic: bool
    ) -> None:
        self.metadata = metadata
        self._kv_cache = kv_cache
        self._deterministic = deterministic
        # By layer group. Deterministic mode has decode tiles in place of decode plans.
        self._decode_plans: dict[int, list[DecodePlan]] = {}
        self._decode_tiles: dict[int, Tensor] = {}

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor, layer: CacheLayer, qk_norm: QKNorm | None = None
    ) -> Tensor:
        return rope_and_cache(qkv, cos_sin, self._kv_cache, layer, self.metadata, qk_norm)

    def attend(
        self, queries: Tensor, layer: CacheLayer, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        metadata, group, deterministic = self.metadata, layer.group, self._deterministic
        output = torch.empty_like(queries)
        arguments = (queries, output, self._kv_cache, layer, metadata, scale, sinks)
        is_new_plan = group not in self._decode_plans and group not in self._decode_tiles
        if metadata.max_decode_tokens and is_new_plan:
            if deterministic:
                self._decode_tiles[group] = _build_decode_tiles(metadata)
            else:
                spec = self._kv_cache.specs[group]
                self._decode_plans[group] = build_decode_plans(queries, spec, group, metadata)
        if len(metadata.query_tiles):
            prefill_attention(*arguments, metadata.query_tiles, QUERY_TILE_TOKENS, deterministic)
        if metadata.max_decode_tokens and deterministic:
            # The same binary serves prefill and decode, so both reduce over the same key tiles in
            # the same order.
            prefill_attention(*arguments, self._decode_tiles[group], 1, deterministic)
        elif metadata.max_decode_tokens:
            decode_attention(*arguments, self._decode_plans[group], is_new_plan=is_new_plan)
        return output.flatten(1)


def _build_decode_tiles(metadata: AttentionMetadata) -> Tensor:
    """Return a query tile for each decode token. Those from `num_decode_tokens` on are empty."""
    device = metadata.sequence_slots.device
    indices = torch.arange(metadata.max_decode_tokens, dtype=torch.int32, device=device)
    return torch.stack([indices, (indices < metadata.num_decode_tokens).int()], 1)

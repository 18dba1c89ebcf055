import torch

from kvbaton.core.layout import KVLayout, LayerGroup
from kvbaton.kernels.dtypes import FLOAT8
from kvbaton.kernels.kv_cache import KVCacheSpec, PagedKVCache, build_kv_cache_specs

GROUPS = (LayerGroup((0, 2, 4), window_tokens=128), LayerGroup((1, 3, 5)))


def test_each_spec_has_the_ranks_heads_and_the_groups_window():
    specs = build_kv_cache_specs(KVLayout(GROUPS, 8, 64, "float8", 16), rank=1, num_ranks=2)
    assert specs == (
        KVCacheSpec(3, range(4, 8), 64, 16, FLOAT8, window_tokens=128),
        KVCacheSpec(3, range(4, 8), 64, 16, FLOAT8, window_tokens=None),
    )


def test_cache_views_a_buffer_of_whole_blocks():
    specs = build_kv_cache_specs(KVLayout(GROUPS, 8, 64, "bfloat16", 16))
    buffer = torch.empty(5 * specs[0].block_bytes, dtype=torch.uint8)
    kv_cache = PagedKVCache.from_buffer(specs, buffer)
    assert (kv_cache.pages.shape, kv_cache.pages.dtype) == ((3, 2, 5, 8, 16, 64), torch.bfloat16)
    assert kv_cache.pages.data_ptr() == buffer.data_ptr()
    assert torch.equal(kv_cache.scales, torch.ones(2, 3, 2))

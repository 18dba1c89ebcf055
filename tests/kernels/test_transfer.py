import numpy as np
import pytest
import torch
import xxhash

from kvbaton.kernels.dtypes import FLOAT8
from kvbaton.kernels.kv_cache import KVLocation
from kvbaton.kernels.torch_backend import transfer
from support.kernels import wrap_pages

BLOCKS = [5, 2, 7, 1, 6, 3]
# Block size, head dim, offset of the first token in its block, and token count.
SHAPES = [(16, 128, 0, 80), (4, 80, 2, 18), (3, 6, 1, 1), (1, 16, 0, 6)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Makes the torch backend copy the larger buffers by layer, and the smaller ones at once."""
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 2048)


def compute_weighted_sum(buffer):
    """Return `weighted_sum_64`, as the wire protocol defines it."""
    bits = buffer.flatten().view(torch.uint8).numpy().view(f"<u{buffer.itemsize}")
    hashes = np.arange(len(bits), dtype=np.uint32) * np.uint32(0x2C1B3C6D)
    weights = ((hashes ^ (hashes >> 15)) * np.uint32(0x297A2D39)) | 1
    return int((bits.astype(np.uint64) * weights).sum())


def compute_expected_digest(buffer, target):
    if target == "cpu":
        return xxhash.xxh3_64_intdigest(buffer.view(torch.uint8).numpy().tobytes())
    return compute_weighted_sum(buffer)


def make_random_bits(*shape, dtype):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def make_location(token_in_block):
    return KVLocation(group=0, layer=1, head=1, token_in_block=token_in_block, blocks=BLOCKS)


def read_region_bytes(pages, token_in_block, num_tokens):
    """Return the bytes of layers 1 and 2 and heads 1 and 2, in the contiguous layout."""
    positions, block_size = token_in_block + torch.arange(num_tokens), pages.shape[4]
    by_head = pages.view(torch.uint8)[1:, :, :, 1:].transpose(2, 3)
    return by_head[:, :, :, torch.tensor(BLOCKS)[positions // block_size], positions % block_size]


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.bfloat16, FLOAT8], ids=str)
@pytest.mark.parametrize(("block_size", "head_dim", "token_in_block", "num_tokens"), SHAPES)
def test_gather_and_scatter_copy_every_bit_of_a_region_and_nothing_else(
    run_kernel, backend, target, cache_dtype, block_size, head_dim, token_in_block, num_tokens
):
    source = wrap_pages(make_random_bits(3, 2, 8, 3, block_size, head_dim, dtype=cache_dtype))
    destination = wrap_pages(torch.zeros_like(source.pages))
    buffer = torch.empty(2, 2, 2, num_tokens, head_dim, dtype=cache_dtype)
    location = make_location(token_in_block)

    gather_digest = run_kernel(backend.gather_kv, source, location, buffer)
    scatter_digest = run_kernel(backend.scatter_kv, destination, location, buffer, None)

    buffer_bytes, region = buffer.view(torch.uint8), (token_in_block, num_tokens)
    assert torch.equal(buffer_bytes, read_region_bytes(source.pages, *region))
    assert torch.equal(buffer_bytes, read_region_bytes(destination.pages, *region))
    assert destination.pages.view(torch.uint8).count_nonzero() == buffer_bytes.count_nonzero()
    assert gather_digest == scatter_digest == compute_expected_digest(buffer, target)


@pytest.mark.parametrize(
    ("buffer_dtype", "cache_dtype"),
    [
        (torch.float32, torch.float16),
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float16),
        (torch.float16, FLOAT8),
        (FLOAT8, torch.bfloat16),
        (FLOAT8, FLOAT8),
    ],
    ids=str,
)
def test_scatter_converts_rescales_and_saturates(
    run_kernel, backend, target, buffer_dtype, cache_dtype
):
    buffer = (100 * torch.randn(2, 2, 2, 9, 16)).clamp(-440, 440).to(buffer_dtype)
    has_scales = FLOAT8 in (buffer_dtype, cache_dtype)
    scale_factors = torch.tensor([[0.5, 4.0], [0.3, 1.7]]) if has_scales else None
    kv_cache = wrap_pages(torch.zeros(3, 2, 8, 3, 4, 16, dtype=cache_dtype))

    digest = run_kernel(backend.scatter_kv, kv_cache, make_location(3), buffer, scale_factors)

    scaled = buffer.float() * (scale_factors[:, :, None, None, None] if has_scales else 1)
    expected = (scaled.clamp(-448, 448) if cache_dtype == FLOAT8 else scaled).to(cache_dtype)
    cached = read_region_bytes(kv_cache.pages, 3, 9).contiguous().view(cache_dtype)
    assert torch.equal(cached.float(), expected.float())
    assert digest == compute_expected_digest(buffer, target)

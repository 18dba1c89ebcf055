import pytest
import torch

from kvbaton.kernels.backend import QKNorm
from kvbaton.kernels.dtypes import FLOAT8
from support.kernels import RandomSequences, assert_close, run_rope_and_cache


def apply_reference_rope(heads, angles):
    rotated = torch.complex(*heads.chunk(2, dim=2)) * torch.exp(1j * angles[:, None])
    return torch.cat([rotated.real, rotated.imag], dim=2)


@pytest.mark.parametrize(
    ("head_dim", "block_size", "has_qk_norm", "kv_dtype"),
    [(16, 1, False, None), (80, 4, True, torch.float16), (64, 6, False, FLOAT8)],
)
def test_tokens_are_rotated_and_cached_and_padding_writes_nothing(
    run_kernel, backend, dtype, head_dim, block_size, has_qk_norm, kv_dtype
):
    sequences = RandomSequences(
        [9, 3], num_heads=6, head_dim=head_dim, block_size=block_size, dtype=dtype,
        kv_dtype=kv_dtype,
    )  # fmt: skip
    pages = sequences.kv_cache.pages.copy_(torch.tensor(torch.nan))
    metadata = sequences.build_metadata([(2, 2), (0, 0)], [(1, 3, 9)], padding=1)
    qkv, norm_weights = torch.randn(9, 10, head_dim).to(dtype), torch.randn(2, head_dim).to(dtype)
    angles = torch.rand(9, head_dim // 2).double() * 7
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).float()
    qk_norm = QKNorm(*norm_weights, 0.1) if has_qk_norm else None

    arguments = sequences.kv_cache, sequences.layer, metadata, qk_norm
    queries = run_kernel(run_rope_and_cache, backend, qkv.flatten(1).clone(), cos_sin, *arguments)

    query, key, value = qkv.double().split([6, 2, 2], dim=1)
    if has_qk_norm:
        query, key = (
            torch.rms_norm(heads, [head_dim], weight.double(), 0.1)
            for heads, weight in zip((query, key), norm_weights, strict=True)
        )
    token_angles = angles[metadata.positions]
    assert_close(queries, apply_reference_rope(query, token_angles), dtype)
    expected_kv = torch.stack([apply_reference_rope(key, token_angles), value])
    expected_kv = expected_kv[:, metadata.sequence_slots != 0]
    cached_kv = torch.cat([sequences.read_kv(2, [2]), sequences.read_kv(1, range(3, 9))], dim=1)
    tolerance_factor = 4 if kv_dtype == FLOAT8 else 1
    assert_close(cached_kv, expected_kv, torch.bfloat16 if kv_dtype else dtype, tolerance_factor)
    assert pages.float().isfinite().sum() == expected_kv.numel()


def test_float8_kv_saturates_instead_of_overflowing(run_kernel, backend):
    sequences = RandomSequences([1], kv_dtype=FLOAT8)
    qkv, cos_sin = torch.full((1, 128), -1e4), torch.tensor([[1.0] * 8 + [0.0] * 8])
    kv_cache, metadata = sequences.kv_cache, sequences.build_metadata([(1, 0)])
    run_kernel(run_rope_and_cache, backend, qkv, cos_sin, kv_cache, sequences.layer, metadata)
    assert_close(sequences.read_kv(1, [0])[:, 0, 0, 0], -448 * kv_cache.scales[1, 0], torch.float32)

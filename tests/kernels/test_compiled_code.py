"""Properties of the code that the production launches compile to for an H100."""

import re

import pytest
import torch

pytest.importorskip("triton")

from support.compilation import (
    CASES,
    compile_case,
    compile_launches,
    launch_attention,
    launch_moe,
    launch_transfer,
)
from support.kernels import SHARED_MEMORY_BYTES
from support.sass import find_wgmma_hazards, get_resource_usage, has_spill_in_inner_loop

ATTENTION_KERNELS = {"_prefill_attention_kernel", "_decode_attention_kernel"}
TENSOR_CORE_KERNELS = {*ATTENTION_KERNELS, "_matmul_kernel", "_expert_matmul_kernel"}
REGISTERS_PER_SM = 65536


def count_program_registers(binary):
    return get_resource_usage(binary)["REG"] * 32 * binary.metadata.num_warps


@pytest.mark.parametrize("case", CASES)
def test_no_kernel_overwrites_the_operand_of_a_pending_wgmma(case):
    assert [hazard for binary in compile_case(case) for hazard in find_wgmma_hazards(binary)] == []


@pytest.mark.parametrize("case", CASES)
def test_kernels_fit_without_spills_and_use_async_copies_and_wgmma(case):
    is_float32 = CASES[case][1].get("dtype") == torch.float32
    for binary in compile_case(case):
        assert binary.metadata.shared <= SHARED_MEMORY_BYTES[90], binary.name
        # Attention uses every register, and unusual shapes spill a few outside its inner loops.
        max_spill_bytes = 64 if binary.name in ATTENTION_KERNELS and case != "llama" else 0
        assert get_resource_usage(binary)["STACK"] <= max_spill_bytes, binary.name
        assert not has_spill_in_inner_loop(binary), binary.name
        if binary.name in TENSOR_CORE_KERNELS:
            ptx = binary.asm["ptx"]
            assert ("mma" not in ptx) if is_float32 else ("wgmma" in ptx), binary.name
            assert "cp.async.cg" in ptx, binary.name


@pytest.mark.parametrize("case", CASES)
def test_pdl_kernels_store_nothing_before_their_first_wait(case):
    for binary in compile_case(case):
        prologue, wait, _ = binary.asm["ptx"].partition("griddepcontrol.wait")
        assert bool(wait) == binary.metadata.launch_pdl, binary.name
        if wait:
            assert not re.search(r"\b(st\.global|atom|red)\b", prologue), binary.name


@pytest.mark.parametrize("case", ["fused", "fused wide"])
def test_fused_matvec_has_vectorized_weight_loads_and_high_occupancy(case):
    binaries = compile_case(case)
    assert [binary.name for binary in binaries] == ["_matvec_kernel"] * 3
    for binary in binaries:
        assert "ld.global.cg.v4" in binary.asm["ptx"].partition("griddepcontrol.wait")[0]
        assert binary.metadata.shared < 1024
        assert 8 * count_program_registers(binary) <= REGISTERS_PER_SM


def test_two_decode_attention_programs_fit_on_one_sm():
    binaries = compile_case("llama")
    [decode] = [binary for binary in binaries if binary.name == "_decode_attention_kernel"]
    assert 2 * decode.metadata.shared + 1024 <= SHARED_MEMORY_BYTES[90]
    assert 2 * count_program_registers(decode) <= REGISTERS_PER_SM


@pytest.mark.parametrize(
    "case", ["llama", "gpt-oss", "float8 KV", "deterministic", "dense", "sampling"]
)
def test_one_warm_up_step_compiles_the_binaries_of_every_batch_size(case):
    launch, options = CASES[case]
    with compile_launches() as warm_up_binaries:
        launch(16, **options)
    with compile_launches() as binaries:
        for num_tokens in (1, 3, 1030 if launch is launch_attention else 130):
            launch(num_tokens, **options)
    assert {binary.hash for binary in binaries} == {binary.hash for binary in warm_up_binaries}


def test_power_of_two_batch_sizes_compile_all_moe_binaries():
    with compile_launches() as warm_up_binaries:
        for exponent in range(11):
            launch_moe(2**exponent)
    with compile_launches() as binaries:
        for num_tokens in (3, 96, 97, 768, 769, 993):
            launch_moe(num_tokens)
    assert {binary.hash for binary in binaries} == {binary.hash for binary in warm_up_binaries}


def test_transfer_kernels_compile_once_for_all_frames_with_vectorized_accesses():
    with compile_launches() as binaries:
        launch_transfer(num_tokens=1, offset=0)
        launch_transfer(num_tokens=64, offset=1)
    assert binaries[:2] == binaries[2:]
    for binary in binaries[:2]:
        assert "ld.global.v4" in binary.asm["ptx"]
        assert "st.global.v4" in binary.asm["ptx"]


@pytest.mark.parametrize("case", ["transfer from float8", "transfer to float8"])
def test_transfer_kernels_convert_float8_in_hardware(case):
    assert ["e4m3" in binary.asm["ptx"] for binary in compile_case(case)] == [True]

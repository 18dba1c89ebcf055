# mypy: allow-untyped-decorators
"""Programmatic dependent launch (PDL): a kernel starts while the previous kernel still runs.

A kernel launched with `launch_pdl=supports_pdl()` calls `wait_for_previous_kernel` before its
first store. That call also lets the next kernel start, so at most two kernels overlap: before the
call, a kernel may read anything that the previous kernel does not write.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def supports_pdl() -> bool:
    return not triton.knobs.runtime.interpret and bool(tl.target_info.cuda_capability_geq(9))


@triton.jit
def wait_for_previous_kernel() -> None:
    if supports_pdl():
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(pointers: tl.tensor, byte_counts: tl.tensor) -> None:
    """Start loading `byte_counts` at each of `pointers`; both are multiples of 16, or 0 bytes."""
    if supports_pdl():
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; mov.b32 $0, 0; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=r,l,r", [pointers.to(tl.int64), byte_counts], tl.int32, False, 1,
        )  # fmt: skip

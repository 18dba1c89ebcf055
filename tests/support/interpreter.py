"""Lets `TritonBackend` run on CPU tensors, in a process that has TRITON_INTERPRET=1."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from support.kernels import emulate_gpu

_TORCH_DTYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
}
_create_splat = interpreter.InterpreterBuilder.create_splat


@contextmanager
def interpret_kernels():
    """Emulate an H100's properties, and patch the interpreter where it differs from a GPU."""
    with (
        emulate_gpu(),
        mock.patch.object(interpreter, "_convert_float", _convert_float),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", _broadcast_scalar),
        mock.patch.object(np, "matmul", _multiply_matrices),
        np.errstate(all="ignore"),
    ):
        yield


def _broadcast_scalar(builder, result_type, scalar):
    """The interpreter gives a comparison the type of its operands, then rejects it as a mask."""
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _create_splat(builder, result_type, scalar)


def _convert_float(values, source_type, target_type, _rounding):
    """The interpreter's own conversion loses the carry when it rounds up, and loses NaN."""
    source = torch.from_numpy(values.copy()).view(_TORCH_DTYPES[source_type.name])
    converted = source.to(_TORCH_DTYPES[target_type.name])
    return converted.view(getattr(torch, f"uint{target_type.primitive_bitwidth}")).numpy()


def _multiply_matrices(left, right, dtype):
    """Like a GPU, and unlike BLAS, this sums every row of a tile in the same order."""
    return np.einsum("ik,kj->ij", left.astype(dtype), right.astype(dtype))

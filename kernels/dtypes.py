"""The torch dtypes behind the dtype names of the settings and the wire protocol."""

import torch

FLOAT8 = torch.float8_e4m3fn
FLOAT8_MAX = 448.0

# Activations and KV caches.
DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float8": FLOAT8,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Tensors of a checkpoint or a weight update. uint8 is for packed MXFP4 values and their scales.
WEIGHT_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
    "uint8": torch.uint8,
}


def get_dtype_name(dtype: torch.dtype) -> str:
    """Return the name of `dtype` in the `torch` module, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")

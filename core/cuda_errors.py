"""Status checking for CUDA driver API calls."""

from collections.abc import Callable
from typing import Any


def check_cuda_result(
    result: tuple[Any, ...], make_error: Callable[[str], Exception] = RuntimeError
) -> Any:
    """Unpack the `(status, *values)` tuple that a cuda-bindings function returns.

    Returns the value if there is exactly one, and otherwise the list of values. Raises
    `make_error(message)` unless the status is CUDA_SUCCESS.
    """
    status, *values = result
    if int(status) != 0:
        raise make_error(f"the CUDA driver reported {status.name}")
    return values[0] if len(values) == 1 else values

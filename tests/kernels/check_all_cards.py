"""Every kernel compiles for every supported GPU architecture.

This takes minutes, so pytest collects it only when given its path, as .ci/run does.
"""

import pytest

from kvbaton.kernels.dtypes import FLOAT8
from support.compilation import CASES, compile_case
from support.kernels import SHARED_MEMORY_BYTES


@pytest.mark.parametrize(
    ("case", "capability"),
    [
        (case, capability)
        for case, (_, options) in CASES.items()
        for capability in SHARED_MEMORY_BYTES
        if capability >= 89 or FLOAT8 not in options.values()
    ],
)
def test_kernels_compile_for_each_gpu_and_fit_its_shared_memory(case, capability):
    for binary in compile_case(case, capability):
        assert binary.metadata.target.arch == capability
        assert binary.metadata.shared <= SHARED_MEMORY_BYTES[capability], binary.name

"""Triton kernels: the backend for NVIDIA GPUs. Only `select_backend` imports this package.

Launches never synchronize with the device, and depend only on tensor shapes. Arguments that vary
between steps or layers are excluded from Triton's specialization, so that nothing compiles after
the warm-up.
"""

import os

# The kernels are tuned and verified with fused multiply-add, which Triton 3.10 disables by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

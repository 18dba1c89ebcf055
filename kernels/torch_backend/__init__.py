"""Kernels in torch and NumPy: the CPU backend, and the reference for the other backends."""

"""The layers that architectures compose.

A layer's constructor allocates its weights in the `WeightStore` under the checkpoint's names, and
the store fills them later.
"""

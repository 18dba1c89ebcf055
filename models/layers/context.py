"""What every layer's constructor needs."""

from torch import Tensor

from ...kernels.backend import KernelBackend
from ..quantization.base import LinearLayout, LinearMethod
from ..quantization.unquantized import UnquantizedLinearMethod
from ..weights import WeightStore


class LayerContext:
    """The weight store and kernel backend of one model, and the factory of its linear methods."""

    def __init__(self, store: WeightStore, backend: KernelBackend) -> None:
        self.store = store
        self.parallel = store.parallel
        self.backend = backend
        self.linear_methods: list[LinearMethod] = []

    def create_linear_method(self, layout: LinearLayout) -> LinearMethod:
        """Select the method of a linear layer, and create its weights."""
        method = UnquantizedLinearMethod(self.backend)
        method.create_weights(self.store, layout)
        self.linear_methods.append(method)
        return method

    def create_tied_linear_method(self, weight: Tensor) -> LinearMethod:
        """Return a method that multiplies by another layer's `weight`."""
        method = UnquantizedLinearMethod(self.backend)
        method.set_weight(weight)
        self.linear_methods.append(method)
        return method

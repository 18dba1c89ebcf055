"""Constructs the model that a `ModelConfig` describes."""

from importlib import import_module

import torch

from ..kernels.backend import KernelBackend
from ..kernels.torch_backend.backend import TorchBackend
from .architectures.causal_lm import CausalLM
from .config import ModelConfig
from .layers.context import LayerContext
from .layers.rotary_embedding import RotaryEmbedding
from .parallel import ParallelContext
from .registry import ARCHITECTURES
from .weights import WeightStore


def build_model(
    config: ModelConfig, store: WeightStore, backend: KernelBackend, max_model_len: int
) -> CausalLM:
    """Allocate the model's weights in `store`, uninitialized.

    Call `store.load_tensors` and then the model's `process_weights_after_loading` before using it.
    """
    rotary_embedding = RotaryEmbedding(config.rope, config.head_dim, max_model_len, store.device)
    return _import_model_class(config)(config, LayerContext(store, backend), rotary_embedding)


def build_meta_store(
    config: ModelConfig, dtype: torch.dtype, parallel: ParallelContext | None = None
) -> WeightStore:
    """Return a store with the names, shapes and total size of a rank's weights, but no memory."""
    store = WeightStore(dtype, parallel or ParallelContext())
    # An empty cache on the CPU, because arithmetic on meta tensors triggers slow imports.
    rotary_embedding = RotaryEmbedding(config.rope, config.head_dim, 0, torch.device("cpu"))
    _import_model_class(config)(config, LayerContext(store, TorchBackend()), rotary_embedding)
    return store


def _import_model_class(config: ModelConfig) -> type[CausalLM]:
    module_name, class_name = ARCHITECTURES[config.model_type].model_class
    module = import_module(f".architectures.{module_name}", __package__)
    model_class: type[CausalLM] = getattr(module, class_name)
    return model_class

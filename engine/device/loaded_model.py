"""One rank's model and weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...core.errors import CheckpointError
from ...core.handshake import WeightsVersion
from ...kernels.dtypes import DTYPES
from ...kernels.kv_cache import PagedKVCache
from ...kernels.selection import select_backend
from ...models.checkpoint import open_checkpoint
from ...models.config_loader import load_config
from ...models.fingerprint import compute_weights_fingerprint
from ...models.loader import build_model
from ...models.weights import WeightStore, copy_weights
from .allocator import allocate_buffer
from .load_plan import LoadPlan
from .memory_planning import has_memory_for_packing


class LoadedModel:
    """Loads the weights of `plan` into one buffer, at the same address after updates and sleep.

    The scales of a quantized `kv_cache` are derived from the weights, and follow each update.
    """

    weights_version: WeightsVersion

    def __init__(self, plan: LoadPlan, max_model_len: int, kv_cache: PagedKVCache) -> None:
        self.settings = plan.settings
        self.config = plan.config
        self.parallel = plan.parallel
        self.device = plan.device
        self.is_gpu = plan.device.type == "cuda"
        self.backend = select_backend(plan.device, deterministic=plan.settings.deterministic)
        self.buffer = allocate_buffer(plan.weight_bytes, plan.device, use_huge_pages=True)
        self.weight_store = WeightStore(DTYPES[plan.dtype_name], plan.parallel, self.buffer.data)
        self.module = build_model(plan.config, self.weight_store, self.backend, max_model_len)
        self._dtype_name = plan.dtype_name
        self._kv_cache = kv_cache
        self._offloaded_weights: Tensor | None = None
        self.weight_store.load_tensors(plan.tensors)
        self.finish_update(version=0)

    @property
    def is_offloaded(self) -> bool:
        return self._offloaded_weights is not None

    def validate_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise CheckpointError unless `shapes` describes a subset of the model's tensors."""
        self.weight_store.validate_shapes(shapes, complete=False)

    def validate_update(self, source: Mapping[str, Tensor] | Path, *, complete: bool) -> None:
        """Raise CheckpointError unless `source` matches the model. Safe while steps are running.

        With `complete`, and always for a directory, `source` must have every tensor.
        """
        if not isinstance(source, Path):
            self.weight_store.validate_tensors(source, complete=complete)
            return
        expected = self.config.get_handshake_fields()
        actual = load_config(source).get_handshake_fields()
        for name in expected | actual:
            if expected.get(name) != actual.get(name):
                raise CheckpointError(
                    f"{source} has {name} = {actual.get(name)}, but the served model has "
                    f"{expected.get(name)}; another model needs a restart"
                )
        self.weight_store.validate_tensors(open_checkpoint(source), complete=True)

    def finish_update(self, version: int) -> None:
        """Recompute what derives from the weights: packed copies, KV scales and the fingerprint."""
        total_bytes = self.weight_store.used_bytes * self.parallel.size
        self.module.process_weights_after_loading(allow_packing=has_memory_for_packing(total_bytes))
        if self._kv_cache.specs[0].is_quantized:
            self.module.update_kv_scales(self._kv_cache)
        fingerprint = compute_weights_fingerprint(self.weight_store, self.device)
        self._synchronize_device()
        torch.cuda.empty_cache()
        self.weights_version = WeightsVersion(fingerprint, self._dtype_name, version)

    def offload_weights(self) -> None:
        """Copy the weights to host memory and release `buffer`. Idempotent."""
        if self._offloaded_weights is None:
            data = self.buffer.data
            # Zeroing faults the pages in on all cores; the copy alone would do it on one.
            self._offloaded_weights = torch.zeros(len(data), dtype=torch.uint8).copy_(data)
            self.buffer.release()

    def reload_offloaded_weights(self) -> None:
        """Copy the weights back into `buffer`, which the caller must have restored."""
        assert self._offloaded_weights is not None
        copy_weights(self.buffer.data, self._offloaded_weights)
        self._synchronize_device()
        self._offloaded_weights = None

    def synchronize_ranks(self) -> None:
        """A host-side barrier across the tensor-parallel ranks."""
        self.parallel.all_gather(torch.zeros(1))

    def _synchronize_device(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.device)

"""Allocates a rank's weights in one buffer, and maps checkpoint tensors to them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.errors import CheckpointError
from .parallel import ParallelContext

EMBEDDING_WEIGHT = "model.embed_tokens.weight"
LM_HEAD_WEIGHT = "lm_head.weight"
_ALIGNMENT_BYTES = 256
_STAGING_ELEMENTS = 1 << 24
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class WeightShard(NamedTuple):
    """One rank's slice of a checkpoint tensor whose full shape is `shape`.

    `target` stores the indices from `start` along `dim`, and may be empty. If several ranks store
    the same slice, all but one set `is_replica`.
    """

    shape: tuple[int, ...]
    target: Tensor
    dim: int = 0
    start: int = 0
    is_replica: bool = False

    def slice_tensor(self, full_tensor: Tensor) -> Tensor:
        return full_tensor.narrow(self.dim, self.start, self.target.shape[self.dim])


class WeightStore:
    """A bump allocator over uint8 `memory`, and the shard of each checkpoint tensor by name.

    Layers allocate and register their weights when they are constructed. Without `memory`, they get
    meta tensors, so that the store only records the shapes and `used_bytes`.
    """

    def __init__(
        self, dtype: torch.dtype, parallel: ParallelContext, memory: Tensor | None = None
    ) -> None:
        self.dtype = dtype
        self.parallel = parallel
        self.device = torch.device("meta") if memory is None else memory.device
        self.shards: dict[str, WeightShard] = {}
        self.used_bytes = 0
        self._memory = memory

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return an uninitialized tensor. The caller registers its parts in `shards`."""
        dtype = dtype or self.dtype
        offset, num_bytes = self.used_bytes, math.prod(shape) * dtype.itemsize
        self.used_bytes += num_bytes + -num_bytes % _ALIGNMENT_BYTES
        if self._memory is None:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return self._memory[offset : offset + num_bytes].view(dtype).view(shape)

    def add_replicated(self, name: str, *shape: int) -> Tensor:
        """Allocate and register a tensor that every rank stores in full."""
        target = self.allocate(*shape)
        self.shards[name] = WeightShard(shape, target, is_replica=self.parallel.rank > 0)
        return target

    def add_sharded(
        self,
        name: str,
        shape: tuple[int, ...],
        dim: int,
        local_range: range,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Allocate and register `local_range`, along `dim`, of a tensor of `shape`."""
        target = self.allocate(*shape[:dim], len(local_range), *shape[dim + 1 :], dtype=dtype)
        self.shards[name] = WeightShard(shape, target, dim, local_range.start)
        return target

    def validate_shapes(self, shapes: Mapping[str, Sequence[int]], *, complete: bool) -> None:
        """Raise `CheckpointError` for an unknown name or a wrong shape.

        If `complete`, a missing tensor is an error too.
        """
        names = dict.fromkeys(map(self._resolve_name, shapes))
        if unexpected := [name for name in names if name not in self.shards]:
            raise CheckpointError(
                f"unexpected tensor {_format_names(unexpected)} for the model that config.json "
                "describes"
            )
        if complete and (missing := [name for name in self.shards if name not in names]):
            raise CheckpointError(
                f"the checkpoint is missing {_format_names(missing)}; download it again"
            )
        for name, shape in shapes.items():
            if tuple(shape) != (expected := self.shards[self._resolve_name(name)].shape):
                raise CheckpointError(
                    f"{name} has shape {list(shape)}, but config.json implies {list(expected)}"
                )

    def validate_tensors(self, tensors: Mapping[str, Tensor], *, complete: bool) -> None:
        """Like `validate_shapes`, and also check the dtypes and that tied weights are equal."""
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.validate_shapes(shapes, complete=complete)
        for name, tensor in tensors.items():
            dtype = self.shards[self._resolve_name(name)].target.dtype
            if tensor.dtype not in (_FLOAT_DTYPES if dtype.is_floating_point else (dtype,)):
                raise CheckpointError(
                    f"{name} has dtype {tensor.dtype}, which cannot be converted to {dtype}"
                )
        if self._has_conflicting_tied_weights(tensors):
            raise CheckpointError(
                f"config.json ties the embeddings, but {LM_HEAD_WEIGHT} differs from "
                f"{EMBEDDING_WEIGHT}; set tie_word_embeddings to false to serve the stored head"
            )

    @torch.no_grad()
    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy this rank's shard of each full tensor. They must have passed `validate_tensors`."""
        resolved = {self._resolve_name(name): tensor for name, tensor in tensors.items()}
        for name, tensor in resolved.items():
            shard = self.shards[name]
            copy_weights(shard.target, shard.slice_tensor(tensor))

    def gather_tensor(self, name: str) -> Tensor:
        """Return a copy of the full tensor. This is a collective: all ranks must call it."""
        shard = self.shards[name]
        full_tensor = shard.target.new_zeros(shard.shape)
        if not shard.is_replica:
            shard.slice_tensor(full_tensor).copy_(shard.target)
        # Summing bytes preserves every bit; summing floats would turn -0.0 into 0.0.
        return self.parallel.all_reduce(full_tensor.view(torch.uint8)).view(full_tensor.dtype)

    def _resolve_name(self, name: str) -> str:
        """A tied LM head is an alias of the embedding."""
        return EMBEDDING_WEIGHT if name == LM_HEAD_WEIGHT and name not in self.shards else name

    def _has_conflicting_tied_weights(self, tensors: Mapping[str, Tensor]) -> bool:
        is_tied = LM_HEAD_WEIGHT not in self.shards
        if not (is_tied and EMBEDDING_WEIGHT in tensors and LM_HEAD_WEIGHT in tensors):
            return False
        return not tensors[EMBEDDING_WEIGHT].equal(tensors[LM_HEAD_WEIGHT])


def split_into_chunks(tensor: Tensor, max_elements: int) -> Iterator[slice]:
    """Yield slices of the first dimension, each of at most `max_elements` or else of one index."""
    step = max(1, max_elements // max(1, math.prod(tensor.shape[1:])))
    return (slice(start, start + step) for start in range(0, len(tensor), step))


def copy_weights(target: Tensor, source: Tensor) -> None:
    """Copy `source` to `target`. On a GPU, the copy is asynchronous."""
    if target.is_cpu or not source.is_cpu:
        target.copy_(source)
        return
    # All cores fill a pinned chunk while the previous chunk is copied to the device.
    for rows in split_into_chunks(source, _STAGING_ELEMENTS):
        pinned = torch.empty(source[rows].shape, dtype=source.dtype, pin_memory=True)
        target[rows].copy_(pinned.copy_(source[rows]).to(target.device, non_blocking=True))


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

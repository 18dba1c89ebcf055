"""Stages a weight update until it is complete, so that a failed sender changes no weights."""

import math
import mmap
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from ..core.errors import CheckpointError, TransferError, WireError
from ..engine.device.loaded_model import LoadedModel
from ..kernels.dtypes import WEIGHT_DTYPES
from ..proto.v1.weights_pb2 import Parcel, Piece, SharedTensor, TensorHeader
from ..proto.weights_codec import compute_checksum

_ALIGNMENT_BYTES = 64


@dataclass
class _StagedTensor:
    """A tensor at `offset_bytes` in `ipc_memory` or, if that is None, in the spool file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    offset_bytes: int
    ipc_memory: Tensor | None = None
    received_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def create_view(self, spool_memory: Tensor) -> Tensor:
        memory = spool_memory if self.ipc_memory is None else self.ipc_memory
        data = memory[self.offset_bytes : self.offset_bytes + self.size_bytes]
        return data.view(self.dtype).view(self.shape)


class WeightStagingArea:
    """Collects one update for `model`: a checkpoint directory, or streamed and CUDA IPC tensors.

    Streamed tensors are spooled to an unlinked temporary file, which bounds memory use. All methods
    block.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._cleanup = ExitStack()
        self._checkpoint_directory: Path | None = None
        self._tensors: dict[str, _StagedTensor] = {}
        self._spool_file: IO[bytes] | None = None
        self._spool_bytes = 0
        self._ipc_memory_by_handle: dict[bytes, Tensor] = {}

    def add_batch(self, batch: Parcel) -> None:
        if batch.folder:
            self._checkpoint_directory = Path(batch.folder)
        if batch.shared:
            if not self._model.is_gpu:
                raise TransferError("CUDA IPC requires workers on GPUs; stream the tensors instead")
            self._synchronize_device()
        for shared_tensor in batch.shared:
            self._add_ipc_tensor(shared_tensor)
        for chunk in batch.pieces:
            self._add_chunk(chunk)

    def validate_update(self, *, partial: bool) -> dict[str, Tensor] | Path:
        """Check the update against the model, and return it as a source for `update_weights`.

        Unless `partial`, it must contain every tensor of the model. It is valid until `close`.
        """
        if bool(self._checkpoint_directory) == bool(self._tensors):
            raise CheckpointError("an update requires either a directory or at least one tensor")
        source = self._checkpoint_directory or self._create_tensor_views()
        self._model.validate_update(source, complete=not partial)
        return source

    def close(self) -> None:
        if self._ipc_memory_by_handle:
            self._synchronize_device()
        self._cleanup.close()

    def _synchronize_device(self) -> None:
        """IPC calls need the GPU's context on the calling thread, and no copy in flight."""
        torch.cuda.set_device(self._model.device)
        torch.cuda.synchronize()

    def _register_tensor(self, header: TensorHeader, offset_bytes: int) -> _StagedTensor:
        """Accepts only the model's own names and shapes, which bounds the spool file's size."""
        if header.name in self._tensors:
            raise CheckpointError(f"{header.name} was sent twice")
        self._model.validate_shapes({header.name: header.shape})
        if header.dtype not in WEIGHT_DTYPES:
            raise CheckpointError(
                f"{header.name} has dtype {header.dtype}; expected one of {list(WEIGHT_DTYPES)}"
            )
        # Copy the fields: a reference to `header` would keep the whole batch's data alive.
        tensor = _StagedTensor(tuple(header.shape), WEIGHT_DTYPES[header.dtype], offset_bytes)
        self._tensors[header.name] = tensor
        return tensor

    def _add_chunk(self, chunk: Piece) -> None:
        name, data = chunk.header.name, chunk.data
        if chunk.offset_bytes == 0:
            size_bytes = self._register_tensor(chunk.header, self._spool_bytes).size_bytes
            self._spool_bytes += size_bytes + -size_bytes % _ALIGNMENT_BYTES
        tensor = self._tensors.get(name)
        if tensor is None or chunk.offset_bytes != tensor.received_bytes:
            raise WireError(
                f"a chunk of {name} is missing or repeated before offset {chunk.offset_bytes}"
            )
        if tensor.received_bytes + len(data) > tensor.size_bytes:
            raise WireError(f"{name} has more than the {tensor.size_bytes} bytes of its shape")
        if compute_checksum(data) != chunk.checksum:
            raise WireError(f"checksum mismatch for a chunk of {name}; send the update again")
        self._write_spool_file(tensor.offset_bytes + tensor.received_bytes, data)
        tensor.received_bytes += len(data)

    def _write_spool_file(self, offset_bytes: int, data: bytes) -> None:
        try:
            if self._spool_file is None:
                self._spool_file = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._spool_file.seek(offset_bytes)
            self._spool_file.write(data)
            self._spool_file.flush()
        except OSError as error:
            raise TransferError(
                f"cannot stage the update in a temporary file ({error.strerror}); "
                "start the worker with a TMPDIR that has space for the whole model"
            ) from None

    def _add_ipc_tensor(self, shared_tensor: SharedTensor) -> None:
        from ..kvtransfer.cuda_memory import map_ipc_memory

        tensor = self._register_tensor(shared_tensor.header, shared_tensor.offset_bytes)
        handle = shared_tensor.cuda_ipc_handle
        # Many tensors share an allocation, so each handle is opened once.
        if handle not in self._ipc_memory_by_handle:
            try:
                self._ipc_memory_by_handle[handle] = map_ipc_memory(
                    handle, shared_tensor.allocation_bytes, self._model.device, self._cleanup
                )
            except TransferError as error:
                raise TransferError(
                    f"cannot map the trainer's GPU memory ({error}); stream the tensors instead"
                ) from None
        tensor.ipc_memory = self._ipc_memory_by_handle[handle]
        tensor.received_bytes = min(tensor.size_bytes, len(tensor.ipc_memory) - tensor.offset_bytes)

    def _create_tensor_views(self) -> dict[str, Tensor]:
        for name, tensor in self._tensors.items():
            if tensor.received_bytes != tensor.size_bytes:
                raise WireError(f"{name} has {tensor.received_bytes} of {tensor.size_bytes} bytes")
        spool_memory = torch.empty(0)
        if self._spool_file:
            mapping = mmap.mmap(self._spool_file.fileno(), 0)
            spool_memory = torch.frombuffer(mapping, dtype=torch.uint8)
        return {name: tensor.create_view(spool_memory) for name, tensor in self._tensors.items()}

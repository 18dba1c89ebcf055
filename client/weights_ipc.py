"""Exports a trainer's GPU tensors to workers through CUDA IPC. Import it lazily: it needs Linux."""

from collections.abc import Sequence

from ..core import cuda_ipc
from ..core.errors import InvalidRequestError, TransferError
from ..proto.v1.weights_pb2 import Parcel
from ..proto.weights_codec import TorchTensor, encode_tensor_header


def export_tensors(tensors: Sequence[tuple[str, TorchTensor]]) -> Parcel:
    """Return a weight batch with the IPC handle and offset of each (name, tensor) pair.

    The tensors must be contiguous, and stay alive until the update ends. Synchronizes their GPUs.
    """
    for name, tensor in tensors:
        if not tensor.is_cuda:
            raise InvalidRequestError("cuda_ipc", f"{name} is not on a GPU")
    batch = Parcel()
    try:
        for device_index in {tensor.device.index for _, tensor in tensors}:
            with cuda_ipc.use_primary_context(device_index):
                cuda_ipc.synchronize_context()
                _add_tensors(batch, tensors, device_index)
    except TransferError as error:
        raise InvalidRequestError(
            "cuda_ipc",
            f"{error}; disable torch's expandable_segments and cudaMallocAsync, "
            "or stream the tensors",
        ) from None
    return batch


def _add_tensors(
    batch: Parcel, tensors: Sequence[tuple[str, TorchTensor]], device_index: int
) -> None:
    handles: dict[int, bytes] = {}
    for name, tensor in tensors:
        if tensor.device.index != device_index:
            continue
        # torch's caching allocator suballocates, and an IPC handle refers to a whole allocation.
        base_address, allocation_bytes = cuda_ipc.get_allocation_range(tensor.data_ptr())
        if base_address not in handles:
            handles[base_address] = cuda_ipc.get_ipc_handle(base_address)
        batch.shared.add(
            header=encode_tensor_header(name, tensor),
            offset_bytes=tensor.data_ptr() - base_address,
            cuda_ipc_handle=handles[base_address],
            allocation_bytes=allocation_bytes,
        )

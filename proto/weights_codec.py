"""Encodes tensors as weight batches. It only calls tensor methods, so it does not import torch."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import xxhash

from .v1 import weights_pb2
from .v1.weights_pb2 import Parcel, TensorHeader

# What happens to running requests when a worker is suspended.
SuspendPolicy = Literal["finish", "abort", "recompute"]
TorchTensor = Any

POLICY_TO_WIRE: dict[SuspendPolicy, weights_pb2.Policy.ValueType] = {
    "finish": weights_pb2.POLICY_FINISH,
    "abort": weights_pb2.POLICY_ABORT,
    "recompute": weights_pb2.POLICY_RECOMPUTE,
}
POLICY_FROM_WIRE = {number: policy for policy, number in POLICY_TO_WIRE.items()}
# Large enough to amortize a round trip, and small enough not to delay the router's token streams.
WEIGHT_BATCH_BYTES = 2 << 20


def compute_checksum(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)


def encode_tensor_header(name: str, tensor: TorchTensor) -> TensorHeader:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorHeader(name=name, dtype=dtype, shape=tensor.shape)


def encode_weight_batches(tensors: Iterable[tuple[str, TorchTensor]]) -> Iterator[Parcel]:
    """Consume `tensors` lazily, and copy one chunk at a time to host memory."""
    batch, batch_bytes = Parcel(), 0
    for name, tensor in tensors:
        header, values = encode_tensor_header(name, tensor), tensor.detach().contiguous().view(-1)
        raw_bytes = values.view(values[:0].byte().dtype)
        # An empty tensor also gets a chunk, so that the worker sees it and rejects it.
        for offset in range(0, max(1, len(raw_bytes)), WEIGHT_BATCH_BYTES):
            data = raw_bytes[offset : offset + WEIGHT_BATCH_BYTES].cpu().numpy().tobytes()
            batch.pieces.add(
                header=header, offset_bytes=offset, data=data, checksum=compute_checksum(data)
            )
            batch_bytes += len(data)
            if batch_bytes >= WEIGHT_BATCH_BYTES:
                yield batch
                batch, batch_bytes = Parcel(), 0
    if batch.pieces:
        yield batch

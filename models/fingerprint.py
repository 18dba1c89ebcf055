"""A checksum of all weights that does not depend on how files or ranks shard them.

It is the sum, modulo 2**64, of each element's bits times an odd multiplier for each of its indices
and one for its tensor's name. The sum is additive over ranks, and an odd multiple of a nonzero
difference is nonzero. It distinguishes checkpoints, but is not cryptographic. Peers compare it in
the handshake, so its definition must never change.
"""

import numpy as np
import torch
import xxhash
from torch import Tensor

from .weights import WeightShard, WeightStore, split_into_chunks

_INTEGER_DTYPE_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_MAX_DIMS = 4
_MAX_THREADS_FOR_SERIAL_CHECKSUM = 4


def compute_weights_fingerprint(store: WeightStore, device: torch.device) -> str:
    """This is a collective operation: all ranks must call it."""
    max_dim_size = max(max(shard.shape) for shard in store.shards.values())
    # NumPy guarantees that a bit generator's raw stream is the same in all versions.
    bits = np.stack([np.random.PCG64(dim).random_raw(max_dim_size) for dim in range(_MAX_DIMS)])
    multipliers = torch.from_numpy(bits.view(np.int64) | 1).to(device)
    local = torch.stack([_compute_checksum(shard, multipliers) for shard in store.shards.values()])
    checksums = store.parallel.all_reduce(local).tolist()
    fingerprint = sum(
        checksum * (xxhash.xxh3_64_intdigest(name.encode()) | 1)
        for name, checksum in zip(store.shards, checksums, strict=True)
    )
    return f"{fingerprint % 2**64:016x}"


def _get_chunk_elements(tensor: Tensor) -> int:
    if not tensor.is_cpu:
        return 1 << 25
    # torch runs operations on fewer than 2**15 elements on one thread. When several workers start
    # on a few cores, their thread pools would spend far longer synchronizing than computing.
    is_serial = torch.get_num_threads() <= _MAX_THREADS_FOR_SERIAL_CHECKSUM
    return (1 << 15) - 1 if is_serial else 1 << 21


def _compute_checksum(shard: WeightShard, multipliers: Tensor) -> Tensor:
    target = shard.target
    if shard.is_replica or not target.numel():
        return multipliers.new_zeros(())
    row_multipliers, *inner_multipliers = (
        multipliers[dim, shard.start if dim == shard.dim else 0 :][:size]
        for dim, size in enumerate(target.shape)
    )
    bits = target.view(_INTEGER_DTYPE_BY_ITEMSIZE[target.itemsize])
    row_sums = []
    for rows in split_into_chunks(bits, _get_chunk_elements(bits)):
        values = bits[rows].long()
        for dim_multipliers in reversed(inner_multipliers):
            values = values.mul_(dim_multipliers).sum(-1)
        row_sums.append(values)
    return (torch.cat(row_sums) * row_multipliers).sum()

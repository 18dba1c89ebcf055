"""Frame headers: the KV region that a frame carries, its checksum, and their wire encoding."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import torch
import xxhash

from ..core.errors import WireError
from ..core.handshake import TransferKey
from ..core.layout import TokenRange
from ..kernels.dtypes import DTYPE_NAMES, DTYPES, FLOAT8
from ..kernels.kv_cache import KVCacheSpec
from ..proto.codec import decode_token_range, encode_token_range
from ..proto.v1 import transfer_pb2


class KVRegion(NamedTuple):
    """The keys and values of `tokens` x `layers` x `heads`.

    `layers` indexes the layers of the group `tokens.group`; `heads` indexes the whole model's.
    """

    tokens: TokenRange
    layers: range
    heads: range

    def get_payload_shape(self, spec: KVCacheSpec) -> tuple[int, ...]:
        num_tokens = self.tokens.end - self.tokens.start
        return spec.get_contiguous_shape(len(self.layers), len(self.heads), num_tokens)

    def __str__(self) -> str:
        group, start, end = self.tokens
        return (
            f"tokens {start} to {end} of group {group}, layers {format_range(self.layers)}, "
            f"heads {format_range(self.heads)}"
        )


class FrameHeader(NamedTuple):
    """The metadata needed to interpret a payload. `dtype` and `scales` are the sender's."""

    key: TransferKey
    region: KVRegion
    dtype: torch.dtype
    scales: tuple[float, ...]  # [layers, 2 (K, V)] flattened; empty unless `dtype` is float8.

    def count_payload_bytes(self, spec: KVCacheSpec) -> int:
        return math.prod(self.region.get_payload_shape(spec)) * self.dtype.itemsize

    def compute_checksum(self, payload_digest: int) -> int:
        """Hash the payload's digest with every header field. The wire protocol fixes the order."""
        tokens, layers, heads = self.region
        bounds = (*tokens, layers.start, layers.stop, heads.start, heads.stop)
        packed = struct.pack(f"<Q7I{len(self.scales)}f", payload_digest, *bounds, *self.scales)
        key_bytes = self.key.transfer_id + self.key.content_digest
        return xxhash.xxh3_64_intdigest(packed + DTYPE_NAMES[self.dtype].encode() + key_bytes)


def split_region(
    region: KVRegion, bytes_per_layer_token: int, max_frame_bytes: int
) -> Iterator[KVRegion]:
    """Split `region` by tokens, and by layers if needed, into frames of at most `max_frame_bytes`.

    Token boundaries are multiples of a power of two, so most frames align with both block sizes.
    """
    group, start, end = region.tokens
    layers_per_frame = min(len(region.layers), max_frame_bytes // bytes_per_layer_token)
    max_tokens = max_frame_bytes // (layers_per_frame * bytes_per_layer_token)
    tokens_per_frame = 1 << (max_tokens.bit_length() - 1)
    while start < end:
        frame_end = min(end, start - start % tokens_per_frame + tokens_per_frame)
        for layer_offset in range(0, len(region.layers), layers_per_frame):
            layers = region.layers[layer_offset : layer_offset + layers_per_frame]
            yield KVRegion(TokenRange(group, start, frame_end), layers, region.heads)
        start = frame_end


def intersect_ranges(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def format_range(indices: range) -> str:
    return f"{indices.start} to {indices.stop}"


def encode_frame(
    header: FrameHeader, buffer_index: int, payload_bytes: int, payload_digest: int
) -> transfer_pb2.Frame:
    return transfer_pb2.Frame(
        tokens=encode_token_range(header.region.tokens),
        layers=encode_index_range(header.region.layers),
        heads=encode_index_range(header.region.heads),
        dtype=DTYPE_NAMES[header.dtype],
        scales=header.scales,
        slot=buffer_index,
        payload_bytes=payload_bytes,
        checksum=header.compute_checksum(payload_digest),
    )


def decode_frame_header(key: TransferKey, frame: transfer_pb2.Frame) -> FrameHeader:
    region = KVRegion(
        decode_token_range(frame.tokens),
        decode_index_range(frame.layers),
        decode_index_range(frame.heads),
    )
    if frame.dtype not in DTYPES:
        raise WireError(f"Frame.dtype is {frame.dtype[:40]!r}; expected one of {list(DTYPES)}")
    dtype = DTYPES[frame.dtype]
    num_scales = 2 * len(region.layers) if dtype == FLOAT8 else 0
    if len(frame.scales) != num_scales or not all(0 < scale < math.inf for scale in frame.scales):
        raise WireError(
            f"a {frame.dtype} frame of {region} requires {num_scales} positive, finite scales"
        )
    return FrameHeader(key, region, dtype, tuple(frame.scales))


def encode_index_range(indices: range) -> transfer_pb2.IndexRange:
    return transfer_pb2.IndexRange(start=indices.start, end=indices.stop)


def decode_index_range(message: transfer_pb2.IndexRange) -> range:
    if message.start >= message.end:
        raise WireError(f"index range {message.start} to {message.end} is empty")
    return range(message.start, message.end)


def encode_transfer_key(key: TransferKey) -> transfer_pb2.Ticket:
    return transfer_pb2.Ticket(transfer_id=key.transfer_id, content_digest=key.content_digest)


def decode_transfer_key(message: transfer_pb2.Ticket) -> TransferKey:
    return TransferKey(message.transfer_id, message.content_digest)

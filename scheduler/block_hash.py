"""Chained block hashes for the prefix cache.

A block's hash covers its tokens, all preceding tokens, the cache salt and the weights.
"""

import struct
from hashlib import sha256

from ..core.handshake import WeightsVersion

_TOKEN_BYTES = 4


def compute_root_hash(weights_version: WeightsVersion, cache_salt: str) -> bytes:
    """Return the parent hash of a sequence's first block."""
    fingerprint, dtype = weights_version.fingerprint, weights_version.dtype
    return sha256(f"{fingerprint}\0{dtype}\0{cache_salt}".encode()).digest()


def compute_content_digest(root_hash: bytes, tokens: list[int]) -> bytes:
    """Return a digest that identifies the KV of `tokens`, independent of the block size."""
    return sha256(root_hash + _pack_tokens(tokens)).digest()


def extend_block_hashes(
    block_hashes: list[bytes], root_hash: bytes, tokens: list[int], block_size_tokens: int
) -> None:
    """Append to `block_hashes` until it has one hash for each full block of `tokens`.

    The hash is cryptographic because users choose the tokens: a collision would serve one user's KV
    to another.
    """
    block_hash = block_hashes[-1] if block_hashes else root_hash
    num_full_blocks = len(tokens) // block_size_tokens
    if len(block_hashes) < num_full_blocks:
        start, end = len(block_hashes) * block_size_tokens, num_full_blocks * block_size_tokens
        block_format = f"{_TOKEN_BYTES * block_size_tokens}s"
        for (block,) in struct.iter_unpack(block_format, _pack_tokens(tokens[start:end])):
            block_hashes.append(block_hash := sha256(block_hash + block).digest())


def truncate_block_hash(block_hash: bytes) -> int:
    """Return the first 64 bits, for cache-aware routing, where a collision is harmless."""
    return int.from_bytes(block_hash[:8], "little")


def _pack_tokens(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}i", *tokens)

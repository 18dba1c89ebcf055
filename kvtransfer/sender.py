"""The send side of one transfer, from this rank to one receiving rank."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from ..core.errors import TransferError
from ..core.handshake import TransferKey
from ..core.layout import BlockSpan, count_blocks, get_rank_kv_heads
from ..proto.v1.transfer_pb2 import Abort, CarryRequest, Commit, Open
from .frames import (
    KVRegion,
    encode_index_range,
    encode_transfer_key,
    intersect_ranges,
    split_region,
)
from .send_connection import SendConnection


def route_heads(
    num_kv_heads: int, rank: int, num_senders: int, num_receivers: int
) -> Iterator[tuple[int, range]]:
    """Yield (receiving rank, heads) for each rank that the sending rank `rank` sends to.

    `num_senders` and `num_receivers` are the tensor-parallel sizes of the two workers.
    """
    heads_by_sender = [
        get_rank_kv_heads(num_kv_heads, sender, num_senders) for sender in range(num_senders)
    ]
    local_heads = heads_by_sender[rank]
    # Ranks that replicate a head serve the receiving ranks round-robin.
    replicas = [sender for sender, heads in enumerate(heads_by_sender) if heads == local_heads]
    for receiver in range(num_receivers):
        remote_heads = get_rank_kv_heads(num_kv_heads, receiver, num_receivers)
        heads = intersect_ranges(local_heads, remote_heads)
        if heads and replicas[receiver % len(replicas)] == rank:
            yield receiver, heads


class KVSender:
    """Sends `heads` of the transfer `key` over `connection`.

    The constructor opens the transfer. `close` aborts it, unless it already has a result.
    """

    def __init__(self, connection: SendConnection, key: TransferKey, heads: range) -> None:
        self._connection = connection
        self._key = key
        self._heads = heads
        self._is_committed = False
        if key in connection.results:
            raise self._make_error("the transfer key is already in use")
        self._result = connection.results[key] = asyncio.get_running_loop().create_future()
        connection.enqueue_request(
            CarryRequest(
                ticket=encode_transfer_key(key), open=Open(heads=encode_index_range(heads))
            )
        )

    async def send_spans(self, spans: list[BlockSpan]) -> None:
        """Return once `spans` are copied to staging buffers. An empty list sends a keepalive."""
        if not spans:
            self._connection.enqueue_request(CarryRequest(ticket=encode_transfer_key(self._key)))
        for span in spans:
            await self._send_span(span)

    async def commit(self) -> None:
        """Send the commit and wait for the result, which `check_result` inspects."""
        self._is_committed = True
        self._connection.enqueue_request(
            CarryRequest(ticket=encode_transfer_key(self._key), commit=Commit())
        )
        async with self._enforce_timeout():
            await asyncio.shield(self._result)

    async def check_result(self) -> None:
        """Wait for the result, and raise TransferError unless it acknowledges the commit."""
        if rejection_reason := await asyncio.shield(self._result):
            raise self._make_error(rejection_reason)
        if not self._is_committed:
            raise self._make_error("the receiver acknowledged before the commit")

    def close(self) -> None:
        del self._connection.results[self._key]
        if not self._result.done():
            self._connection.enqueue_request(
                CarryRequest(ticket=encode_transfer_key(self._key), abort=Abort())
            )

    async def _send_span(self, span: BlockSpan) -> None:
        connection, spec = self._connection, self._connection.context.copier.spec
        block_size = spec.block_size_tokens
        first_block_index = span.tokens.start // block_size
        span_region = KVRegion(span.tokens, range(spec.num_layers), self._heads)
        bytes_per_layer_token = 2 * len(self._heads) * spec.head_bytes
        max_frame_bytes = await connection.get_buffer_bytes()
        for region in split_region(span_region, bytes_per_layer_token, max_frame_bytes):
            start = region.tokens.start // block_size - first_block_index
            end = count_blocks(region.tokens.end, block_size) - first_block_index
            async with self._enforce_timeout():
                request = await connection.pack_frame(self._key, region, span.blocks[start:end])
                connection.enqueue_request(request)

    @asynccontextmanager
    async def _enforce_timeout(self) -> AsyncIterator[None]:
        timeout_s = self._connection.context.settings.transfer_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except TimeoutError:
            reason = f"no progress for {timeout_s:g} s (transfer_timeout_s)"
            raise self._make_error(reason) from None

    def _make_error(self, reason: str) -> TransferError:
        connection = self._connection
        return TransferError(
            f"sending KV to {connection.peer_instance_id} at {connection.address} failed: {reason}"
        )

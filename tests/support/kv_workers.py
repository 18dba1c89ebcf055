"""Fake workers for KV transfer tests: a KV cache and a transceiver per rank, and no model."""

import asyncio
import random
import secrets

import psutil
import torch

from kvbaton.core.handshake import KVEndpoint, PeerInfo, TransferKey, WeightsVersion
from kvbaton.core.layout import BlockSpan, KVLayout, LayerGroup, count_blocks
from kvbaton.core.settings.transfer import TransferSettings
from kvbaton.kernels.dtypes import DTYPES
from kvbaton.kernels.kv_cache import PagedKVCache, build_kv_cache_specs
from kvbaton.kvtransfer.transceiver import KVTransceiver

CLUSTER_TOKEN = "test-cluster-token"
LAYOUT = KVLayout(
    groups=(LayerGroup((0, 2)), LayerGroup((1, 3), window_tokens=24)),
    num_kv_heads=2,
    head_dim=8,
    dtype="float32",
    block_size_tokens=4,
)
# The initial value of every byte of a cache.
SENTINEL_BYTE = 0x55


class FakeKVWorker:
    """An async context manager. Each layer group has a shuffled block table for `max_tokens`.

    `settings` are TransferSettings fields.
    """

    def __init__(
        self,
        layout=LAYOUT,
        *,
        num_ranks=1,
        max_tokens=96,
        device="cpu",
        token=CLUSTER_TOKEN,
        seed=0,
        **settings,
    ):
        self.layout = layout
        weights = WeightsVersion("weights", "float32")
        self.peer_info = PeerInfo({"rope": "1"}, "tokenizer", weights, layout)
        self.settings = TransferSettings(**settings)
        self._generator = torch.Generator().manual_seed(seed)

        blocks_per_group = count_blocks(max_tokens, layout.block_size_tokens)
        num_blocks = 1 + blocks_per_group * len(layout.groups)
        blocks = random.Random(seed).sample(range(1, num_blocks), num_blocks - 1)
        self._block_tables = [
            blocks[start : start + blocks_per_group]
            for start in range(0, len(blocks), blocks_per_group)
        ]

        specs_by_rank = [build_kv_cache_specs(layout, rank, num_ranks) for rank in range(num_ranks)]
        spec = specs_by_rank[0][0]
        self.heads_by_rank = [specs[0].kv_heads for specs in specs_by_rank]
        self.scales = torch.ones(len(layout.groups), spec.num_layers, 2)
        if spec.is_quantized:
            self.scales.uniform_(0.05, 0.2, generator=self._generator)
        self.caches = []
        for specs in specs_by_rank:
            num_bytes = num_blocks * spec.block_bytes
            buffer = torch.full((num_bytes,), SENTINEL_BYTE, dtype=torch.uint8, device=device)
            cache = PagedKVCache.from_buffer(specs, buffer)
            cache.scales.copy_(self.scales)
            self.caches.append(cache)
        self.transceivers = [
            KVTransceiver(cache, lambda: self.peer_info, self.settings, token, rank, num_ranks)
            for rank, cache in enumerate(self.caches)
        ]
        self.transceiver = self.transceivers[0]

    async def __aenter__(self):
        addresses = [await transceiver.start() for transceiver in self.transceivers]
        self.endpoint = KVEndpoint(self.peer_info.instance_id, tuple(addresses))
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(transceiver.close() for transceiver in self.transceivers))

    def get_spans(self, *token_ranges):
        block_size = self.layout.block_size_tokens
        spans = []
        for tokens in token_ranges:
            start, end = tokens.start // block_size, count_blocks(tokens.end, block_size)
            spans.append(BlockSpan(tokens, self._block_tables[tokens.group][start:end]))
        return spans

    def randomize_kv(self):
        """Fill the caches with random values, equal across replicas of a head. Returns self."""
        shape = list(self.caches[0].pages.shape)
        shape[3] = self.layout.num_kv_heads
        values = torch.randn(shape, generator=self._generator)
        for cache, heads in zip(self.caches, self.heads_by_rank, strict=True):
            cache.pages.copy_(values[:, :, :, heads.start : heads.stop])
        return self

    def read_bytes(self, tokens):
        """Return each rank's bytes for a token range, as [layers, 2, heads, tokens, bytes]."""
        positions = torch.arange(tokens.start, tokens.end)
        block_size = self.layout.block_size_tokens
        blocks = torch.tensor(self._block_tables[tokens.group])[positions // block_size]
        offsets = positions % block_size
        return [
            cache.pages.view(torch.uint8).cpu().transpose(2, 3)[:, :, :, blocks, offsets]
            for cache in self.caches
        ]

    def read_values(self, tokens):
        """Return the dequantized values of a token range, indexed by head and then by replica."""
        scales = self.scales[tokens.group][:, :, None, None]
        replicas_by_head = [[] for _ in range(self.layout.num_kv_heads)]
        for heads, raw_bytes in zip(self.heads_by_rank, self.read_bytes(tokens), strict=True):
            stored = raw_bytes.contiguous().view(DTYPES[self.layout.dtype]).float()
            for local_index, head in enumerate(heads):
                replicas_by_head[head].append(stored[:, :, local_index] * scales)
        return replicas_by_head

    def count_modified_bytes(self):
        return sum(
            int((cache.pages.view(torch.uint8) != SENTINEL_BYTE).sum()) for cache in self.caches
        )

    def post_receive(self, key, *token_ranges):
        """Post a receive on rank 0."""
        return self.transceiver.post_receive(key, self.get_spans(*token_ranges))

    def post_receive_on_all_ranks(self, key, *token_ranges):
        spans = self.get_spans(*token_ranges)
        return [transceiver.post_receive(key, spans) for transceiver in self.transceivers]

    async def send(self, key, receiver, *token_ranges):
        """Send from every rank, with each token range as a separate prefill chunk."""
        batches = [self.get_spans(tokens) for tokens in token_ranges]
        await asyncio.gather(
            *(
                transceiver.send(key, receiver.endpoint, yield_batches(*batches))
                for transceiver in self.transceivers
            )
        )

    def start_send(self, key, receiver, span_batches):
        """Return a task that sends `span_batches` from rank 0."""
        return asyncio.create_task(self.transceiver.send(key, receiver.endpoint, span_batches))


def make_transfer_key():
    return TransferKey(secrets.token_bytes(16), secrets.token_bytes(16))


async def yield_batches(*span_batches):
    for spans in span_batches:
        yield spans


async def yield_batches_then_hang(*span_batches):
    """Simulate a prefill that never finishes."""
    for spans in span_batches:
        yield spans
    await asyncio.Event().wait()


def assert_same_kv(sender, receiver, *token_ranges, rtol=0, atol=0):
    for tokens in token_ranges:
        heads = zip(sender.read_values(tokens), receiver.read_values(tokens), strict=True)
        for sent_replicas, received_replicas in heads:
            for received in received_replicas:
                torch.testing.assert_close(received, sent_replicas[0], rtol=rtol, atol=atol)


async def transfer_and_verify(sender, receiver, *token_ranges):
    """Transfer new random KV between workers of the same dtype, and compare it exactly."""
    key = make_transfer_key()
    receive_tasks = receiver.post_receive_on_all_ranks(key, *token_ranges)
    await asyncio.gather(sender.randomize_kv().send(key, receiver, *token_ranges), *receive_tasks)
    assert_same_kv(sender, receiver, *token_ranges)


def get_listening_addresses():
    connections = psutil.Process().net_connections()
    return {
        tuple(connection.laddr)
        for connection in connections
        if connection.status == psutil.CONN_LISTEN
    }

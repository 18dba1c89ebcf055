"""Measures each KV transport between two processes, against a baseline on the same medium.

A transfer moves Llama-8B's KV between shuffled blocks, with checksums, and is timed from `send` to
its acknowledgement. The baseline moves the same number of contiguous bytes by a plain copy, socket
or gRPC stream. Both read random parts of the whole KV cache, so neither hits the CPU cache.
"""

import argparse
import asyncio
import importlib.util
import multiprocessing
import random
import secrets
import socket
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import grpc
import torch
import uvloop

from kvbaton.core.handshake import KVEndpoint, PeerInfo, TransferKey, WeightsVersion
from kvbaton.core.layout import BlockSpan, KVLayout, LayerGroup, TokenRange, count_blocks
from kvbaton.core.settings.transfer import TransferSettings
from kvbaton.kernels.kv_cache import PagedKVCache, build_kv_cache_specs
from kvbaton.kvtransfer.transceiver import KVTransceiver
from kvbaton.kvtransfer.transports.grpc_stream import MESSAGE_BYTES
from kvbaton.proto.rpc import MethodHandler, build_token_metadata, open_channel, open_server

MIB = 1 << 20
LAYOUT = KVLayout(
    groups=(LayerGroup(tuple(range(32))),),
    num_kv_heads=8,
    head_dim=128,
    dtype="bfloat16",
    block_size_tokens=16,
)
BASELINE_BY_TRANSPORT = {
    "cuda_ipc": "copy",
    "shm": "copy",
    "nixl": "socket",
    "tcp": "socket",
    "grpc": "grpc",
}

# Moves the given number of bytes once, and returns the duration in seconds.
TimedTransfer = Callable[[int], Awaitable[float]]


class BenchmarkPeer:
    """One process's KV cache, with a transceiver for each transport."""

    def __init__(self, arguments: argparse.Namespace, token: str) -> None:
        self.token = token
        weights = WeightsVersion("weights", "bfloat16")
        self.peer_info = PeerInfo({"model": "8b"}, "tokenizer", weights, LAYOUT)
        specs = build_kv_cache_specs(LAYOUT)
        spec, cache_bytes = specs[0], max(arguments.mib) * MIB
        self._token_bytes = spec.block_bytes // spec.block_size_tokens
        self._num_blocks = count_blocks(cache_bytes // self._token_bytes, spec.block_size_tokens)
        num_bytes = (1 + self._num_blocks) * spec.block_bytes
        buffer = torch.empty(num_bytes, dtype=torch.uint8, device=arguments.device)
        cache = PagedKVCache.from_buffer(specs, buffer)
        cache.pages.fill_(1)
        self.device_memory = buffer[:cache_bytes]
        self.host_memory = self.device_memory.cpu().numpy().data
        self.transceivers = {
            name: KVTransceiver(
                cache, lambda: self.peer_info, TransferSettings(transport=name), token
            )
            for name in arguments.transports
        }

    def sample_spans(self, num_bytes: int) -> list[BlockSpan]:
        num_tokens = num_bytes // self._token_bytes
        num_blocks = count_blocks(num_tokens, LAYOUT.block_size_tokens)
        blocks = random.sample(range(1, 1 + self._num_blocks), num_blocks)
        return [BlockSpan(TokenRange(0, 0, num_tokens), blocks)]

    def sample_slice(self, num_bytes: int) -> slice:
        start = random.randrange(0, len(self.device_memory) - num_bytes + 1, MIB)
        return slice(start, start + num_bytes)

    async def start(self) -> dict[str, str]:
        """Return the address of each transport's transceiver."""
        return {name: await transceiver.start() for name, transceiver in self.transceivers.items()}

    async def close(self) -> None:
        await asyncio.gather(*(transceiver.close() for transceiver in self.transceivers.values()))


async def serve_receiver(peer: BenchmarkPeer, pipe: Connection) -> None:
    """Prepare each receive that `pipe` requests, and reply on it when the sender may start."""
    target = peer.host_memory

    async def store_messages(messages: AsyncIterator[bytes], _call: object) -> AsyncIterator[bytes]:
        nonlocal target
        async for message in messages:
            target[: len(message)] = message
            target = target[len(message) :]
            if not target:
                yield b"done"

    server, grpc_port = open_server(TransferSettings(), 0, peer.token)
    methods: dict[str, MethodHandler] = {
        "Store": grpc.stream_stream_rpc_method_handler(store_messages)
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Baseline", methods)])
    await server.start()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = await peer.start()
        pipe.send((peer.peer_info.instance_id, addresses, grpc_port, listener.getsockname()))
        sock, _ = listener.accept()
    while command := await asyncio.to_thread(pipe.recv):
        name, key, num_bytes = command
        if key:
            receive_task = peer.transceivers[name].post_receive(key, peer.sample_spans(num_bytes))
            pipe.send("ready")
            await receive_task
            continue
        target = peer.host_memory[peer.sample_slice(num_bytes)]
        pipe.send("ready")
        if name == "socket":
            sock.recv_into(target, 0, socket.MSG_WAITALL)
            sock.send(b"!")
    await asyncio.gather(peer.close(), server.stop(1))


def run_receiver_process(arguments: argparse.Namespace, token: str, pipe: Connection) -> None:
    uvloop.run(serve_receiver(BenchmarkPeer(arguments, token), pipe))


class TransferTimer:
    """The sender's side. Each `time_*` method moves `num_bytes` once, and returns the seconds."""

    def __init__(self, peer: BenchmarkPeer, pipe: Connection) -> None:
        self._peer, self._pipe = peer, pipe
        self._receiver_id, self._addresses, grpc_port, socket_address = pipe.recv()
        self._socket = socket.create_connection(socket_address)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.channel = open_channel(f"127.0.0.1:{grpc_port}", TransferSettings())
        store: Any = self.channel.stream_stream("/Baseline/Store")
        self._call = store(metadata=build_token_metadata(peer.token))
        self._copy_target = peer.device_memory.clone()

    async def time_kv_transfer(self, transport: str, num_bytes: int) -> float:
        async def yield_spans() -> AsyncIterator[list[BlockSpan]]:
            yield spans

        key = TransferKey(secrets.token_bytes(16), b"digest")
        spans = self._peer.sample_spans(num_bytes)
        endpoint = KVEndpoint(self._receiver_id, (self._addresses[transport],))
        self._prepare_receiver(transport, key, num_bytes)
        start_time = time.perf_counter()
        await self._peer.transceivers[transport].send(key, endpoint, yield_spans())
        return time.perf_counter() - start_time

    async def time_copy(self, num_bytes: int) -> float:
        source, target = self._peer.sample_slice(num_bytes), self._peer.sample_slice(num_bytes)
        start_time = time.perf_counter()
        # item() synchronizes a GPU.
        self._copy_target[target].copy_(self._peer.device_memory[source])[0].item()
        return time.perf_counter() - start_time

    async def time_socket(self, num_bytes: int) -> float:
        self._prepare_receiver("socket", None, num_bytes)
        start_time = time.perf_counter()
        self._socket.sendall(self._peer.host_memory[self._peer.sample_slice(num_bytes)])
        self._socket.recv(1)
        return time.perf_counter() - start_time

    async def time_grpc(self, num_bytes: int) -> float:
        self._prepare_receiver("grpc", None, num_bytes)
        source = self._peer.host_memory[self._peer.sample_slice(num_bytes)]
        start_time = time.perf_counter()
        for offset in range(0, num_bytes, MESSAGE_BYTES):
            await self._call.write(bytes(source[offset : offset + MESSAGE_BYTES]))
        await self._call.read()
        return time.perf_counter() - start_time

    def _prepare_receiver(self, name: str, key: TransferKey | None, num_bytes: int) -> None:
        """`name` is a transport if there is a `key`, and otherwise a baseline."""
        self._pipe.send((name, key, num_bytes))
        self._pipe.recv()


async def measure_medians(
    transfers: list[TimedTransfer], num_bytes: int, num_repeats: int
) -> list[float]:
    """Interleave `transfers`, so that background load affects all equally. Round 0 is a warm-up."""
    rounds = [[await transfer(num_bytes) for transfer in transfers] for _ in range(1 + num_repeats)]
    return [statistics.median(durations_s) for durations_s in zip(*rounds[1:], strict=True)]


async def run_benchmark(
    arguments: argparse.Namespace, peer: BenchmarkPeer, pipe: Connection
) -> None:
    await peer.start()
    timer = TransferTimer(peer, pipe)
    baselines = {"copy": timer.time_copy, "socket": timer.time_socket, "grpc": timer.time_grpc}
    print(f"{'transport':10}{'MiB':>6}{'ms':>10}{'GB/s':>9}  {'baseline':8}{'GB/s':>9}{'ratio':>7}")
    for transport in arguments.transports:
        baseline = BASELINE_BY_TRANSPORT[transport]
        transfers: list[TimedTransfer]
        transfers = [partial(timer.time_kv_transfer, transport), baselines[baseline]]
        for mib in arguments.mib:
            transfer_s, baseline_s = await measure_medians(transfers, mib * MIB, arguments.repeats)
            gigabytes = mib * MIB / 1e9
            print(
                f"{transport:10}{mib:6}{transfer_s * 1000:10.2f}{gigabytes / transfer_s:9.2f}  "
                f"{baseline:8}{gigabytes / baseline_s:9.2f}{baseline_s / transfer_s:7.0%}",
                flush=True,
            )
    await asyncio.gather(timer.channel.close(), peer.close())
    pipe.send(None)


def main() -> None:
    has_gpu, has_nixl = torch.cuda.is_available(), importlib.util.find_spec("nixl") is not None
    transports = ["cuda_ipc"] * has_gpu + ["shm"] + ["nixl"] * has_nixl + ["tcp", "grpc"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transports", nargs="+", choices=transports, default=transports)
    parser.add_argument("--mib", nargs="+", type=int, default=[1, 4, 16, 64, 256, 1024])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cuda:0" if has_gpu else "cpu")
    arguments = parser.parse_args()
    token = secrets.token_urlsafe()
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    receiver_process = context.Process(
        target=run_receiver_process, args=(arguments, token, child_pipe), daemon=True
    )
    receiver_process.start()
    child_pipe.close()
    torch.set_num_threads(1)  # The baseline copy uses one thread, as a KV transfer's copy does.
    uvloop.run(run_benchmark(arguments, BenchmarkPeer(arguments, token), pipe))
    receiver_process.join()


if __name__ == "__main__":
    main()

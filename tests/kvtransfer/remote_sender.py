"""The sender process of test_processes.py. Its argument is a JSON list of receivers.

Each receiver gets one committed transfer, and then one that is never committed.
"""

import asyncio
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

from kvbaton.core.handshake import KVEndpoint, TransferKey
from kvbaton.core.layout import TokenRange
from support.kv_workers import LAYOUT, FakeKVWorker, yield_batches_then_hang


async def send_transfers(config):
    layout = replace(LAYOUT, **config["layout"])
    async with FakeKVWorker(layout, **config["options"]) as sender:
        receiver = SimpleNamespace(endpoint=KVEndpoint(config["instance_id"], (config["address"],)))
        token_ranges = [TokenRange(*fields) for fields in config["token_ranges"]]
        await sender.randomize_kv().send(TransferKey(b"committed", b""), receiver, *token_ranges)
        span_batches = yield_batches_then_hang(sender.get_spans(*token_ranges))
        await sender.start_send(TransferKey(b"uncommitted", b""), receiver, span_batches)


async def main():
    await asyncio.gather(*map(send_transfers, json.loads(sys.argv[1])))


asyncio.run(main())

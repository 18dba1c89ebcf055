"""Polls a condition until it holds. Both functions return the condition's first truthy value."""

import asyncio
import time

_POLL_INTERVAL_S = 0.005
# Blocking callers poll other processes, which costs a file read or an RPC each time.
_BLOCKING_POLL_INTERVAL_S = 0.05


async def wait_until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_S)
    return result


def wait_until_blocking(condition, description, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timeout ({timeout_s} s) waiting for {description}"
        time.sleep(_BLOCKING_POLL_INTERVAL_S)
    return result

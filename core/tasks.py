"""Structured concurrency helpers: no task that they start outlives the call."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any


async def gather_or_cancel[T](*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Run `coroutines` concurrently, and return their results in order.

    The first exception cancels the others, and is raised without an ExceptionGroup.
    """
    tasks = await _run_tasks(coroutines, asyncio.FIRST_EXCEPTION)
    return [task.result() for task in tasks]


async def wait_for_first(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run `coroutines` until one finishes, cancel the others, and raise its exception, if any."""
    await _run_tasks(coroutines, asyncio.FIRST_COMPLETED)


async def wait_shielded[T](future: asyncio.Future[T]) -> T:
    """Await `future`, and defer the caller's cancellation until it is done.

    For work that cannot be interrupted, such as a thread that writes into the caller's buffers.
    """
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        future.exception()  # Suppresses asyncio's "exception was never retrieved" warning.
        raise cancellation
    return future.result()


async def _run_tasks[T](
    coroutines: Iterable[Coroutine[Any, Any, T]], return_when: str
) -> list[asyncio.Task[T]]:
    # A TaskGroup would lose a cancellation that coincides with an exception.
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    if not tasks:
        return tasks
    try:
        done, _ = await asyncio.wait(tasks, return_when=return_when)
    finally:
        # cancel() returns False for a finished task, and marks its exception as retrieved.
        if cancelled := [task for task in tasks if task.cancel()]:
            await wait_shielded(asyncio.gather(*cancelled, return_exceptions=True))
    for task in tasks:
        if task in done and not task.cancelled():
            task.result()
    return tasks

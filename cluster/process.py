"""Process setup that every server shares: logging, resource limits, signals and exit status."""

import asyncio
import logging
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvloop

from ..core.errors import KvbatonError
from .managed_process import ParentChannel

_CANCEL_TIMEOUT_S = 10.0
_MAX_OPEN_FILES = 1 << 16
_SIGINT_EXIT_STATUS = 128 + signal.SIGINT


def _print_error(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)


@contextmanager
def run_as_process_main(name: str, parent: ParentChannel | None = None) -> Iterator[None]:
    """Run the `with` block as the process's main function, and exit even if threads are blocked.

    `name` labels the log lines. An error is sent to `parent` if there is one, or else printed.
    """
    logging.basicConfig(format=f"%(asctime)s {name}[%(process)d] %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("kvbaton").setLevel(logging.INFO)
    _raise_open_file_limit()
    report_error = parent.send_error if parent else _print_error
    status = 1
    try:
        yield
        status = 0
    except KeyboardInterrupt:
        status = _SIGINT_EXIT_STATUS
    except KvbatonError as error:
        report_error(str(error))
    except Exception as error:
        traceback.print_exc()
        report_error(f"{type(error).__name__}: {error}")
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if parent:
                parent.kill_process_group()
            os._exit(status)


def _raise_open_file_limit() -> None:
    """Each HTTP stream uses a file descriptor, and the usual soft limit is 1,024 or fewer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    max_files = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, max_files), hard))


def run_with_signals(main: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> None:
    """Run `main(shutdown_event)`. SIGTERM sets the event, and SIGINT cancels `main`."""
    # asyncio.run would wait for the remaining tasks and threads without a timeout.
    if not uvloop.new_event_loop().run_until_complete(_run_until_interrupted(main)):
        raise KeyboardInterrupt


async def _run_until_interrupted(
    main: Callable[[asyncio.Event], Coroutine[Any, Any, None]],
) -> bool:
    """Return True if `main` finished, or False if SIGINT cancelled it."""
    loop = asyncio.get_running_loop()
    shutdown_event, interrupt_event = asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, shutdown_event.set)
    loop.add_signal_handler(signal.SIGINT, interrupt_event.set)
    task = asyncio.create_task(main(shutdown_event))
    interrupt_task = asyncio.create_task(interrupt_event.wait())
    await asyncio.wait([task, interrupt_task], return_when=asyncio.FIRST_COMPLETED)
    if task.done():
        task.result()
        return True
    task.cancel()
    await asyncio.wait([task], timeout=_CANCEL_TIMEOUT_S)
    return False

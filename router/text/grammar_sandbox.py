"""Compiles untrusted grammars in a resource-limited child process that runs this module.

llguidance's own limits miss some schemas: a long chain of references overflows the stack, and
others take minutes or gigabytes. Such a schema must kill the child, not a router or a worker.
"""

import contextlib
import json
import queue
import resource
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from ...core.child_process import ChildProcess, open_parent_socket

MAX_CPU_S = 3.0
MAX_MEMORY_BYTES = 1 << 30
# Smaller than the stack of any router or worker thread.
_STACK_BYTES = 1 << 20
_ACK = b"\n"


class GrammarSandbox:
    """A thread-safe pool with one process per concurrent caller."""

    def __init__(self) -> None:
        self._idle_processes: queue.SimpleQueue[ChildProcess] = queue.SimpleQueue()

    def compiles_within_limits(self, lark: str) -> bool:
        """Return whether compiling `lark` terminates within the limits, even if with an error."""
        process = self._acquire_process()
        if completed := _request_compilation(process, lark):
            self._idle_processes.put(process)
        else:
            process.close()
        return completed

    def close(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle_processes.get_nowait().close()

    def _acquire_process(self) -> ChildProcess:
        with contextlib.suppress(queue.Empty):
            while (process := self._idle_processes.get_nowait()).poll() is not None:
                process.close()
            return process
        process = ChildProcess(__name__, output=subprocess.DEVNULL)
        if not _request_compilation(process, 'start: "a"'):
            process.close()
            raise RuntimeError("the grammar sandbox process failed to start")
        return process


def _request_compilation(process: ChildProcess, lark: str) -> bool:
    """Return False if `process` dies before it acknowledges `lark`."""
    try:
        process.socket.sendall(json.dumps([lark, MAX_CPU_S]).encode() + b"\n")
        return process.socket.recv(len(_ACK)) == _ACK
    except ConnectionError:
        return False


def _compile_grammar(tokenizer: LLTokenizer, lark: str) -> None:
    LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0).compute_bitmask()


def _serve_requests() -> None:
    parent_socket = open_parent_socket()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS does not support RLIMIT_AS.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    tokenizer, small_stack_executor = LLTokenizer("byte"), ThreadPoolExecutor(1)
    for line in parent_socket.makefile("rb"):
        lark, max_cpu_s = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)  # SIGPROF terminates the process.
        small_stack_executor.submit(_compile_grammar, tokenizer, lark).result()
        parent_socket.sendall(_ACK)


if __name__ == "__main__":
    _serve_requests()

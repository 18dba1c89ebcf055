"""Runs requests that are suspected of crashing workers in isolation, one at a time."""

from collections import OrderedDict

from .request_state import RequestState
from .worker_handle import WorkerHandle


class CrashIsolator:
    """Holds suspected requests until each can run alone on `isolation_worker`.

    That worker receives no other requests. Isolation ends when the request generates a token.
    """

    def __init__(self) -> None:
        # An ordered set. The dispatcher inserts at the front, and the oldest entry is at the back.
        self.waiting: OrderedDict[RequestState, None] = OrderedDict()
        self.isolation_worker: WorkerHandle | None = None
        self._isolated_request: RequestState | None = None

    def is_crash_cause(self, state: RequestState) -> bool:
        """Return whether `state` runs in isolation, so that it caused any crash of its worker."""
        return state is self._isolated_request and state.is_suspected

    def release_request(self, state: RequestState) -> None:
        if self._isolated_request is state:
            self._isolated_request = None

    def remove_worker(self, worker: WorkerHandle) -> None:
        if self.isolation_worker and self.isolation_worker.instance_id == worker.instance_id:
            self.isolation_worker = None

    def admit_next_request(
        self, workers: list[WorkerHandle]
    ) -> tuple[RequestState, WorkerHandle] | None:
        """Return the next suspected request and the idle worker from `workers` to start it on.

        Returns None while a request is isolated or no worker is idle. In the latter case the least
        loaded worker becomes `isolation_worker`, so that its running requests finish.
        """
        if self._isolated_request and self._isolated_request.is_suspected:
            return None
        self._isolated_request = None
        worker = self.isolation_worker
        if not self.waiting:
            worker = None
        elif worker is None or worker.draining or worker.num_sequences:
            worker = min(workers, key=lambda candidate: candidate.num_sequences, default=None)
        self.isolation_worker = worker
        if worker is None or worker.num_sequences:
            return None
        self._isolated_request, _ = self.waiting.popitem()
        return self._isolated_request, worker

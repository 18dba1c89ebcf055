"""The receive side of one transfer, fed by one connection per sending rank."""

import asyncio
from collections import deque
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from ..core.errors import TransferError, WireError
from ..core.handshake import TransferKey
from ..core.layout import BlockSpan
from ..proto.v1.transfer_pb2 import Frame
from .context import TransceiverContext
from .coverage import CoverageTracker
from .frames import decode_frame_header, format_range, intersect_ranges


class FrameSource(Protocol):
    """The connection that delivers a sending rank's frames."""

    def release_buffer(self, buffer_index: int) -> None: ...

    def send_result(self, key: TransferKey, rejection_reason: str | None) -> None: ...


class _PendingFrame(NamedTuple):
    source: FrameSource
    frame: Frame
    payload: Tensor


class KVReceiver:
    """Validates the frames of the transfer `key`, and writes them into the blocks of `spans`.

    Only `task` writes to the blocks, so they can be reused as soon as it is done.
    """

    def __init__(
        self, context: TransceiverContext, key: TransferKey, spans: list[BlockSpan]
    ) -> None:
        spec = context.copier.spec
        self.key = key
        self._context = context
        self._coverage = CoverageTracker(spans, spec)
        self._unassigned_heads = set(spec.kv_heads)
        self._heads_by_source: dict[FrameSource, range] = {}
        # Bounded by the number of staging buffers of the sources.
        self._pending_frames: deque[_PendingFrame] = deque()
        self._pending_commits: set[FrameSource] = set()
        self._failure_reason: str | None = None
        self._progress_event = asyncio.Event()
        self.task = asyncio.create_task(self._run())
        # Not a `finally` in the task: that never runs if the task is cancelled before it starts.
        self.task.add_done_callback(self._reject_remaining_sources)

    def add_source(self, source: FrameSource, heads: range) -> None:
        """Accept `source` as the only sender of `heads`.

        A rejection raises TransferError and changes no state, so the correct sender can still
        complete the transfer.
        """
        local_heads = self._context.copier.spec.kv_heads
        if intersect_ranges(heads, local_heads) != heads:
            raise TransferError(
                f"this rank holds heads {format_range(local_heads)}, not {format_range(heads)}"
            )
        if self.task.done() or not self._unassigned_heads.issuperset(heads):
            raise TransferError(
                f"the transfer key was already used for heads {format_range(heads)}"
            )
        self._unassigned_heads.difference_update(heads)
        self._heads_by_source[source] = heads
        self.record_progress()

    def enqueue_frame(self, source: FrameSource, frame: Frame, payload: Tensor) -> None:
        self._pending_frames.append(_PendingFrame(source, frame, payload))
        self.record_progress()

    def enqueue_commit(self, source: FrameSource) -> None:
        self._pending_commits.add(source)
        self.record_progress()

    def fail(self, reason: str) -> None:
        self._failure_reason = self._failure_reason or reason
        self._progress_event.set()

    def record_progress(self) -> None:
        """Wake the task and restart its `transfer_timeout_s` timer."""
        self._progress_event.set()

    async def _run(self) -> None:
        try:
            while self._unassigned_heads or self._heads_by_source:
                await self._process_next_event()
        except (TransferError, WireError) as error:
            self._failure_reason = str(error)
            self._context.num_failures += 1
            raise TransferError(f"receiving KV failed: {error}") from None

    async def _process_next_event(self) -> None:
        if self._failure_reason:
            raise TransferError(self._failure_reason)
        if self._pending_frames:
            pending = self._pending_frames.popleft()
            try:
                await self._store_frame(pending)
            finally:
                pending.source.release_buffer(pending.frame.slot)
        elif self._pending_commits:
            self._acknowledge_commit(self._pending_commits.pop())
        else:
            await self._wait_for_progress()

    async def _store_frame(self, pending: _PendingFrame) -> None:
        source, frame, payload = pending
        copier = self._context.copier
        header = decode_frame_header(self.key, frame)
        region = header.region
        expected_bytes = header.count_payload_bytes(copier.spec)
        if len(payload) != expected_bytes:
            raise WireError(
                f"the payload of {region} has {len(payload)} bytes; expected {expected_bytes}"
            )
        if intersect_ranges(region.heads, self._heads_by_source[source]) != region.heads:
            raise TransferError(f"{region} were not expected from this sender")
        blocks = self._coverage.record_region(region)
        await copier.run(partial(copier.unpack_frame, header, frame.checksum, blocks, payload))
        self._context.bytes_received += len(payload)

    def _acknowledge_commit(self, source: FrameSource) -> None:
        heads = self._heads_by_source[source]
        if not self._coverage.is_complete(heads):
            raise TransferError(
                f"the sender committed, but the KV of heads {format_range(heads)} is incomplete"
            )
        del self._heads_by_source[source]
        source.send_result(self.key, None)

    async def _wait_for_progress(self) -> None:
        timeout_s = self._context.settings.transfer_timeout_s
        self._progress_event.clear()
        try:
            async with asyncio.timeout(timeout_s):
                await self._progress_event.wait()
        except TimeoutError:
            raise TransferError(f"no progress for {timeout_s:g} s (transfer_timeout_s)") from None

    def _reject_remaining_sources(self, _task: asyncio.Task[None]) -> None:
        for pending in self._pending_frames:
            pending.source.release_buffer(pending.frame.slot)
        self._pending_frames.clear()
        reason = self._failure_reason or "the receiver cancelled the transfer"
        for source in self._heads_by_source:
            source.send_result(self.key, reason)

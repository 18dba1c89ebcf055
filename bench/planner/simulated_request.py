"""The worker side of one simulated request: lease, prefill, KV transfer and decode."""

from collections.abc import Callable

from ...core.request import TokenizedRequest
from ...proto.codec import FINISH_REASON_TO_WIRE
from ...proto.v1 import work_pb2
from ...scheduler.sequence import Sequence, SequenceStatus
from ..results.records import RequestRecord
from .simulated_worker import SimulatedWorker
from .virtual_clock import VirtualClock

# The round trips of the lease and the commit.
_TRANSFER_OVERHEAD_S = 0.002


class SimulatedRequest:
    """A `SequenceListener` that writes the token times of choice 0 to `record`.

    `transfer_s_per_token` is the link time of one token's KV in one layer group.
    """

    def __init__(
        self,
        request: TokenizedRequest,
        root_hash: bytes,
        record: RequestRecord,
        clock: VirtualClock,
        transfer_s_per_token: float,
        on_finish: Callable[[], None],
    ) -> None:
        self._prompt, self._root_hash = request.prompt, root_hash
        self._max_length = len(request.prompt) + (request.sampling.max_tokens or 0)
        self._num_choices = self._num_unfinished = request.sampling.num_return_sequences
        self._record, self._clock, self._on_finish = record, clock, on_finish
        self._transfer_s_per_token = transfer_s_per_token
        self._num_sent_tokens = 0
        self._has_started = self._is_prefilled = False

    def handle_command(self, worker: SimulatedWorker, command: work_pb2.Order) -> None:
        """Handle `Start` on the generation worker, or a later `Ship` on the context worker."""
        if command.HasField("start"):
            self._request_id, self._gen_worker = command.request_id, worker
            self._first_choice = sequence = self._create_sequence()
            if command.start.kv_source == work_pb2.KV_SOURCE_TRANSFER:
                sequence.max_local_prefill_tokens = command.start.local_prefill_max_tokens
        else:
            self._ctx_worker = worker
            sequence = Sequence(
                self._prompt,
                len(self._prompt),
                self._root_hash,
                is_pinned=True,
                block_hashes=self._first_choice.block_hashes[:],
            )
        worker.add_sequence(sequence, self)

    def handle_admission(self, sequence: Sequence) -> None:
        if not self._has_started:
            self._has_started = True
            self._gen_worker.pending_update.started.add(
                request_id=self._request_id, cached_tokens=sequence.num_cached_tokens
            )
        if sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV:
            self._gen_worker.pending_update.leases.add(request_id=self._request_id)
        else:
            self.handle_prefill_progress(sequence)

    def handle_prefill_progress(self, sequence: Sequence) -> None:
        if sequence.is_pinned:  # Only the context worker's sequence is pinned.
            self._send_kv(sequence)
        elif sequence.is_prefilled and not self._is_prefilled:
            self._is_prefilled = True
            self._gen_worker.awaiting_first_token.append(sequence)
            self._gen_worker.pending_update.prefilled.add(request_id=self._request_id)

    def handle_first_token(self) -> None:
        self._record_arrivals()
        for _ in range(self._num_choices - 1):
            self._gen_worker.add_sequence(self._create_sequence(), self, parent=self._first_choice)

    def handle_finish(self, sequence: Sequence) -> None:
        if sequence is self._first_choice:
            self._record_arrivals()
        self._gen_worker.remove_sequence(sequence)
        self._num_unfinished -= 1
        self._gen_worker.pending_update.finished.add(
            request_id=self._request_id,
            choice=self._num_unfinished,
            reason=FINISH_REASON_TO_WIRE["length"],
        )
        if not self._num_unfinished:
            # Runs after the update is delivered, so the router's stage times are final.
            self._clock.call_soon(self._on_finish)

    def _record_arrivals(self) -> None:
        end_times_s, due_s = self._gen_worker.step_end_times_s, self._record.due_s
        step_indices = self._first_choice.tokens[len(self._prompt) :]
        self._record.arrivals_s = [end_times_s[index] - due_s for index in step_indices]

    def _create_sequence(self) -> Sequence:
        return Sequence(self._prompt[:], self._max_length, self._root_hash)

    def _send_kv(self, sequence: Sequence) -> None:
        """Send the newly computed KV that the receiver lacks. It occupies both workers' links."""
        sender, receiver = self._ctx_worker, self._gen_worker
        num_tokens = sum(
            max(0, min(end, sequence.num_computed_tokens) - max(start, self._num_sent_tokens))
            for _, start, end in self._first_choice.missing_ranges
        )
        self._num_sent_tokens = sequence.num_computed_tokens
        start_s = max(self._clock.now_s, sender.link_busy_until_s, receiver.link_busy_until_s)
        end_s = start_s + num_tokens * self._transfer_s_per_token
        sender.link_busy_until_s = receiver.link_busy_until_s = end_s
        if sequence.is_prefilled:
            sender.pending_update.prefilled.add(
                request_id=self._request_id, cached_tokens=sequence.num_cached_tokens
            )
            self._clock.call_at(end_s + _TRANSFER_OVERHEAD_S, self._finish_transfer, sequence)

    def _finish_transfer(self, sent_sequence: Sequence) -> None:
        self._ctx_worker.remove_sequence(sent_sequence)
        self._gen_worker.scheduler.finish_kv_receive(self._first_choice)
        self._gen_worker.notify()
        self.handle_prefill_progress(self._first_choice)

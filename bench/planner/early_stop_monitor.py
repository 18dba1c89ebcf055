"""Detects that a simulated run can no longer meet the SLO, so that it can stop early."""

from ..results.records import RequestRecord
from ..results.slo import REQUIRED_SLO_ATTAINMENT, SloSettings
from ..results.summary import is_within_slo
from .virtual_clock import VirtualClock


class EarlyStopMonitor:
    def __init__(self, slo: SloSettings, num_requests: int, clock: VirtualClock) -> None:
        self._slo, self._num_requests, self._clock = slo, num_requests, clock
        self._violating_record_ids: set[int] = set()

    @property
    def has_missed_slo(self) -> bool:
        max_within_slo = self._num_requests - len(self._violating_record_ids)
        return max_within_slo / self._num_requests < REQUIRED_SLO_ATTAINMENT

    def handle_request_sent(self, record: RequestRecord) -> None:
        # Under overload a request finishes long after its TTFT limit, so check at the limit too.
        deadline_s = record.due_s + self._slo.ttft_limit_ms / 1000
        self._clock.call_at(deadline_s, self._check_first_token, record)

    def handle_request_finished(self, record: RequestRecord) -> None:
        if not is_within_slo(record, self._slo):
            self._violating_record_ids.add(id(record))

    def _check_first_token(self, record: RequestRecord) -> None:
        if not record.arrivals_s:
            self._violating_record_ids.add(id(record))

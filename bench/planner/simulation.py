"""A cluster on a virtual clock: the router's real dispatcher, with simulated workers."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...core.errors import InvalidRequestError, KvbatonError
from ...core.handshake import PeerInfo, Role, WeightsVersion
from ...core.request import TokenizedRequest
from ...core.sampling import SamplingConfig
from ...core.settings.roles import RouterSettings
from ...proto.codec import ROLE_TO_WIRE, encode_peer_info
from ...proto.v1 import control_pb2, work_pb2
from ...router.dispatch.dispatcher import Dispatcher
from ...router.dispatch.token_stream import TokenStream
from ...router.dispatch.worker_handle import WorkerHandle
from ...router.dispatch.worker_registry import WorkerRegistry
from ...router.dispatch.worker_updates import handle_worker_update
from ...scheduler.block_hash import compute_root_hash
from ..results.records import RequestRecord
from ..results.slo import SloSettings
from ..role_counts import RoleCounts
from ..workload.datasets import CHARS_PER_TOKEN
from ..workload.requests import BenchmarkRequest, VirtualUser
from ..workload.settings import Workload
from .early_stop_monitor import EarlyStopMonitor
from .profile import Profile
from .simulated_request import SimulatedRequest
from .simulated_worker import SimulatedWorker
from .virtual_clock import VirtualClock

_WEIGHTS_VERSION = WeightsVersion("simulated", "")
# Above every sampled token id, which is a step index.
_FIRST_PROMPT_TOKEN_ID = 1 << 30


@dataclass(frozen=True)
class SimulationConfig:
    """`link_gbps` is each worker's bandwidth. The last two fields are server settings."""

    profile: Profile
    workload: Workload
    link_gbps: float
    local_prefill_max_tokens: int
    token_gap_limit_ms: float | None

    @property
    def server_settings(self) -> dict[str, Any]:
        return self.profile.settings | {
            "local_prefill_max_tokens": self.local_prefill_max_tokens,
            "token_gap_limit_ms": self.token_gap_limit_ms,
        }

    @property
    def transfer_s_per_token(self) -> float:
        """The link time of one token's KV in one layer group."""
        bits_per_token = 8 * self.profile.block_bytes / self.profile.layout.block_size_tokens
        return bits_per_token / (1e9 * self.link_gbps)


class _SimulatedWorkerHandle(WorkerHandle):
    """Passes commands to `on_command` instead of a connection."""

    on_command: Callable[[work_pb2.Order], None]

    def send_command(self, command: work_pb2.Order) -> None:
        self.on_command(command)


class Simulation:
    def __init__(self, config: SimulationConfig, role_counts: RoleCounts) -> None:
        self._config, self._clock = config, VirtualClock()
        self._rng = random.Random(config.workload.seed)
        self._peer_info = PeerInfo({}, "", _WEIGHTS_VERSION, config.profile.layout)
        settings = RouterSettings(local_prefill_max_tokens=config.local_prefill_max_tokens)
        registry = WorkerRegistry(self._peer_info)
        self.dispatcher = Dispatcher(settings, registry, lambda: self._clock.now_s)
        self.workers = [self._add_worker("ctx") for _ in range(role_counts.ctx)]
        self.workers += [self._add_worker("gen") for _ in range(role_counts.gen)]
        self._requests: dict[TokenStream, SimulatedRequest] = {}
        self._records: list[RequestRecord] = []
        self._segment_token_ids: dict[int, int] = defaultdict(
            itertools.count(_FIRST_PROMPT_TOKEN_ID).__next__
        )

    def run_workload(self, users: list[VirtualUser], slo: SloSettings) -> list[RequestRecord]:
        """Return the records of the sent requests. Sending stops once `slo` cannot be met."""
        num_requests = sum(len(user.requests) for user in users)
        self._monitor = EarlyStopMonitor(slo, num_requests, self._clock)
        for user in users:
            self._clock.call_at(user.start_s or 0.0, self._submit_turn, user.requests)
        self._clock.run_until_idle()
        for record in self._records:
            if not record.output_tokens:
                record.error = record.error or "no worker had capacity for the request"
        return self._records

    def _add_worker(self, role: Role) -> SimulatedWorker:
        profile, registry = self._config.profile, self.dispatcher.registry
        peer_info = replace(self._peer_info, instance_id=str(len(registry.workers)))
        registration = control_pb2.Introduction(
            hello=encode_peer_info(peer_info),
            role=ROLE_TO_WIRE[role],
            max_sequence_tokens=profile.max_model_len,
            max_running_sequences=profile.limits.max_running_sequences,
            max_step_tokens=profile.limits.max_step_tokens,
            num_blocks=profile.num_blocks - 1,
        )
        handle = _SimulatedWorkerHandle(peer_info, registration)
        on_update = partial(handle_worker_update, self.dispatcher, handle)
        itl_limit_ms = self._config.token_gap_limit_ms
        worker = SimulatedWorker(profile, itl_limit_ms, self._clock, self._rng, on_update)
        handle.on_command = partial(self._clock.call_soon, self._deliver_command, handle, worker)
        handle.update_load(worker.get_load_stats())
        registry.add_worker(handle)
        return worker

    def _deliver_command(
        self, handle: WorkerHandle, worker: SimulatedWorker, command: work_pb2.Order
    ) -> None:
        stream = self.dispatcher.attempts[handle][command.request_id].state.stream
        self._requests[stream].handle_command(worker, command)

    def _submit_turn(self, turns: list[BenchmarkRequest]) -> None:
        """Submit the first of `turns`. The next one follows when it has finished or failed."""
        if self._monitor.has_missed_slo:
            return
        turn, *later_turns = turns
        config = self._config
        sampling = SamplingConfig(
            max_tokens=turn.max_tokens,
            num_return_sequences=config.workload.choices,
            cache_salt=str(turn.epoch),
        )
        request = TokenizedRequest(self._build_prompt(turn), sampling)
        record = RequestRecord(self._clock.now_s, turn.max_tokens * config.workload.choices)
        record.prompt_tokens = len(request.prompt)
        self._records.append(record)
        self._monitor.handle_request_sent(record)
        try:
            max_model_len = config.profile.max_model_len
            if len(request.prompt) + turn.max_tokens > max_model_len:
                raise InvalidRequestError(
                    "prompt", f"exceeds the profile's max_model_len, {max_model_len}"
                )
            stream = self.dispatcher.submit(request)
        except KvbatonError as error:
            record.error = str(error)
            self._schedule_next_turn(later_turns)
            return
        self._requests[stream] = SimulatedRequest(
            request,
            compute_root_hash(_WEIGHTS_VERSION, sampling.cache_salt),
            record,
            self._clock,
            config.transfer_s_per_token,
            on_finish=partial(self._finish_turn, stream, record, later_turns),
        )

    def _finish_turn(
        self, stream: TokenStream, record: RequestRecord, later_turns: list[BenchmarkRequest]
    ) -> None:
        del self._requests[stream]
        record.output_tokens, record.cached_tokens = record.wanted_tokens, stream.cached_tokens
        record.stages_s, record.ended_s = vars(stream.times), self._clock.now_s - record.due_s
        self._monitor.handle_request_finished(record)
        self._schedule_next_turn(later_turns)

    def _schedule_next_turn(self, turns: list[BenchmarkRequest]) -> None:
        if turns:
            self._clock.call_at(self._clock.now_s + turns[0].think_time_s, self._submit_turn, turns)

    def _build_prompt(self, request: BenchmarkRequest) -> list[int]:
        """Return token ids that preserve the prompt's approximate length and shared prefixes."""
        prompt = request.prompt
        if prompt is None:
            token_ids = []
            for segment_id, length in request.segments:
                token_ids += [self._segment_token_ids[segment_id]] * length
            return token_ids
        if isinstance(prompt[0], int):
            return list(prompt)
        if not isinstance(prompt, str):
            prompt = "".join(f"{message['role']}{message['content']}" for message in prompt)
        return list(prompt.encode(errors="replace")[::CHARS_PER_TOKEN])

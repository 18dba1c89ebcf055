"""The per-process state of a worker, shared by its roles and by all router connections."""

import asyncio
import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from llguidance import LLTokenizer

from ..core.errors import GenerationError, InterruptedWorkError, InvalidRequestError, KvbatonError
from ..core.handshake import PeerInfo, Role, WeightsVersion
from ..core.network import get_advertised_host
from ..core.settings.roles import WorkerSettings
from ..engine.model_runner.factory import RunnerFactory
from ..engine.model_runner.model_runner import ModelRunner
from ..kvtransfer.transceiver import KVTransceiver
from ..models.generation_config import load_generation_defaults
from ..models.tokenizer import (
    build_grammar_tokenizer,
    compute_tokenizer_fingerprint,
    load_tokenizer,
)
from ..proto.codec import ROLE_TO_WIRE, encode_peer_info, encode_weights_version
from ..proto.v1 import control_pb2, work_pb2
from ..proto.weights_codec import SuspendPolicy
from .distributed.multi_rank_transceiver import MultiRankTransceiver
from .engines import start_engines
from .weight_update import WeightUpdateServicer

_HEARTBEATS_PER_TIMEOUT = 4


class RouterSession(Protocol):
    """The requests that one router connection has on this worker."""

    def request_flush(self) -> None: ...

    def interrupt_requests(self, error: KvbatonError) -> None: ...

    async def wait_until_idle(self) -> None: ...


class WorkerRuntime:
    """Owns the engines, the KV transceiver and the weight update service of a worker process.

    The constructor loads the checkpoint in `model_directory`, and blocks. Call every other method
    on the event loop. `token` is the cluster token. `colocated` says that this process serves both
    roles. `runner_factory` creates the driver rank's model runners.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        model_directory: Path,
        token: str,
        *,
        colocated: bool = False,
        runner_factory: RunnerFactory = ModelRunner,
    ) -> None:
        self.settings = settings
        self.token = token
        self.tokenizer = load_tokenizer(model_directory)
        self._eos_token_ids = load_generation_defaults(model_directory).eos_token_ids
        self.executor, self.engines = start_engines(
            settings, model_directory, token, both_roles=colocated, runner_factory=runner_factory
        )
        self.engine = self.engines.decode_engine
        self.kv_layout = self.executor.kv_cache.layout
        self._peer_info = PeerInfo(
            model_config=self.executor.model.config.get_handshake_fields(),
            tokenizer_fingerprint=compute_tokenizer_fingerprint(self.tokenizer),
            layout=self.kv_layout,
        )
        self.transceiver = self._create_transceiver()
        self.num_cached_tokens = 0
        self.is_suspended = False
        self.is_draining = False
        self._next_role: Role | None = None
        self._is_colocated = colocated
        self._sessions: set[RouterSession] = set()
        self._weight_update_servicer = WeightUpdateServicer(self, self.executor, self.engine)
        self._rank_addresses: list[str] = []
        self._weights_address = ""

    async def start(self) -> None:
        """Start the KV transfer servers of all ranks, and the weight update server."""
        self._rank_addresses = [
            await self.transceiver.start(),
            *await self.executor.start_transceivers(self.get_peer_info()),
        ]
        self._weights_address = await self._weight_update_servicer.start(self.settings, self.token)

    async def run(self) -> None:
        """Run the engines until cancelled. Raises if the device or a rank fails or hangs."""
        await self.executor.run_monitored(self.engines.run())

    async def close(self) -> None:
        await self._weight_update_servicer.close()
        await self.transceiver.close()

    def add_session(self, session: RouterSession) -> None:
        self._sessions.add(session)

    def remove_session(self, session: RouterSession) -> None:
        self._sessions.remove(session)

    def notify_routers(self) -> None:
        """Send the current load stats to every router without waiting for the next heartbeat."""
        for session in self._sessions:
            session.request_flush()

    def drain(self, next_role: Role | None) -> None:
        """Ask the routers to migrate all requests away, in order to exit or take `next_role`."""
        self.is_draining, self._next_role = True, next_role
        self.notify_routers()

    def finish_drain(self) -> Role | None:
        """Return the role to serve next, and leave the draining state; or return None to exit."""
        next_role, self._next_role = self._next_role, None
        if next_role is not None:
            self.is_draining = False
        return next_role

    async def suspend(self, policy: SuspendPolicy) -> None:
        """Reject new requests, apply `policy` to running ones, and wait until none is in flight."""
        self.is_suspended = True
        self.notify_routers()
        for session in self._sessions:
            if policy == "abort":
                session.interrupt_requests(GenerationError("aborted for a weight update or sleep"))
            elif policy == "recompute":
                session.interrupt_requests(InterruptedWorkError("the worker is suspended"))
        await asyncio.gather(*(session.wait_until_idle() for session in self._sessions))
        await self.engines.wait_until_idle()

    def resume(self) -> None:
        """Accept requests again, with an empty prefix cache."""
        self.engines.reset_prefix_cache()
        self.is_suspended = False
        self.notify_routers()

    @property
    def weights_version(self) -> WeightsVersion:
        return self.executor.model.weights_version

    @functools.cached_property
    def grammar_tokenizer(self) -> LLTokenizer:
        """Takes up to a second to build, so the first grammar's compile thread builds it."""
        vocab_size = self.executor.model.config.vocab_size
        return build_grammar_tokenizer(self.tokenizer, vocab_size, self._eos_token_ids)

    def validate_tokens(self, token_ids: list[int], max_length: int) -> None:
        """Repeat the router's checks, because an invalid token id would fail the whole batch.

        `max_length` is the sequence's length after its last generated token.
        """
        vocab_size = self.executor.model.config.vocab_size
        max_model_len = self.executor.limits.max_model_len
        if not token_ids or min(token_ids) < 0 or max(token_ids) >= vocab_size:
            raise InvalidRequestError(
                "prompt", f"is empty, or has ids outside the vocabulary (vocab_size={vocab_size})"
            )
        if max_length > max_model_len:
            raise InvalidRequestError(
                "prompt", f"requires {max_length} tokens, but max_model_len is {max_model_len}"
            )

    def get_peer_info(self) -> PeerInfo:
        return replace(self._peer_info, weights=self.weights_version)

    def build_registration(self, role: Role) -> control_pb2.Introduction:
        limits = self.executor.limits
        return control_pb2.Introduction(
            hello=encode_peer_info(self.get_peer_info()),
            role=ROLE_TO_WIRE[role],
            host=get_advertised_host(self.settings),
            pid=os.getpid(),
            rank_addresses=self._rank_addresses,
            max_sequence_tokens=limits.max_model_len,
            max_running_sequences=limits.max_running_sequences,
            max_step_tokens=limits.max_step_tokens,
            num_blocks=self.engines.block_pool.capacity,
            heartbeat_s=self.settings.peer_timeout_s / _HEARTBEATS_PER_TIMEOUT,
            weights_address=self._weights_address,
            suspended=self.is_suspended,
        )

    def get_load_stats(self, role: Role = "gen") -> work_pb2.Load:
        """A colocated worker reports its counters only in the gen role, so they count once."""
        load = work_pb2.Load() if role == "ctx" and self._is_colocated else self._collect_counters()
        load.draining, load.suspended = self.is_draining, self.is_suspended
        load.weights.CopyFrom(encode_weights_version(self.weights_version))
        return load

    def _collect_counters(self) -> work_pb2.Load:
        stats, transceiver = self.engines.get_stats(), self.transceiver
        return work_pb2.Load(
            running=stats.num_running,
            waiting=stats.num_waiting,
            blocks_used=stats.num_used_blocks,
            prefilled_tokens=stats.num_prefilled_tokens,
            cached_tokens=self.num_cached_tokens,
            generated_tokens=stats.num_generated_tokens,
            preemptions=stats.num_preemptions,
            kv_bytes_sent=transceiver.bytes_sent,
            kv_bytes_received=transceiver.bytes_received,
            transfer_failures=transceiver.num_failures,
            transports=transceiver.transports,
            prefill_tokens_per_s=stats.prefill_tokens_per_s,
        )

    def _create_transceiver(self) -> KVTransceiver | MultiRankTransceiver:
        local_transceiver = KVTransceiver(
            self.executor.kv_cache.paged_cache,
            self.get_peer_info,
            self.settings,
            self.token,
            rank=0,
            num_ranks=self.settings.tensor_parallel_size,
        )
        if self.executor.rank_processes:
            return MultiRankTransceiver(local_transceiver, self.executor, self.get_peer_info)
        return local_transceiver

"""Applies the routing policy to the workers that are eligible for a request."""

import random
from typing import NamedTuple

from ...proto.v1 import work_pb2
from .crash_isolator import CrashIsolator
from .request_state import RequestState
from .routing_policy import (
    compute_local_prefill_limit,
    select_ctx_worker,
    select_from_sample,
    select_gen_worker,
)
from .worker_handle import WorkerHandle
from .worker_load import HashedPrompt
from .worker_registry import WorkerRegistry

# After this many failed KV transfers, a request is prefilled on its generation worker.
MAX_FAILED_TRANSFERS = 2


class RoutingDecision(NamedTuple):
    """The generation worker of an attempt, and the source of its prompt's KV."""

    gen: WorkerHandle
    kv_source: work_pb2.KVSource.ValueType
    kv_sender: WorkerHandle | None = None
    # `gen` skips the transfer and prefills if at most this many tokens are uncached.
    local_prefill_max_tokens: int = 0


class WorkerSelector:
    """Selects workers from `registry`, without reserving capacity on them.

    Args:
        registry: The registered workers.
        crash_isolator: Its isolation worker is never selected.
        local_prefill_max_tokens: The most uncached tokens that a generation worker prefills while
            a context worker is available.
    """

    def __init__(
        self, registry: WorkerRegistry, crash_isolator: CrashIsolator, local_prefill_max_tokens: int
    ) -> None:
        self._registry = registry
        self._crash_isolator = crash_isolator
        self._local_prefill_max_tokens = local_prefill_max_tokens
        self._rng = random.Random(0)  # A fixed seed makes simulations reproducible.

    def get_hashed_prompt(self, state: RequestState) -> HashedPrompt:
        weights = self._registry.peer_info.weights
        assert weights is not None, "requests are rejected until a worker has registered"
        return state.get_hashed_prompt(weights)

    def route_request(
        self, state: RequestState, *, allow_remote_prefill: bool
    ) -> RoutingDecision | None:
        """Select the workers for `state`, or return None if it has to wait for capacity.

        Unless `allow_remote_prefill` is set, a request that needs a KV transfer also has to wait.
        """
        if (gen := self.select_gen_worker(state)) is None:
            return None
        prompt, max_local_tokens = self.get_hashed_prompt(state), self._local_prefill_max_tokens
        if self._registry.get_colocated_worker(gen):
            if gen.count_uncached_tokens(prompt) > max_local_tokens:
                return RoutingDecision(gen, work_pb2.KV_SOURCE_PARTNER)
            return RoutingDecision(gen, work_pb2.KV_SOURCE_LOCAL)
        if (ctx := self._select_ctx_worker(state, gen)) is None:
            return RoutingDecision(gen, work_pb2.KV_SOURCE_LOCAL)
        max_local_tokens = compute_local_prefill_limit(gen, ctx, max_local_tokens)
        if gen.count_uncached_tokens(prompt) > max_local_tokens and not (
            allow_remote_prefill and ctx.has_prefill_capacity(prompt)
        ):
            return None
        return RoutingDecision(gen, work_pb2.KV_SOURCE_TRANSFER, ctx, max_local_tokens)

    def select_gen_worker(self, state: RequestState) -> WorkerHandle | None:
        """Return a generation worker with capacity for `state`, or None.

        A worker that would truncate the output is eligible only if every worker would, and never
        as the target of a migration.
        """
        workers = self._registry.get_routable_workers("gen")
        if isolation_worker := self._crash_isolator.isolation_worker:
            workers = [worker for worker in workers if worker is not isolation_worker]
        if (length := state.max_sequence_length) > (self._registry.max_model_len or 0):
            large_enough = [worker for worker in workers if worker.max_sequence_tokens >= length]
            if large_enough or state.attempt:
                workers = large_enough
        prompt = self.get_hashed_prompt(state)
        return select_from_sample(select_gen_worker, prompt, workers, self._rng)

    def _select_ctx_worker(self, state: RequestState, gen: WorkerHandle) -> WorkerHandle | None:
        if state.num_failed_transfers >= MAX_FAILED_TRANSFERS:
            return None
        length, unreachable = state.sequence_length, gen.unreachable_until
        workers = [
            worker
            for worker in self._registry.get_routable_workers("ctx")
            if worker.max_sequence_tokens >= length and worker.id not in unreachable
        ]
        prompt = self.get_hashed_prompt(state)
        return select_from_sample(select_ctx_worker, prompt, workers, self._rng)

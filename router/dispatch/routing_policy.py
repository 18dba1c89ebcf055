"""Cache-aware routing: pure functions that select a worker by prefix hits and load.

Costs are measured in prefill tokens.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from random import Random

from .worker_load import HashedPrompt, WorkerLoad

# The cost of each sequence that already runs on a generation worker.
_SEQUENCE_COST_TOKENS = 16
# A worker is overloaded when its sequence count exceeds twice the minimum by more than this. It is
# then a last resort regardless of cache hits, or one hot prefix would pin all load to one worker.
_IMBALANCE_THRESHOLD_SEQUENCES = 16
# Power-of-k-choices: the best of this many workers is nearly as good as the best of thousands.
_SAMPLE_SIZE = 24


def select_from_sample[W: WorkerLoad](
    policy: Callable[[HashedPrompt, Collection[W]], W | None],
    prompt: HashedPrompt,
    workers: Sequence[W],
    rng: Random,
) -> W | None:
    """Apply `policy` to all `workers`, or to a random sample of them in a large cluster.

    The sample is extended by every worker with a longer prefix hit than the sample's best. Returns
    None if no sampled worker has capacity; their next updates soon trigger another dispatch.
    """
    if len(workers) <= 2 * _SAMPLE_SIZE:
        return policy(prompt, workers)
    sample = rng.choices(workers, k=_SAMPLE_SIZE)
    if (best := policy(prompt, sample)) is None:
        return None
    hashes = prompt.get_block_hashes(best.block_size_tokens)
    num_hit_tokens = prompt.num_prefill_tokens - best.count_uncached_tokens(prompt)
    num_hit_blocks = num_hit_tokens // best.block_size_tokens
    if num_hit_blocks == len(hashes):
        return best
    first_miss = hashes[num_hit_blocks]
    longer_hits = [
        worker
        for worker in workers
        if first_miss in worker.cached_hashes or first_miss in worker.pending_hashes
    ]
    return policy(prompt, sample + longer_hits) if longer_hits else best


def select_gen_worker[W: WorkerLoad](prompt: HashedPrompt, workers: Collection[W]) -> W | None:
    """Return the lowest-cost generation worker with capacity. An idle worker always has it."""
    min_sequences = min((worker.num_estimated_sequences for worker in workers), default=0)
    max_sequences = 2 * min_sequences + _IMBALANCE_THRESHOLD_SEQUENCES
    balanced = (worker for worker in workers if worker.num_estimated_sequences <= max_sequences)
    overloaded = (worker for worker in workers if worker.num_estimated_sequences > max_sequences)
    return _select_min_cost(prompt, balanced) or _select_min_cost(prompt, overloaded)


def _select_min_cost[W: WorkerLoad](prompt: HashedPrompt, workers: Iterable[W]) -> W | None:
    best, best_cost = None, 0
    for worker in workers:
        # One free sequence slot suffices: further choices wait in the worker's own queue, where
        # they do not block the router's.
        if worker.num_sequences >= worker.max_running_sequences:
            continue
        cost = _SEQUENCE_COST_TOKENS * worker.num_estimated_sequences
        if best and worker.has_min_uncached_tokens(prompt, best_cost - cost):
            continue
        uncached_tokens = worker.count_uncached_tokens(prompt)
        if worker.num_sequences and worker.unadmitted_tokens + uncached_tokens > worker.free_tokens:
            continue
        cost += uncached_tokens + worker.count_unrelated_backlog_tokens(prompt)
        if best is None or cost < best_cost:
            best, best_cost = worker, cost
    return best


def select_ctx_worker[W: WorkerLoad](prompt: HashedPrompt, workers: Collection[W]) -> W | None:
    """Return the context worker that would finish `prompt` first; prefer those with capacity."""
    best, best_cost = None, 0
    for worker in [w for w in workers if w.has_prefill_capacity(prompt)] or workers:
        cost = worker.count_unrelated_backlog_tokens(prompt)
        if not (best and worker.has_min_uncached_tokens(prompt, best_cost - cost)):
            best, best_cost = worker, cost + worker.count_uncached_tokens(prompt)
    return best


def compute_local_prefill_limit(gen: WorkerLoad, ctx: WorkerLoad, max_tokens: int) -> int:
    """Return the uncached token count up to which prefill on `gen` is faster than on `ctx`.

    The estimate includes both backlogs and the KV transfer. It is capped at `max_tokens`, which is
    also the result until both workers have measured their prefill throughput.
    """
    if not (gen.prefill_tokens_per_s and ctx.prefill_tokens_per_s):
        return max_tokens
    gen_s_per_token, ctx_s_per_token = 1 / gen.prefill_tokens_per_s, 1 / ctx.prefill_tokens_per_s
    remote_overhead_s = ctx.backlog_tokens * ctx_s_per_token + ctx.transfer_tail_s
    remote_overhead_s -= gen.backlog_tokens * gen_s_per_token
    if remote_overhead_s < 0:
        return 0
    if gen_s_per_token <= ctx_s_per_token:
        return max_tokens
    return min(max_tokens, int(remote_overhead_s / (gen_s_per_token - ctx_s_per_token)))

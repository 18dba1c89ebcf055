"""Searches for the role counts and settings with the highest simulated goodput."""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from ..goodput import DEFAULT_INITIAL_RATE, find_goodput
from ..results.records import GeneratorUtilization
from ..results.schema import Run, Series
from ..results.slo import SloSettings
from ..results.summary import summarize_run
from ..role_counts import RoleCounts
from ..workload.schedule import RequestSchedule
from .simulation import Simulation, SimulationConfig

# Candidates for token_gap_limit_ms, as fractions of the ITL SLO. More jitter favors a lower one.
_ITL_TARGET_FRACTIONS = (0.8, 1.0, 0.6)
# A simulated block's maximum size, relative to a request's unshared tokens and to the KV cache
# that remains beside the longest sequence.
_MAX_BLOCK_FRACTION = 0.1
# The CPU time budget of one plan, as estimated by `_estimate_cpu_time_us`.
_CPU_BUDGET_US = 35_000_000
_INITIAL_CLUSTER_SIZE = 4
_MAX_CLUSTER_SIZE = 32
# The search on one cluster size costs about this many runs at its goodput.
_RUNS_PER_SEARCH = 14
# The step factor of a goodput search that starts near the result.
_FINE_STEP_FACTOR = 1.1

# The deployments simulated for one cluster size, by context worker count. Key 0 is aggregated.
_Candidates = dict[int, Series]


@dataclass(frozen=True)
class DeploymentPlan:
    """`role_counts` and `goodput` are for all workers. `series` may be of a scaled-down cluster."""

    config: SimulationConfig
    role_counts: RoleCounts
    goodput: float
    series: list[Series]

    @property
    def serve_command(self) -> str:
        settings = self.role_counts._asdict() | self.config.server_settings
        model = settings.pop("model", self.config.profile.worker_settings.model)
        arguments = ["kvbaton", "serve", model]
        for name, value in settings.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                arguments.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                arguments += [f"--{flag}", value]
        return shlex.join(map(str, arguments))


class Planner:
    """Plans deployments for one workload and SLO.

    Args:
        config: If its `token_gap_limit_ms` is None, the planner tunes that setting.
        on_run: Receives a description of each simulated run before it starts.
        keep_local_prefill: Unless set, a disaggregated plan may change `local_prefill_max_tokens`
            to 0.
    """

    def __init__(
        self,
        config: SimulationConfig,
        slo: SloSettings,
        on_run: Callable[[str], None],
        *,
        keep_local_prefill: bool = False,
    ) -> None:
        self._slo, self._on_run = slo, on_run
        self._keep_local_prefill = keep_local_prefill or not config.local_prefill_max_tokens
        self._schedule = RequestSchedule(config.workload)
        self._base_config = _coarsen_blocks(config, self._schedule)
        self._spent_cpu_us = 0.0

    def plan_deployment(
        self, num_workers: int, num_simulated_workers: int | None = None
    ) -> DeploymentPlan:
        """Simulate a scaled-down cluster, and scale its best deployment to `num_workers`.

        One worker gives the initial rate, and a few give the approximate ratio of roles. That is
        refined on `num_simulated_workers`, by default as many as the CPU time budget allows.
        """
        rate = self._base_config.workload.rate or DEFAULT_INITIAL_RATE
        size = min(num_workers, _INITIAL_CLUSTER_SIZE, num_simulated_workers or num_workers)
        configs, single_worker = self._tune_aggregated(self._build_configs(), 1, rate)
        rate = (single_worker.goodput_rate or rate) * size
        if self._count_affordable_workers(single_worker) < size:
            del configs[1:]
        (config, *_), aggregated = self._tune_aggregated(configs, size, rate)
        config, candidates = self._tune_disaggregated(config, aggregated, rate)

        best = candidates[_select_best(candidates)]
        affordable_size = min(self._count_affordable_workers(best), _MAX_CLUSTER_SIZE)
        refined_size = min(num_workers, num_simulated_workers or affordable_size)
        if refined_size > size and best.goodput_rate:
            candidates, size = self._refine_ratio(config, candidates, refined_size), refined_size

        best_ctx, scale = _select_best(candidates), num_workers / size
        num_ctx = round(best_ctx * scale)
        return DeploymentPlan(
            config,
            RoleCounts(num_ctx, num_workers - num_ctx),
            goodput=candidates[best_ctx].goodput_rate * scale,
            series=[candidates[key] for key in sorted(candidates)],
        )

    def simulate_goodput(
        self,
        config: SimulationConfig,
        role_counts: RoleCounts,
        initial_rate: float,
        step_factor: float = _FINE_STEP_FACTOR,
        *,
        allow_lower_rates: bool = True,
    ) -> Series:
        """Search for one deployment's goodput. The last three parameters are `find_goodput`'s."""
        series = Series(
            label=str(role_counts),
            simulated=True,
            gpus=role_counts.num_workers,
            workload=config.workload,
            goal=self._slo,
            server={
                **role_counts._asdict(),
                "hardware": config.profile.hardware,
                "link_gbps": config.link_gbps,
                "settings": config.server_settings,
            },
        )

        def run_at_rate(rate: float) -> Run:
            self._on_run(f"{role_counts} at {rate:g}/s")
            users = self._schedule.build_users(rate)
            records = Simulation(config, role_counts).run_workload(users, self._slo)
            run = summarize_run(records, GeneratorUtilization(), series, rate)
            self._spent_cpu_us += _estimate_cpu_time_us(run, series.gpus, config)
            series.runs.append(run)
            return run

        series.goodput = find_goodput(
            run_at_rate,
            initial_rate,
            self._slo.precision,
            step_factor,
            allow_lower_rates=allow_lower_rates,
        )
        return series

    def _build_configs(self) -> list[SimulationConfig]:
        if self._base_config.token_gap_limit_ms:
            return [self._base_config]
        limits_ms = [round(each * self._slo.gap_limit_ms, 3) for each in _ITL_TARGET_FRACTIONS]
        return [replace(self._base_config, token_gap_limit_ms=limit_ms) for limit_ms in limits_ms]

    def _count_affordable_workers(self, reference: Series) -> int:
        """Extrapolate from `reference` the largest cluster that the remaining budget covers."""
        run_us = _estimate_cpu_time_us(
            reference.get_goodput_run(), reference.gpus, self._base_config
        )
        search_us_per_worker = _RUNS_PER_SEARCH * (run_us / reference.gpus)
        return int((_CPU_BUDGET_US - self._spent_cpu_us) / search_us_per_worker)

    def _simulate_candidate(
        self, config: SimulationConfig, role_counts: RoleCounts, best: Series | None, rate: float
    ) -> Series:
        """Start just above the goodput of `best`, so that a worse candidate costs only one run.

        Such a candidate has a goodput of 0. `rate` is used only if `best` has no goodput.
        """
        if best and best.goodput_rate:
            rate = best.goodput_rate * (1 + self._slo.precision)
            return self.simulate_goodput(config, role_counts, rate, allow_lower_rates=False)
        return self.simulate_goodput(config, role_counts, rate)

    def _tune_aggregated(
        self, configs: list[SimulationConfig], size: int, rate: float
    ) -> tuple[list[SimulationConfig], Series]:
        """Return `configs` with the best one first, and its series as the baseline."""
        role_counts, best_config = RoleCounts(0, size), configs[0]
        best = self._simulate_candidate(best_config, role_counts, None, rate)
        for config in configs[1:]:
            series = self._simulate_candidate(config, role_counts, best, rate)
            if series.goodput_rate:
                best_config, best = config, series
        return sorted(configs, key=lambda config: config is not best_config), best

    def _tune_disaggregated(
        self, config: SimulationConfig, aggregated: Series, rate: float
    ) -> tuple[SimulationConfig, _Candidates]:
        """Also try without local prefill, which can violate the ITL SLO on generation workers."""
        size = aggregated.gpus
        candidates = self._climb_hill(config, {0: aggregated}, rate, start=size // 2, stride=1)
        if size > 1 and not self._keep_local_prefill:
            remote_only = replace(config, local_prefill_max_tokens=0)
            num_ctx = _select_best_disaggregated(candidates)
            role_counts = RoleCounts(num_ctx, size - num_ctx)
            best = candidates[_select_best(candidates)]
            series = self._simulate_candidate(remote_only, role_counts, best, rate)
            if series.goodput_rate:
                candidates = {0: aggregated, num_ctx: series}
                return remote_only, self._climb_hill(remote_only, candidates, rate, num_ctx, 1)
        return config, candidates

    def _refine_ratio(
        self, config: SimulationConfig, coarse: _Candidates, size: int
    ) -> _Candidates:
        """Repeat the search on `size` workers, from the scaled rates and ratio of `coarse`."""
        aggregated = coarse[0]
        scale = size / aggregated.gpus
        rate = scale * coarse[_select_best(coarse)].goodput_rate
        num_ctx = round(scale * _select_best_disaggregated(coarse))
        aggregated_rate = scale * (aggregated.goodput_rate or aggregated.runs_by_rate[0].rate or 0)
        candidates = {0: self.simulate_goodput(config, RoleCounts(0, size), aggregated_rate)}
        if _select_best(coarse):
            role_counts = RoleCounts(num_ctx, size - num_ctx)
            candidates[num_ctx] = self.simulate_goodput(config, role_counts, rate)
        return self._climb_hill(config, candidates, rate, num_ctx, stride=max(1, size // 8))

    def _climb_hill(
        self,
        config: SimulationConfig,
        candidates: _Candidates,
        rate: float,
        start: int,
        stride: int,
    ) -> _Candidates:
        """Search the context worker count from `start`, assuming that goodput is unimodal in it."""
        candidates, size, center = dict(candidates), candidates[0].gpus, start
        while True:
            neighbors = (center, center + stride, center - stride)
            if untried := [
                each for each in neighbors if 0 < each < size and each not in candidates
            ]:
                role_counts = RoleCounts(untried[0], size - untried[0])
                best = candidates[_select_best(candidates)]
                candidates[untried[0]] = self._simulate_candidate(config, role_counts, best, rate)
                center = _select_best_disaggregated(candidates)
            elif stride > max(1, size // _MAX_CLUSTER_SIZE):
                stride //= 2
            else:
                return candidates


def _select_best(candidates: _Candidates) -> int:
    """Disaggregation must win by the search's precision, less a tenth for rounded rates."""
    margin = 1 + 0.9 * candidates[0].goal.precision
    return max(
        candidates,
        key=lambda num_ctx: candidates[num_ctx].goodput_rate / (margin if num_ctx else 1),
    )


def _select_best_disaggregated(candidates: _Candidates) -> int:
    ctx_counts = (num_ctx for num_ctx in candidates if num_ctx)
    return max(ctx_counts, key=lambda num_ctx: _compute_rank_key(candidates[num_ctx]))


def _compute_rank_key(series: Series) -> tuple[float, float]:
    """Rank by goodput, then by the smallest ratio of p90 latency to its limit."""
    run, slo = series.runs[0], series.goal
    ttft_ratio = run.ttft_ms.p90 / slo.ttft_limit_ms if run.ttft_ms else math.inf
    itl_ratio = run.gap_ms.p90 / slo.gap_limit_ms if run.gap_ms else 0
    return series.goodput_rate, -max(ttft_ratio, itl_ratio)


def _coarsen_blocks(config: SimulationConfig, schedule: RequestSchedule) -> SimulationConfig:
    """Enlarge the KV blocks, whose management dominates the simulation of long prompts."""
    profile = config.profile
    users = schedule.build_users(config.workload.rate or DEFAULT_INITIAL_RATE)
    unshared_tokens = median(
        request.segments[-1][1] + request.max_tokens if request.segments else 0
        for user in users
        for request in user.requests
    )
    block_size, num_groups = profile.layout.block_size_tokens, len(profile.layout.groups)
    # A sequence of max_model_len tokens must still fit.
    remaining_blocks = (profile.num_blocks - 1) / num_groups - profile.max_model_len / block_size
    max_factor = _MAX_BLOCK_FRACTION * min(unshared_tokens / block_size, remaining_blocks)
    return replace(config, profile=profile.merge_blocks(2 ** int(math.log2(max(1, max_factor)))))


def _estimate_cpu_time_us(run: Run, num_workers: int, config: SimulationConfig) -> float:
    """Estimate from counts instead of a timer, so that every machine produces the same plan."""
    step_s = max(run.gap_ms.mean / 1000 if run.gap_ms else 0, 1e-6)
    num_steps = min(run.output_tokens, num_workers * run.duration_s / step_s)
    num_blocks = (run.prompt_tokens - run.cached_tokens) / config.profile.layout.block_size_tokens
    token_cost_us = run.output_tokens / 2 + run.prompt_tokens / 12
    return 400 * run.requests + 10 * num_steps + 5 * num_blocks + token_cost_us

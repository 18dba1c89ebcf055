"""The simulation and the search, on a profile whose results can be calculated by hand."""

import json
import shlex
from pathlib import Path
from statistics import mean

import pytest

from kvbaton.bench.planner.profile import Profile
from kvbaton.bench.planner.search import Planner
from kvbaton.bench.planner.simulation import Simulation, SimulationConfig
from kvbaton.bench.results.slo import SloSettings
from kvbaton.bench.results.summary import is_within_slo
from kvbaton.bench.role_counts import RoleCounts
from kvbaton.bench.workload.schedule import RequestSchedule
from kvbaton.bench.workload.settings import Workload
from support.processes import run_command

# A step takes 10 ms, plus 0.1 ms for each token after the first, plus 20 ms if it has prefill.
# A token has 1,000 bytes of KV.
GOLDEN_PROFILE = Path(__file__).with_name("golden") / "profile.json"
UNLIMITED_SLO = SloSettings(ttft_limit_ms=1e6, gap_limit_ms=1e6)


def make_config(link_gbps=100.0, num_blocks=1024, **flags):
    profile = Profile.read(GOLDEN_PROFILE).model_copy(update={"num_blocks": num_blocks})
    workload = Workload(**{"prompt_tokens": "401", "output_tokens": "20", "duration_s": 8} | flags)
    return SimulationConfig(
        profile, workload, link_gbps, local_prefill_max_tokens=0, token_gap_limit_ms=None
    )


def run_simulation(role_counts, rate=1.0, slo=UNLIMITED_SLO, **flags):
    """Also checks that no block is leaked, and that the router's load accounting returns to 0."""
    config = make_config(**flags)
    simulation = Simulation(config, role_counts)
    records = simulation.run_workload(RequestSchedule(config.workload).build_users(rate), slo)
    for worker in simulation.workers:
        worker.scheduler.block_pool.check_invariants([])
    for handle in simulation.dispatcher.registry.workers.values():
        assert (handle.num_sequences, handle.backlog_tokens, handle.unadmitted_tokens) == (0, 0, 0)
        assert not handle.pending_hashes
    return records, simulation


def make_planner(itl_limit_ms, **flags):
    slo = SloSettings(ttft_limit_ms=500, gap_limit_ms=itl_limit_ms, precision=0.1)
    return Planner(make_config(**flags), slo, on_run=lambda _: None)


def plan_deployment(num_workers, itl_limit_ms, **flags):
    return make_planner(itl_limit_ms, **flags).plan_deployment(num_workers, num_simulated_workers=4)


def test_single_request_latency_is_the_sum_of_step_and_transfer_times():
    (aggregated,), _ = run_simulation(RoleCounts(0, 1), requests=1)
    assert aggregated.arrivals_s == pytest.approx([0.07 + 0.01 * index for index in range(20)])
    (disaggregated,), _ = run_simulation(RoleCounts(1, 1), requests=1, link_gbps=0.032)
    expected = {"queue_s": 0, "prefill_s": 0.0699, "transfer_s": 0.102, "decode_s": 0.2}
    assert disaggregated.stages_s == pytest.approx(expected)


@pytest.mark.parametrize("role_counts", [RoleCounts(0, 2), RoleCounts(1, 2)])
def test_multi_turn_parallel_sampling_finishes_under_preemption(role_counts):
    records, simulation = run_simulation(
        role_counts,
        rate=50,
        requests=40,
        turns=2,
        choices=3,
        num_blocks=40,
        prompt_tokens="20:90",
        output_tokens="90",
    )
    assert [record.output_tokens for record in records] == [270] * 40
    assert any(worker.scheduler.num_preemptions for worker in simulation.workers)


def test_requests_are_routed_to_the_worker_that_caches_their_prefix():
    records, _ = run_simulation(
        RoleCounts(0, 4), rate=2, prefix_tokens=320, prefixes=2, prompt_tokens="9"
    )
    assert sorted(record.cached_tokens for record in records) == [0] * 2 + [320] * 14


def test_request_longer_than_max_model_len_fails():
    (record,), _ = run_simulation(RoleCounts(0, 1), requests=1, prompt_tokens="5000")
    assert "max_model_len" in record.error


@pytest.mark.parametrize("limits", [{"ttft_limit_ms": 200}, {"gap_limit_ms": 20}])
@pytest.mark.parametrize("rate", [0.5, 3, 9, 15])
def test_run_stops_early_only_if_the_full_run_would_miss_the_slo(limits, rate):
    slo = UNLIMITED_SLO.model_copy(update=limits)
    full_run, _ = run_simulation(RoleCounts(0, 1), rate, UNLIMITED_SLO, requests=200)
    monitored_run, _ = run_simulation(RoleCounts(0, 1), rate, slo, requests=200)
    full_attainment = mean(is_within_slo(record, slo) for record in full_run)
    if full_attainment >= 0.9:
        assert monitored_run == full_run
    else:
        assert mean(is_within_slo(record, slo) for record in monitored_run) < 0.9
    assert len(monitored_run) < 150 or full_attainment > 0.3


def test_disaggregation_wins_only_with_a_tight_itl_limit_and_a_fast_link():
    assert plan_deployment(2, itl_limit_ms=20).role_counts == RoleCounts(1, 1)
    assert plan_deployment(2, itl_limit_ms=20, link_gbps=0.005).role_counts == RoleCounts(0, 2)
    assert plan_deployment(2, itl_limit_ms=200).role_counts == RoleCounts(0, 2)


def test_large_plan_scales_the_ratio_and_goodput_of_the_simulated_cluster():
    plan = plan_deployment(1000, itl_limit_ms=20, output_tokens="8", duration_s=4)
    assert plan.role_counts == RoleCounts(750, 250)
    assert plan.goodput == 250 * max(series.goodput_rate for series in plan.series)


def test_default_simulated_cluster_grows_to_resolve_a_finer_ratio():
    plan = make_planner(itl_limit_ms=20, output_tokens="4", duration_s=2).plan_deployment(1000)
    assert 4 < plan.series[0].gpus <= 32
    assert 750 < plan.role_counts.ctx < 1000


@pytest.mark.parametrize(
    ("extra_flags", "expected_tokens"), [("", 0), ("--local-prefill-max-tokens 128", 128)]
)
def test_local_prefill_that_violates_the_slo_is_disabled_unless_set(extra_flags, expected_tokens):
    flags = f"--gpus 2 --gap-limit-ms 20 --output-tokens 20 --duration-s 4 {extra_flags}"
    status, output = run_command("plan", GOLDEN_PROFILE, *flags.split())
    assert status == 0
    assert f"--local-prefill-max-tokens {expected_tokens} " in output


def test_plan_command_names_max_model_len_if_the_workload_exceeds_it():
    status, output = run_command("plan", GOLDEN_PROFILE, "--gpus", "8", "--prompt-tokens", "5000")
    assert status == 1
    assert "max_model_len, 2048" in output.splitlines()[-1]


def test_plan_command_labels_results_as_simulated_and_quotes_the_serve_command(tmp_path):
    flags = "--gpus 2 --gap-limit-ms 20 --prompt-tokens 401 --output-tokens 20 --duration-s 4"
    status, output = run_command("plan", GOLDEN_PROFILE, *flags.split(), "--output", tmp_path)
    assert status == 0
    assert all("(simulated)" in line for line in output.splitlines() if "ctx : " in line)
    command = shlex.split(output.splitlines()[-1])
    assert command[:7] == ["kvbaton", "serve", "my models/$made-up", "--ctx", "1", "--gen", "1"]
    results = json.loads((tmp_path / "results.json").read_text())
    assert all(series["simulated"] for series in results["series"])

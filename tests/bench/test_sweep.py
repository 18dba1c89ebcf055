"""`kvbaton sweep` with real servers."""

import json

from support.checkpoints import get_tiny_checkpoint
from support.polling import wait_until_blocking
from support.processes import CommandProcess, build_flags, run_command


def test_interrupted_sweep_resumes_without_repeating_saved_runs(tmp_path):
    results_path = tmp_path / "results.json"
    arguments = (
        *("sweep", get_tiny_checkpoint(), "--grpc", "--layout=0:1", "--layout=1:1"),
        *build_flags(requests=3, prompt_tokens=40, output_tokens=4, goodput=False, output=tmp_path),
        *build_flags(device="cpu", share_process=True, buffer_size_gb=0.01),
    )

    def read_series():
        return json.loads(results_path.read_text())["series"]

    with CommandProcess(*arguments) as sweep:
        wait_until_blocking(lambda: results_path.exists() or sweep.process.poll(), "the first run")
        sweep.interrupt()
        sweep.assert_no_process_remains()
    aggregated, disaggregated = read_series()
    assert (len(aggregated["runs"]), len(disaggregated["runs"])) == (1, 0)

    assert run_command(*arguments)[0] == 0
    resumed_aggregated, disaggregated = read_series()
    assert resumed_aggregated == aggregated
    (run,) = disaggregated["runs"]
    assert (run["failed"], run["output_tokens"], disaggregated["label"]) == (0, 12, "1 ctx : 1 gen")

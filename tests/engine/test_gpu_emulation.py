import json
import os
import subprocess
import sys

import pytest

from support.checkpoints import get_tiny_checkpoint
from support.oracle import generate_greedy
from support.runner_driver import make_random_prompt


@pytest.mark.parametrize("preset", ["gpt_oss", "qwen3"])
def test_graph_replay_matches_reference_without_late_compilation(preset):
    pytest.importorskip("triton")
    prompts = [make_random_prompt(length) for length in (4, 1, 26)]
    stdout = subprocess.check_output(
        [sys.executable, "-m", "support.gpu_emulation", json.dumps([preset, prompts, 2])],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        timeout=280,
    )
    result = json.loads(stdout)
    expected = [generate_greedy(get_tiny_checkpoint(preset), prompt, 2) for prompt in prompts]
    assert result["batched_tokens"] == expected
    assert result["partitioned_tokens"] == expected[0]
    assert result["is_kv_unwritten_after_warm_up"]
    assert result["num_replays"] == 6
    assert result["late_kernels"] == []

"""Both roles on one GPU, colocated or in separate processes, against transformers."""

import pytest

from kvbaton import Client, SamplingConfig
from kvbaton.cluster import launch
from support import oracle
from support.checkpoints import get_tiny_checkpoint
from support.polling import wait_until_blocking
from support.processes import EPHEMERAL_PORTS, get_worker_statuses

NEW_TOKENS = 12
SETTINGS = {
    "dtype": "float32",
    "buffer_size_gb": 0.25,
    "max_step_tokens": 64,
    "max_cudagraph_capture_size": 16,
    "local_prefill_max_tokens": 0,
    "start_timeout_s": 120,
}


@pytest.mark.gpu
@pytest.mark.parametrize("share_process", [False, True])
def test_disaggregated_serving_on_a_gpu_matches_transformers(share_process):
    model_directory = get_tiny_checkpoint("qwen3")
    prompts = [
        [(7 * index + length) % 256 for index in range(length)] for length in (1, 16, 17, 65, 200)
    ]
    sampling = SamplingConfig(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    with (
        launch(
            model_directory, share_process=share_process, **SETTINGS, **EPHEMERAL_PORTS
        ) as cluster,
        Client(cluster.grpc_address) as client,
    ):
        replies = client.generate_batch(prompts, sampling, timeout_s=60)
        outputs = [list(reply.outputs[0].token_ids) for reply in replies]
        assert outputs == [
            oracle.generate_greedy(model_directory, prompt, NEW_TOKENS) for prompt in prompts
        ]
        counter = "prefilled_tokens" if share_process else "kv_bytes_sent"
        wait_until_blocking(
            lambda: any(
                worker[counter]
                for worker in get_worker_statuses(cluster.control_address)
                if worker["role"] == "ctx"
            ),
            "the context worker's counters",
            timeout_s=10,
        )

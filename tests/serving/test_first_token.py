"""Sampling options and stop conditions apply to the first token after a KV transfer too."""

import json

import pytest

from kvbaton import SamplingConfig
from kvbaton.core.reply import join_outputs
from kvbaton.engine.model_runner.model_runner import ModelRunner
from support import oracle
from support.checkpoints import EOS_ID, copy_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.decoding import get_token_ids, make_random_prompt
from support.deployments import send_and_verify, send_request

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = make_random_prompt(40)


async def collect_stream(cluster, prompt, sampling):
    async with cluster.client.stream(prompt, sampling) as stream:
        return [chunk async for chunk in stream]


def force_first_tokens(first_token, second_token):
    """Return sampling options under which any output starts with these two tokens."""
    return {"logit_bias": {first_token: 200, second_token: 100}, "presence_penalty": 150}


@pytest.mark.parametrize(
    ("token", "options"),
    [(EOS_ID, {"ignore_eos": False}), (7, {"stop_token_ids": [7]}), (ord("x"), {"stop": ["x"]})],
    ids=["eos", "stop token", "stop string"],
)
async def test_first_token_can_finish_output(cluster, token, options):
    sampling = make_greedy_config(9, logit_bias={token: 100}, num_return_sequences=2, **options)
    (reply,) = await send_and_verify(cluster, (PROMPT, sampling))
    assert get_token_ids(reply) == [[token]] * 2
    assert {(output.text, output.finish_reason) for output in reply.outputs} == {("", "stop")}


@pytest.mark.parametrize("prompt", [PROMPT, [5]], ids=["long", "one token"])
@pytest.mark.parametrize("max_tokens", [1, 2])
async def test_short_output_has_logprobs_with_and_without_streaming(cluster, prompt, max_tokens):
    sampling = make_greedy_config(max_tokens, logprobs=3)
    chunks = await collect_stream(cluster, prompt, sampling)
    (reply,) = await send_and_verify(cluster, (prompt, sampling))
    joined = join_outputs([output for chunk in chunks for output in chunk.outputs])
    assert (joined.token_ids, joined.finish_reason) == (get_token_ids(reply)[0], "length")
    assert len(joined.logprobs) == chunks[-1].usage.completion_tokens == max_tokens


@pytest.mark.parametrize(
    "penalty",
    [{"repetition_penalty": 50}, {"presence_penalty": 50, "prompt_ignore_length": 0}],
    ids=["repetition", "presence"],
)
async def test_penalty_on_prompt_tokens_applies_to_first_token(cluster, penalty):
    logit_bias = {PROMPT[0]: 20}
    baseline, penalized = await send_and_verify(
        cluster,
        (PROMPT, make_greedy_config(3, logit_bias=logit_bias)),
        (PROMPT, make_greedy_config(3, logit_bias=logit_bias, **penalty)),
    )
    assert get_token_ids(baseline)[0][0] == PROMPT[0] != get_token_ids(penalized)[0][0]


async def test_grammar_constrains_first_token(cluster):
    reply = await send_request(cluster, PROMPT, SamplingConfig(temperature=0, regex="[0-9]"))
    logprobs = oracle.compute_logprobs(cluster.model_directory, PROMPT)[-1]
    expected_digit = int(logprobs[ord("0") : ord("9") + 1].argmax())
    assert (reply.text, reply.outputs[0].finish_reason) == (str(expected_digit), "stop")


async def test_stop_string_spanning_first_two_tokens_is_not_streamed(cluster):
    sampling = make_greedy_config(9, stop=["XY"], **force_first_tokens(*b"XY"))
    chunks = await collect_stream(cluster, PROMPT, sampling)
    assert {chunk.text for chunk in chunks} == {""}
    assert [output.finish_reason for chunk in chunks for output in chunk.outputs][-1] == "stop"
    assert chunks[-1].usage.completion_tokens == 2
    await cluster.wait_until_idle()


async def test_character_spanning_first_two_tokens_is_streamed_in_one_chunk(cluster):
    sampling = make_greedy_config(2, **force_first_tokens(*"é".encode()))
    chunks = await collect_stream(cluster, PROMPT, sampling)
    assert [chunk.text for chunk in chunks if chunk.text] == ["é"]


async def test_eos_ids_from_both_config_files_stop_at_any_position(checkpoint, tmp_path):
    checkpoint = copy_checkpoint(checkpoint, tmp_path)
    (checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    async with LocalCluster(checkpoint) as cluster:
        for eos_id in (EOS_ID, 3, 4):
            for forced_tokens, expected in (((eos_id, 65), [eos_id]), ((65, eos_id), [65, eos_id])):
                options = force_first_tokens(*forced_tokens)
                sampling = make_greedy_config(9, ignore_eos=False, **options)
                reply = await send_request(cluster, PROMPT, sampling)
                assert get_token_ids(reply) == [expected]
                assert reply.outputs[0].finish_reason == "stop"


async def test_colocated_worker_prefills_and_samples_short_prompt_in_one_step(
    checkpoint, monkeypatch
):
    steps, execute_model = [], ModelRunner.execute_model

    def record_and_execute(runner, scheduler_output):
        steps.append(scheduler_output)
        execute_model(runner, scheduler_output)

    async with LocalCluster(checkpoint, ctx=0, gen=0, local_prefill_max_tokens=0) as cluster:
        worker = await cluster.add_worker("ctx", "gen")
        monkeypatch.setattr(ModelRunner, "execute_model", record_and_execute)
        expected = oracle.generate_greedy(checkpoint, PROMPT, 1)
        assert await cluster.generate_tokens(PROMPT, 1) == expected
        assert len(steps) == 1
        assert worker.runtime.get_load_stats().prefilled_tokens == len(PROMPT) - 1

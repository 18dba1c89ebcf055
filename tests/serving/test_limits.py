"""No request starves the others, and only the limits of the workers that serve it apply to it."""

import pytest

from kvbaton import SamplingConfig
from kvbaton.core.errors import InvalidRequestError
from kvbaton.core.request import TokenizedRequest
from kvbaton.router.dispatch import worker_updates
from kvbaton.router.frontend import input_processor
from support import oracle
from support.cluster import LocalCluster, make_greedy_config
from support.decoding import get_token_ids, make_random_prompt
from support.polling import wait_until

PROMPT = make_random_prompt(9)


async def test_more_choices_than_max_running_sequences_run_on_busy_worker(checkpoint):
    async with (
        LocalCluster(checkpoint, max_running_sequences=4) as cluster,
        cluster.client.stream(PROMPT, make_greedy_config(2000)) as long_stream,
    ):
        await anext(long_stream)
        reply = await cluster.client.generate(PROMPT, make_greedy_config(2, num_return_sequences=8))
        assert get_token_ids(reply) == [oracle.generate_greedy(checkpoint, PROMPT, 2)] * 8
        assert cluster.gen[0].runtime.engine.num_generated_tokens < 2000


async def test_backpressure_pauses_generation_until_client_reads(checkpoint, monkeypatch):
    monkeypatch.setattr(worker_updates, "MAX_UNREAD_ENTRIES", 30)
    request = TokenizedRequest(PROMPT, make_greedy_config(400, seed=0, logprobs=2))
    async with LocalCluster(checkpoint) as cluster:
        stream = cluster.router.dispatcher.submit(request)
        await wait_until(lambda: stream.on_next_read)
        await cluster.wait_until_idle()
        (choice,) = stream.choices
        assert len(choice.token_ids) < 400
        while await stream.read():
            pass
        assert choice.token_ids == oracle.generate_greedy(checkpoint, PROMPT, 400)
        assert len(choice.unread_logprobs) == 400


async def test_ctx_worker_max_model_len_does_not_limit_output(checkpoint):
    async with LocalCluster(checkpoint, ctx=0) as cluster:
        ctx_worker = await cluster.add_worker("ctx", max_model_len=16)
        expected = oracle.generate_greedy(checkpoint, PROMPT, 30)
        assert await cluster.generate_tokens(PROMPT, 30) == expected
        assert ctx_worker.runtime.transceiver.bytes_sent


@pytest.mark.parametrize(
    ("exit_cause", "expected_length"), [("drain", 400), ("crash", 300 - len(PROMPT))]
)
async def test_stream_moves_to_worker_with_smaller_max_model_len_only_after_crash(
    checkpoint, exit_cause, expected_length
):
    async with LocalCluster(checkpoint) as cluster:
        async with cluster.client.stream(PROMPT, make_greedy_config(400)) as stream:
            tokens = (await anext(stream)).outputs[0].token_ids
            await cluster.add_worker("gen", max_model_len=300)
            if exit_cause == "drain":
                cluster.gen[0].shutdown_event.set()
            else:
                await cluster.gen[0].kill()
            async for chunk in stream:
                tokens += [token for output in chunk.outputs for token in output.token_ids]
        assert tokens == oracle.generate_greedy(checkpoint, PROMPT, 400)[:expected_length]


async def test_no_allowed_token_fails_request_but_prunes_only_one_beam(checkpoint):
    async with LocalCluster(checkpoint) as cluster:
        with pytest.raises(InvalidRequestError, match="bans every token"):
            await cluster.client.generate(PROMPT, SamplingConfig(regex="a", bad_words=("a",)))
        sampling = SamplingConfig(regex="ab|cd", bad_words=("b", "ab"), beam_width=4, max_tokens=5)
        assert (await cluster.client.generate(PROMPT, sampling)).text == "cd"


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("prompt_logprobs", {"prompt_logprobs": 2}),
        ("max_tokens", {"beam_width": 4, "num_return_sequences": 4, "logprobs": 3}),
        ("logit_bias", {"logit_bias": {1: 1, 2: 1, 3: 1}, "num_return_sequences": 4}),
    ],
)
async def test_products_of_options_are_limited(checkpoint, monkeypatch, field, options):
    monkeypatch.setattr(input_processor, "MAX_BIAS_ENTRIES", 10)
    monkeypatch.setattr(input_processor, "MAX_BURST_ENTRIES", 10)
    async with LocalCluster(checkpoint, ctx=0) as cluster:
        with pytest.raises(InvalidRequestError, match=f"{field}: .* limit of 10"):
            await cluster.client.generate(PROMPT, make_greedy_config(1, **options))

"""Every sampling option has its specified effect, in every deployment, alone and in a batch."""

import json
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import pytest
import torch

from kvbaton import SamplingConfig
from kvbaton.proto.v1 import sampling_pb2
from support.checkpoints import EOS_ID, VOCAB_SIZE
from support.cluster import make_greedy_config
from support.decoding import ReferenceDecoder, get_token_ids, make_random_prompt
from support.deployments import send_and_verify, send_request

pytestmark = pytest.mark.asyncio(loop_scope="module")

SAMPLING_FIELDS = [field.name for field in sampling_pb2.SamplingConfig.DESCRIPTOR.fields]
# Two prefill chunks and a partial block. It ends with the letters that `BIAS_A_TO_E` favors, so
# that penalties on prompt tokens have an effect.
PROMPT = [*make_random_prompt(60), *b"ABCADBBAEC"]

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
SAMPLED = {"max_tokens": 12, "seed": 1, "ignore_eos": True, "logprobs": 4}
BEAMS = {"max_tokens": 6, "beam_width": 3, "num_return_sequences": 3, "ignore_eos": True}
BIAS_CAPITALS = {"logit_bias": dict.fromkeys(range(ord("A"), ord("Z") + 1), 20)}
BIAS_A_TO_E = {"logit_bias": dict.fromkeys(b"ABCDE", 20)}
BIAS_EOS = {"ignore_eos": False, "logit_bias": {EOS_ID: 20}}
BEAMS_WITH_EOS = BEAMS | {"max_tokens": 14, "ignore_eos": False, "logit_bias": {EOS_ID: 4.5}}
BEAMS_WITH_STOPS = BEAMS | {"max_tokens": 10, "stop_token_ids": range(0, 256, 3)}
TOP_P_DECAY = SAMPLED | BIAS_A_TO_E | {"temperature": 3, "top_p": 0.95, "top_p_decay": 0.7}
STRUCTURED = {"max_tokens": 60, "seed": 1, "num_return_sequences": 2}
JSON_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": [1, 20, 300]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}


def get_top_tokens(entries):
    return [[token for token, _ in entry.top] for entry in entries or ()]


class OptionCase(NamedTuple):
    """Adding `field=value` to `base_options` changes the result of `get_observable(reply)`.

    A callable `value` is called with the tokens that greedy decoding gives for `base_options`.
    """

    field: str
    value: Any
    base_options: dict[str, Any]
    get_observable: Callable = get_token_ids


CASES = [
    OptionCase("max_tokens", 5, GREEDY),
    OptionCase("min_tokens", 4, GREEDY | BIAS_EOS),
    OptionCase("min_tokens", 3, BEAMS_WITH_EOS | BIAS_EOS),
    OptionCase("num_return_sequences", 5, SAMPLED),
    OptionCase("num_return_sequences", 3, SAMPLED | BIAS_A_TO_E | {"frequency_penalty": 2}),
    OptionCase("num_return_sequences", 2, BEAMS),
    OptionCase("seed", -(2**63), SAMPLED),
    OptionCase("temperature", 0.4, SAMPLED),
    OptionCase("temperature", 0, SAMPLED),
    OptionCase("top_k", 3, SAMPLED),
    OptionCase("top_p", 0.3, SAMPLED | {"temperature": 0.6}),
    OptionCase("top_p_decay", 0.5, TOP_P_DECAY | {"top_p_decay": 1}),
    OptionCase("top_p_min", 0.8, TOP_P_DECAY),
    OptionCase("top_p_reset_ids", ord("C"), TOP_P_DECAY | {"num_return_sequences": 3}),
    OptionCase("min_p", 0.4, SAMPLED),
    OptionCase("repetition_penalty", 1.8, GREEDY | BIAS_CAPITALS),
    OptionCase("repetition_penalty", 3, BEAMS | {"logit_bias": dict.fromkeys(b"ABCDE", 3)}),
    OptionCase("presence_penalty", 30, GREEDY | BIAS_A_TO_E),
    OptionCase("frequency_penalty", 2, GREEDY | BIAS_A_TO_E),
    OptionCase("prompt_ignore_length", 62, GREEDY | BIAS_A_TO_E | {"frequency_penalty": 3}),
    OptionCase("no_repeat_ngram_size", 2, GREEDY | BIAS_A_TO_E),
    OptionCase("no_repeat_ngram_size", 1, GREEDY | BIAS_CAPITALS),
    OptionCase("no_repeat_ngram_size", 2, BEAMS | BIAS_A_TO_E),
    OptionCase("bad_words", lambda tokens: [chr(tokens[0])], GREEDY | BIAS_CAPITALS),
    OptionCase(
        "bad_words",
        lambda tokens: [bytes([PROMPT[-1], *tokens[:2]]).decode()],
        GREEDY | BIAS_CAPITALS,
    ),
    OptionCase("bad_words", lambda tokens: [bytes(tokens[:2]).decode()], BEAMS | BIAS_CAPITALS),
    OptionCase("logit_bias", lambda tokens: {tokens[1]: -100, 7: 3}, GREEDY),
    OptionCase(
        "embedding_bias", [token % 5 for token in range(VOCAB_SIZE)], GREEDY | BIAS_CAPITALS
    ),
    OptionCase("beam_width", 4, GREEDY),
    OptionCase(
        "beam_width", 5, BEAMS_WITH_EOS | {"stop_token_ids": range(0, 256, 16), "logprobs": 2}
    ),
    OptionCase(
        "beam_width_array", [1, 5, 2, 3], BEAMS | {"beam_width": 1, "num_return_sequences": 1}
    ),
    OptionCase("length_penalty", 2, BEAMS_WITH_EOS),
    OptionCase("length_penalty", -1, BEAMS_WITH_STOPS),
    OptionCase("early_stopping", 1, BEAMS_WITH_STOPS | {"length_penalty": 2}),
    OptionCase("early_stopping", 2, BEAMS_WITH_STOPS | {"length_penalty": 2}),
    OptionCase("beam_search_diversity_rate", 0.8, BEAMS),
    OptionCase(
        "stop", lambda tokens: [bytes(tokens[4:7]).decode(), "never"], GREEDY | BIAS_CAPITALS
    ),
    OptionCase("stop", ["AB", "C"], SAMPLED | BIAS_A_TO_E | {"num_return_sequences": 4}),
    OptionCase("stop_token_ids", lambda tokens: [tokens[3]], GREEDY),
    OptionCase("ignore_eos", True, GREEDY | BIAS_EOS),
    OptionCase("json_schema", json.dumps(JSON_SCHEMA), STRUCTURED),
    OptionCase("json_object", True, STRUCTURED | {"logit_bias": {ord("}"): 8, ord('"'): 6}}),
    OptionCase("regex", "[0-9]{3}-(ab|cd)+é", STRUCTURED),
    OptionCase("choice", ["red", "green", "greenish blue"], STRUCTURED),
    OptionCase("logprobs", 3, GREEDY, lambda reply: get_top_tokens(reply.outputs[0].logprobs)),
    OptionCase("prompt_logprobs", 2, GREEDY, lambda reply: get_top_tokens(reply.prompt_logprobs)),
    OptionCase(
        "logprobs_mode",
        "raw",
        SAMPLED | {"temperature": 0.6, "top_p": 0.8, "presence_penalty": 1},
        lambda reply: round(reply.outputs[0].cumulative_logprob),
    ),
    OptionCase("cache_salt", "other salt", GREEDY, lambda reply: reply.usage.cached_tokens),
]


@cache
def build_configs(checkpoint, case_index):
    """Return the sampling configs without and with the case's field."""
    case = CASES[case_index]
    # A separate salt prevents prefix cache hits, so each case transfers its whole prompt's KV.
    base_config = SamplingConfig(**case.base_options, cache_salt=f"case {case_index}")
    value = case.value
    if callable(value):
        value = value(ReferenceDecoder(checkpoint, PROMPT, base_config).generate_greedy())
    changed_options = base_config.model_dump(exclude_unset=True) | {case.field: value}
    return base_config, SamplingConfig(**changed_options)


@pytest.mark.parametrize("field", SAMPLING_FIELDS)
async def test_field_changes_output_as_specified_in_every_deployment(clusters, checkpoint, field):
    disaggregated = clusters["disaggregated"]
    case_indices = [index for index, case in enumerate(CASES) if case.field == field]
    assert case_indices, f"CASES has no case for {field}"
    for index in case_indices:
        base_config, changed_config = build_configs(checkpoint, index)
        (reply,) = await send_and_verify(disaggregated, (PROMPT, changed_config))
        for deployment in ("aggregated", "colocated"):
            (other_reply,) = await send_and_verify(clusters[deployment], (PROMPT, changed_config))
            assert get_token_ids(other_reply) == get_token_ids(reply), deployment
        if field == "cache_salt":
            await send_request(disaggregated, PROMPT, base_config)
        base_reply = await send_request(disaggregated, PROMPT, base_config)
        get_observable = CASES[index].get_observable
        assert get_observable(base_reply) != get_observable(reply), index


async def test_batching_all_cases_does_not_change_tokens(clusters, checkpoint):
    configs = [build_configs(checkpoint, index)[1] for index in range(len(CASES))]
    expected = [
        get_token_ids(await send_request(clusters["aggregated"], PROMPT, config))
        for config in configs
    ]
    requests = [
        (PROMPT, config.model_copy(update={"cache_salt": f"batch {index % 9}"}))
        for index, config in enumerate(configs)
    ]
    for cluster in clusters.values():
        replies = await send_and_verify(cluster, *requests)
        assert [get_token_ids(reply) for reply in replies] == expected


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.7}, {"top_k": 6, "temperature": 2}, {"top_p": 0.5}, {"min_p": 0.2}],
    ids=lambda options: next(iter(options)),
)
async def test_sampled_frequencies_pass_chi_square_test(clusters, checkpoint, options):
    prompt = PROMPT[:9]
    options = {"max_tokens": 1, "num_return_sequences": 250, "ignore_eos": True, **options}
    counts = Counter()
    for seed in range(4):
        sampling = SamplingConfig(seed=seed, **options)
        reply = await send_request(clusters["disaggregated"], prompt, sampling)
        counts.update(token for (token,) in get_token_ids(reply))
    reference = ReferenceDecoder(checkpoint, prompt, SamplingConfig(**options))
    observed = torch.tensor([counts[token] for token in range(VOCAB_SIZE)])
    expected = reference.compute_sampling_logprobs([]).exp() * counts.total()
    assert not observed[expected == 0].any()
    is_rare = expected < 5
    bins = [*zip(observed[~is_rare], expected[~is_rare], strict=True)]
    if expected[is_rare].any():
        bins.append((observed[is_rare].sum(), expected[is_rare].sum()))
    statistic = sum((count - mean) ** 2 / mean for count, mean in bins)
    assert len(bins) > 2
    p_value = torch.special.gammaincc(torch.tensor((len(bins) - 1) / 2), statistic / 2)
    assert p_value > 0.001


async def test_sampling_noise_differs_between_positions(clusters):
    uniform = SamplingConfig(max_tokens=60, temperature=1e6, seed=0, ignore_eos=True)
    (tokens,) = get_token_ids(await send_request(clusters["disaggregated"], PROMPT, uniform))
    assert len(set(tokens)) > 45


@pytest.mark.parametrize(
    "options", [SAMPLED | {"num_return_sequences": 6}, BEAMS], ids=["n", "beams"]
)
async def test_choices_and_beams_share_one_prefill_and_one_transfer(clusters, options):
    cluster = clusters["disaggregated"]
    ctx, gen = cluster.ctx[0].runtime, cluster.gen[0].runtime

    def read_counters():
        return (
            gen.transceiver.bytes_received,
            ctx.engine.num_prefilled_tokens,
            gen.engine.num_prefilled_tokens,
        )

    async def measure_counter_deltas(sampling):
        initial_counters = read_counters()
        await send_and_verify(cluster, (PROMPT, sampling))
        return [end - start for end, start in zip(read_counters(), initial_counters, strict=True)]

    baseline = await measure_counter_deltas(make_greedy_config(2, cache_salt=f"one {options}"))
    assert baseline[0] > 0
    assert baseline[1:] == [len(PROMPT) - 1, 0]
    sampling = SamplingConfig(**options, cache_salt=f"many {options}")
    assert await measure_counter_deltas(sampling) == baseline


@pytest.mark.parametrize("length", [1, 2, 17, 200])
@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"max_tokens": 0, "num_return_sequences": 3},
        {"max_tokens": 0, "beam_width": 2},
        {"max_tokens": 1},
        {"max_tokens": 3, "num_return_sequences": 3, "seed": 2, "logprobs": 0},
        {"max_tokens": 3, "beam_width": 2},
    ],
    ids=lambda options: "-".join(map(str, [*options, options["max_tokens"]])),
)
async def test_prompt_logprobs_cover_cached_prompt(cluster, length, options):
    prompt = make_random_prompt(length)
    await send_request(cluster, prompt, make_greedy_config(1))
    sampling = SamplingConfig(**options, prompt_logprobs=length % 3, ignore_eos=True)
    await send_and_verify(cluster, (prompt, sampling))


@pytest.mark.parametrize("options", [{}, {"beam_width": 3}], ids=["greedy", "beams"])
async def test_zero_max_tokens_generates_no_token(cluster, options):
    lengths = (1, 5, cluster.router.dispatcher.max_model_len)
    sampling = make_greedy_config(0, **options)
    await send_and_verify(cluster, *((make_random_prompt(length), sampling) for length in lengths))


async def test_beam_search_supports_grammars_and_stop_strings(clusters, checkpoint):
    options = {"max_tokens": 12, "beam_width": 4, "num_return_sequences": 3}
    grammar_config = SamplingConfig(**options, regex="[A-C]{2,4}!")
    stop_string_config = SamplingConfig(**options, stop=["/e", "a", "t"], length_penalty=0)
    for sampling in (grammar_config, stop_string_config):
        replies = [await send_request(cluster, PROMPT, sampling) for cluster in clusters.values()]
        assert get_token_ids(replies[0]) == get_token_ids(replies[1]) == get_token_ids(replies[2])
        assert len({tuple(tokens) for tokens in get_token_ids(replies[0])}) == 3
        reference = ReferenceDecoder(checkpoint, PROMPT, sampling)
        for output in replies[0].outputs:
            reference.verify_tokens(output)
            reference.verify_text_and_finish_reason(output)
        assert any(output.finish_reason == "stop" for output in replies[0].outputs)

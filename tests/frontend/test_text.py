"""Detokenization and stop conditions, independent of token and read boundaries."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton import SamplingConfig
from kvbaton.models.tokenizer import load_tokenizer
from kvbaton.router.dispatch.token_stream import ChoiceState
from kvbaton.router.text.choice_processor import ChoiceProcessor
from kvbaton.router.text.detokenizer import Detokenizer, decode_tokens
from kvbaton.router.text.stop_strings import StopChecker, StopStrings
from kvbaton.router.text.vocabulary import Vocabulary
from support.checkpoints import EOS_ID, VOCAB_SIZE, get_tiny_checkpoint

hypothesis_settings = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(get_tiny_checkpoint())


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer, VOCAB_SIZE + 4, [EOS_ID])


@hypothesis_settings
@given(st.lists(st.integers(0, VOCAB_SIZE + 3) | st.sampled_from("é世🙂".encode()), max_size=12))
def test_detokenizer_matches_tokenizer_decode(tokenizer, vocabulary, token_ids):
    assert decode_tokens(vocabulary, token_ids) == tokenizer.decode(token_ids)


@hypothesis_settings
@given(
    text=st.text("eta é", max_size=16),
    stops=st.lists(st.text("eta é", min_size=1, max_size=4), min_size=1, max_size=3),
    tokens_per_read=st.integers(1, 5),
)
def test_output_ends_at_first_stop_string_for_any_read_size(
    tokenizer, vocabulary, text, stops, tokens_per_read
):
    token_ids = tokenizer.encode(text).ids
    expected = (text, token_ids, "length")
    for num_tokens in range(len(token_ids), 0, -1):
        prefix = tokenizer.decode(token_ids[:num_tokens])
        if starts := [prefix.index(stop) for stop in stops if stop in prefix]:
            expected = (prefix[: min(starts)], token_ids[:num_tokens], "stop")
    detokenizer = Detokenizer(vocabulary, starts_text=False)
    stop_checker = StopChecker(StopStrings(stops))
    processor = ChoiceProcessor(detokenizer, None, stop_checker, (), return_logprobs=False)
    choice = ChoiceState(0, token_ids, finish_reason="length")
    outputs = [processor.process_tokens(choice, tokens_per_read)]
    while not outputs[-1].finish_reason:
        outputs.append(processor.process_tokens(choice, tokens_per_read))
    output_text = "".join(delta for output in outputs for delta in output.deltas)
    output_token_ids = [token_id for output in outputs for token_id in output.token_ids]
    assert (output_text, output_token_ids, outputs[-1].finish_reason) == expected
    if outputs[-1].finish_reason == "stop":
        assert outputs[-1].stop_string in stops
        assert text.startswith(output_text + outputs[-1].stop_string)
    else:
        assert outputs[-1].stop_string is None


def test_stop_checker_buffers_only_stop_string_prefixes():
    checker = StopChecker(StopStrings(["END"]))
    assert [checker.feed(text) for text in ("xE", "N", "y", "E")] == ["x", "", "ENy", ""]


@pytest.mark.parametrize("tokens_per_step", [1, 100])
@pytest.mark.parametrize(
    ("script", "options", "text", "num_tokens", "finish_reason"),
    [
        ([EOS_ID, *b"XY"], {}, "", 1, "stop"),
        (b"XY", {"stop_token_ids": [88]}, "", 1, "stop"),
        (b"XY", {"stop": ["X"]}, "", 1, "stop"),
        (b"XYZ", {"stop": ["XY"]}, "", 2, "stop"),
        (b"AXYZ", {"stop": ["XY"], "max_tokens": 4}, "A", 3, "stop"),
        (b"AXY", {"stop": ["XY"], "max_tokens": 2}, "AX", 2, "length"),
        (b"XYZ", {"max_tokens": 1}, "X", 1, "length"),
        ("é!".encode(), {"max_tokens": 2}, "é", 2, "length"),
        ("é!".encode(), {"max_tokens": 1}, "\ufffd", 1, "length"),
        ([EOS_ID, 88], {"ignore_eos": True, "max_tokens": 2}, "X", 2, "length"),
    ],
)
async def test_stop_conditions_apply_from_first_token(
    frontend, tokens_per_step, script, options, text, num_tokens, finish_reason
):
    frontend.dispatcher.script, frontend.dispatcher.tokens_per_step = list(script), tokens_per_step
    sampling = SamplingConfig(logprobs=0, **options)
    reply = await frontend.client.generate([88], sampling)
    parts = [part async for part in frontend.client.stream([88], sampling)]
    output = reply.outputs[0]
    assert (output.text, output.token_ids, output.finish_reason) == (
        text,
        [*script[:num_tokens]],
        finish_reason,
    )
    assert len(output.logprobs) == reply.usage.completion_tokens == num_tokens
    assert output.cumulative_logprob == -sum(script[:num_tokens]) / 4
    assert ("".join(part.text for part in parts), parts[-1].usage) == (text, reply.usage)
    events = await frontend.stream_events(prompt=[88], **options)
    assert "".join(event["choices"][0]["text"] for event in events) == text
    assert not frontend.dispatcher.open_streams


async def test_stop_string_cancels_choice_in_dispatcher(frontend):
    frontend.dispatcher.script = list(b"XYZ")
    await frontend.send_request(prompt="X", stop="Y", n=2)
    assert frontend.dispatcher.stopped_choices == [0, 1]

"""The order of output deltas, and how they are merged and flattened."""

import pytest

from kvbaton import Chat, SamplingConfig
from kvbaton.core.reply import ToolCall
from kvbaton.core.settings.frontend import FrontendSettings
from kvbaton.models.tokenizer import load_tokenizer
from kvbaton.router.dispatch.token_stream import ChoiceState
from kvbaton.router.frontend.input_processor import InputProcessor
from kvbaton.router.text.choice_processor import ChoiceProcessor
from kvbaton.router.text.detokenizer import Detokenizer
from kvbaton.router.text.output import ChoiceOutput, ReasoningDelta, merge_choice_outputs
from support.chat_formats import PADDED_VOCAB_SIZE

CHAT = Chat(messages=[{"role": "user", "content": "Hi"}], tools=[{"function": {"name": "now"}}])
CALL = '<tool_call>{"name": "now", "arguments": {"a": 1}}</tool_call>'


@pytest.mark.parametrize("tokens_per_read", [1, 7, 1000])
def test_deltas_keep_generation_order_for_any_read_size(chat_checkpoints, tokens_per_read):
    model_directory = chat_checkpoints["qwen"]
    tokenizer = load_tokenizer(model_directory)
    inputs = InputProcessor(FrontendSettings(), model_directory, tokenizer, PADDED_VOCAB_SIZE)
    (processed_input,) = inputs.process_prompts([CHAT], SamplingConfig(), 2048, None)
    detokenizer = Detokenizer(inputs.vocabulary, starts_text=True)
    parser = processed_input.create_parser()
    processor = ChoiceProcessor(detokenizer, parser, None, (), return_logprobs=False)
    token_ids = tokenizer.encode(f"<think>So.</think>Before{CALL}{CALL}After").ids
    choice = ChoiceState(0, token_ids, finish_reason="stop")

    outputs = [processor.process_tokens(choice, tokens_per_read)]
    while not outputs[-1].finish_reason:
        outputs.append(processor.process_tokens(choice, tokens_per_read))

    reasoning, before, *calls, after = merge_choice_outputs(outputs).deltas
    assert (reasoning, before, after) == (ReasoningDelta("So."), "Before", "After")
    assert [(call.index, call.name, call.arguments) for call in calls] == [
        (index, "now", '{"a": 1}') for index in range(2)
    ]


def test_flatten_deltas_joins_tool_call_that_reasoning_interrupts():
    deltas = ["a", ToolCall(0, "id", "now", "{"), ReasoningDelta("So."), ToolCall(0, arguments="}")]
    output = ChoiceOutput(0, [*deltas, "b"], token_ids=[], weight_versions=[])
    assert output.flatten_deltas() == ("ab", "So.", (ToolCall(0, "id", "now", "{}"),))

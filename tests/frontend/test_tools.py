"""Output parsers and grammars for each chat format's reasoning and tool calls."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from kvbaton import Chat
from support.chat_formats import PADDED_VOCAB_SIZE
from support.checkpoints import EOS_ID
from support.frontend import MODEL_NAME, start_frontend

MESSAGES = [{"role": "user", "content": "Hi"}]
CITY_SCHEMA = {
    "properties": {"city": {"$ref": "#/$defs/name"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"name": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY_SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
ARGS = r'{"city": "Zürich \"}{\\"}'
WEATHER, NOW = ("weather", ARGS), ("now", "{}")
NAMED_TOOL_CHOICE = {"type": "function", "function": {"name": "now"}}


def format_qwen_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def format_llama_call(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def format_harmony_call(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


QWEN_NOW, QWEN_WEATHER = format_qwen_call(*NOW), format_qwen_call(*WEATHER)
LLAMA_NOW, LLAMA_WEATHER = format_llama_call(*NOW), format_llama_call(*WEATHER)
HARMONY_NOW, HARMONY_WEATHER = format_harmony_call(*NOW), format_harmony_call(*WEATHER)
LLAMA_UNKNOWN = format_llama_call("other", "{}")
THINK = "<think>\nSo.\n\nYes.\n</think>\n\n"
ANALYSIS = "<|channel|>analysis<|message|>So.\n\nYes.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
REASONING = "So.\n\nYes."

# (chat format, generated text, expected reasoning, expected content, expected tool calls)
PARSER_CASES = [
    ("qwen", "\nJust <think> text\n", "", "\nJust <think> text\n", []),
    ("qwen", THINK + "Hi\n", REASONING, "Hi\n", []),
    ("qwen", "<think>\nUnfinished", "Unfinished", "", []),
    (
        "qwen",
        THINK + "Wait.\n" + QWEN_WEATHER + "\n" + QWEN_NOW,
        REASONING,
        "Wait.",
        [WEATHER, NOW],
    ),
    (
        "qwen",
        '<tool_call>{"arguments": {"a": [1]}, "name": "now"}',
        "",
        "",
        [("now", '{"a": [1]}')],
    ),
    ("qwen", '<tool_call>{"name": "now"}</tool_call>', "", "", [NOW]),
    ("qwen", "<tool_call>no JSON</tool_call>", "", "no JSON", []),
    ("qwen", '<tool_call>{"name": "wea', "", '{"name": "wea', []),
    ("llama", LLAMA_WEATHER, "", "", [WEATHER]),
    ("llama", f"<|python_tag|>{LLAMA_NOW}; {LLAMA_WEATHER}", "", "", [NOW, WEATHER]),
    ("llama", LLAMA_UNKNOWN + " then", "", LLAMA_UNKNOWN + " then", []),
    ("llama", "Use " + LLAMA_NOW, "", "Use " + LLAMA_NOW, []),
    ("harmony", ANALYSIS + FINAL + "Hi<|return|>", REASONING, "Hi", []),
    ("harmony", ANALYSIS + HARMONY_WEATHER + "<|call|>", REASONING, "", [WEATHER]),
    ("harmony", " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", "", "", [NOW]),
    ("harmony", "<|channel|>analysis to=python<|message|>1+1<|call|>", "1+1", "", []),
    (
        "harmony",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + HARMONY_NOW,
        "",
        "Wait.",
        [NOW],
    ),
    ("harmony", "No header", "", "No header", []),
]


@pytest.mark.parametrize(
    ("chat_format", "generated_text", "reasoning", "content", "calls"), PARSER_CASES
)
async def test_parsed_output_is_identical_on_all_interfaces(
    chat_checkpoints, chat_format, generated_text, reasoning, content, calls
):
    expected = (reasoning, content, calls, "tool_calls" if calls else "stop")
    async with (
        start_frontend(chat_checkpoints[chat_format]) as frontend,
        frontend.create_openai_client() as openai_client,
    ):
        frontend.dispatcher.max_model_len = 2048
        frontend.set_scripted_output(generated_text)
        request = {"model": MODEL_NAME, "messages": MESSAGES, "tools": TOOLS}
        async with openai_client.chat.completions.stream(**request) as stream:
            streamed = await stream.get_final_completion()
        frontend.dispatcher.tokens_per_step = 1000
        for reply in (streamed, await openai_client.chat.completions.create(**request)):
            message = reply.choices[0].message
            tool_calls = message.tool_calls or ()
            assert expected == (
                getattr(message, "reasoning_content", ""),
                message.content or "",
                [(call.function.name, call.function.arguments) for call in tool_calls],
                reply.choices[0].finish_reason,
            )
            assert len({call.id for call in tool_calls}) == len(calls)
            if len(calls) < 2:  # The returned message is valid as history.
                await openai_client.chat.completions.create(
                    **request | {"messages": [*MESSAGES, message]}
                )
        frontend.dispatcher.tokens_per_step = 3
        output = (await frontend.client.generate(Chat(messages=MESSAGES, tools=TOOLS))).outputs[0]
    parsed_calls = [(call.name, call.arguments) for call in output.tool_calls]
    assert (output.reasoning, output.text, parsed_calls, output.finish_reason) == expected


async def test_arguments_stream_before_call_is_complete(chat_checkpoints):
    async with start_frontend(chat_checkpoints["qwen"]) as frontend:
        frontend.dispatcher.max_model_len = 2048
        frontend.set_scripted_output('<tool_call>\n{"name": "weather", "arguments": {"city": "Z')
        frontend.dispatcher.script.pop()
        arguments = ""
        async with frontend.client.stream(
            Chat(messages=MESSAGES, tools=TOOLS), timeout_s=20
        ) as stream:
            while arguments != '{"city": "Z':
                part = await anext(stream)
                arguments += "".join(call.arguments for call in part.outputs[0].tool_calls)
        assert part.outputs[0].finish_reason is None


async def test_prompt_ending_in_think_tag_starts_in_reasoning(chat_checkpoints):
    async with start_frontend(chat_checkpoints["qwen"]) as frontend:
        frontend.set_scripted_output("So. END\n</think>\n\nHi END more")
        options = {"chat_template_kwargs": {"enable_thinking": True}, "stop": " END"}
        reply = await frontend.send_request(messages=MESSAGES, **options)
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("So. END", "Hi")


async def test_tool_choice_none_omits_tools_and_disables_call_parsing(chat_checkpoints):
    async with start_frontend(chat_checkpoints["qwen"]) as frontend:
        frontend.set_scripted_output(QWEN_NOW)
        await frontend.send_request(messages=MESSAGES)
        reply = await frontend.send_request(messages=MESSAGES, tools=TOOLS, tool_choice="none")
    assert frontend.last_request.prompt == frontend.dispatcher.requests[0].prompt
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": QWEN_NOW}


REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
ONLY_NOW = {"tools": TOOLS, "tool_choice": NAMED_TOOL_CHOICE}
SINGLE_CALL = {"tools": TOOLS, "parallel_tool_calls": False}
JSON_OBJECT = {"response_format": {"type": "json_object"}}
JSON_SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY_SCHEMA}}
}
TWO_CALLS = QWEN_NOW + "\n" + QWEN_WEATHER

# (chat format, request options, accepted outputs, rejected outputs)
GRAMMAR_CASES = [
    (
        "qwen",
        REQUIRED,
        [THINK + QWEN_WEATHER, TWO_CALLS],
        ["Hi", "", format_qwen_call("weather", "{}")],
    ),
    ("qwen", ONLY_NOW, [QWEN_NOW], [QWEN_WEATHER, QWEN_NOW + "\n" + QWEN_NOW]),
    ("qwen", SINGLE_CALL, ["Hi", THINK + "Wait.\n" + QWEN_NOW], [TWO_CALLS]),
    ("qwen", JSON_SCHEMA, [ARGS, THINK + ARGS], ["{}", "Hi", " " + ARGS]),
    ("qwen", JSON_SCHEMA | {"reasoning_effort": "none"}, [ARGS], [THINK + ARGS]),
    ("qwen", JSON_OBJECT | {"tools": TOOLS}, ["{}", QWEN_NOW], ["Hi", "[]"]),
    ("qwen", {"regex": r"^\d+/é\n?$"}, ["12/é", THINK + "1/é\n"], ["12", "/é"]),
    ("qwen", {"choice": ["a", "ab", '"\\\x7f🙂\n']}, ["a", "ab", '"\\\x7f🙂\n'], ["b", "aa"]),
    (
        "llama",
        REQUIRED,
        [LLAMA_WEATHER, "<|python_tag|>" + LLAMA_NOW],
        ["Hi", format_llama_call("x", "{}")],
    ),
    ("llama", SINGLE_CALL, ["Hi {", LLAMA_NOW], [LLAMA_NOW + ";" + LLAMA_NOW]),
    ("llama", JSON_SCHEMA | {"tools": TOOLS}, [ARGS, "<|python_tag|>" + LLAMA_NOW], [LLAMA_NOW]),
    ("harmony", ONLY_NOW, [HARMONY_NOW, ANALYSIS + HARMONY_NOW], [FINAL + "Hi"]),
    (
        "harmony",
        SINGLE_CALL,
        [FINAL + "Hi", HARMONY_WEATHER],
        [format_harmony_call("weather", "{}")],
    ),
    ("harmony", JSON_SCHEMA, [ANALYSIS + FINAL + ARGS], [ARGS, FINAL + "Hi"]),
]


@pytest.mark.parametrize(("chat_format", "options", "accepted", "rejected"), GRAMMAR_CASES)
async def test_grammar_accepts_only_outputs_allowed_by_options(
    chat_checkpoints, chat_format, options, accepted, rejected
):
    async with start_frontend(chat_checkpoints[chat_format]) as frontend:
        frontend.dispatcher.max_model_len = 2048
        await frontend.send_request(messages=MESSAGES, **options)
    tokenizer = LLTokenizer(
        frontend.tokenizer.to_str(), n_vocab=PADDED_VOCAB_SIZE, eos_token=EOS_ID
    )

    def is_accepted(text):
        matcher = LLMatcher(tokenizer, frontend.last_request.grammar, log_level=0)
        frontend.set_scripted_output(text)
        return matcher.consume_tokens(frontend.dispatcher.script[:-1]) and matcher.is_accepting()

    assert [text for text in accepted + rejected if is_accepted(text)] == accepted


async def test_unsupported_schema_keyword_is_rejected_only_for_strict_tool(chat_checkpoints):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    lenient, strict = (
        {"name": "f", "parameters": schema, "strict": flag} for flag in (False, True)
    )
    async with start_frontend(chat_checkpoints["qwen"]) as frontend:
        await frontend.send_request(
            messages=MESSAGES, tools=[{"function": lenient}], tool_choice="required"
        )
        error = await frontend.send_invalid_request(messages=MESSAGES, tools=[{"function": strict}])
    assert error["param"] == "tools"
    assert error["message"].endswith(json.dumps(["uniqueItems"]))


@pytest.mark.parametrize(
    ("extra", "field"), [(JSON_OBJECT, "response_format"), ({"ignore_eos": True}, "ignore_eos")]
)
async def test_required_tool_call_conflicts_with_other_constraints(chat_checkpoints, extra, field):
    async with start_frontend(chat_checkpoints["qwen"]) as frontend:
        frontend.dispatcher.max_model_len = 2048
        error = await frontend.send_invalid_request(messages=MESSAGES, **REQUIRED, **extra)
    assert error["param"] == field

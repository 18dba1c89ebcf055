"""Chat template rendering compared with transformers, and /v1/chat/completions."""

import json

import openai
import pytest
from tokenizers import Tokenizer

from kvbaton import Chat
from kvbaton.core.errors import CheckpointError, InvalidRequestError
from kvbaton.models.hub import resolve_model
from support.checkpoints import BOS_ID, SMOLLM, copy_checkpoint, get_tiny_checkpoint
from support.frontend import MODEL_NAME, start_frontend

MESSAGES = [{"role": "user", "content": "Hi"}]
TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "é <b>", "parameters": {"z": 1, "a": 2}},
}


def make_tool_history(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "system", "content": " Be brief. "},
        {"role": "user", "content": "Grüße <b>"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "c1"},
    ]


def apply_reference_template(model_directory, messages, **options):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    is_hub_snapshot = model_directory.parent.name == "snapshots"
    tokenizer_class = AutoTokenizer if is_hub_snapshot else PreTrainedTokenizerFast
    return tokenizer_class.from_pretrained(model_directory).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


@pytest.mark.parametrize(
    ("chat_format", "options", "variables"),
    [
        ("qwen", {}, {}),
        ("qwen", {"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        ("qwen", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("llama", {}, {}),
        ("harmony", {"reasoning_effort": "high"}, {"reasoning_effort": "high"}),
    ],
)
async def test_prompt_token_ids_match_transformers(
    chat_checkpoints, chat_format, options, variables
):
    expected = apply_reference_template(
        chat_checkpoints[chat_format], make_tool_history({"x": "é"}), tools=[TOOL], **variables
    )
    chat = {"messages": make_tool_history(json.dumps({"x": "é"})), "tools": [TOOL], **options}
    async with start_frontend(chat_checkpoints[chat_format]) as frontend:
        frontend.dispatcher.max_model_len = 2048
        await frontend.send_request(**chat)
        await frontend.client.generate(Chat.parse(chat))
    assert [request.prompt for request in frontend.dispatcher.requests] == [expected, expected]


async def test_real_tokenizer_and_template_match_transformers():
    model_directory, text = resolve_model(SMOLLM, weights=False), " Grüße, 世界 🙂 n't .\n\n"
    async with start_frontend(model_directory) as frontend:
        frontend.dispatcher.script = [*frontend.tokenizer.encode(text).ids, 2]
        reply = await frontend.client.generate(MESSAGES)
    assert reply.prompt_token_ids == apply_reference_template(model_directory, MESSAGES)
    assert reply.text == text


async def test_chat_completion_matches_openai_schema(frontend, openai_client):
    reply = await openai_client.chat.completions.create(
        model=MODEL_NAME,
        messages=MESSAGES,
        n=2,
        logprobs=True,
        top_logprobs=2,
        max_completion_tokens=3,
    )
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == [("Hel", "length")] * 2
    first, *rest = reply.choices[1].logprobs.content
    assert (first.token, first.bytes, first.logprob, len(rest)) == ("H", [72], -18, 2)
    assert [(top.token, top.logprob) for top in first.top_logprobs] == [("A", -0.5), ("B", -1.5)]


async def test_chat_chunks_match_openai_schema_and_only_first_has_role(frontend):
    events = await frontend.stream_events(messages=MESSAGES, logprobs=True, return_token_ids=True)
    chunks = map(openai.types.chat.ChatCompletionChunk.model_validate, events)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta.content for delta in deltas) == "Hello"
    prompts = [event["prompt_token_ids"] for event in events if "prompt_token_ids" in event]
    assert prompts == [frontend.last_request.prompt]


async def test_content_parts_are_joined_in_order(frontend):
    def make_parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    for content in ("X", make_parts("X"), "X\nY", make_parts("X", "Y")):
        await frontend.send_request(messages=[{"role": "user", "content": content}])
    prompts = [request.prompt for request in frontend.dispatcher.requests]
    one_line, one_part, two_lines, two_parts = prompts
    assert one_line == one_part != two_lines == two_parts


async def test_developer_role_falls_back_to_system_role(frontend):
    for role in ("developer", "system"):
        await frontend.send_request(messages=[{"role": role, "content": "X"}])
    assert frontend.dispatcher.requests[0].prompt == frontend.dispatcher.requests[1].prompt


@pytest.mark.parametrize("chat_format", ["llama", "sentencepiece"])
async def test_bos_is_added_once_except_to_token_id_prompts(chat_checkpoints, chat_format):
    async with start_frontend(chat_checkpoints[chat_format]) as frontend:
        for prompt in (MESSAGES, "Hi", frontend.tokenizer.id_to_token(BOS_ID) + "Hi"):
            token_ids = (await frontend.client.generate(prompt)).prompt_token_ids
            assert (token_ids[0], token_ids.count(BOS_ID)) == (BOS_ID, 1)
        for token_ids in ([72], [BOS_ID, BOS_ID, 72]):
            assert (await frontend.client.generate(token_ids)).prompt_token_ids == token_ids


async def test_sentencepiece_prefix_space_is_stripped_only_at_text_start(chat_checkpoints):
    async with start_frontend(chat_checkpoints["sentencepiece"]) as frontend:
        frontend.set_scripted_output("a bé")
        assert (await frontend.client.generate("b")).text == " a bé"
        assert (await frontend.client.generate(MESSAGES)).text == "a bé"
        assert (await frontend.client.generate([BOS_ID])).text == "a bé"
        choice = (await frontend.send_request(prompt="b a", echo=True, logprobs=0))["choices"][0]
        assert choice["text"] == "b a a bé"
        assert choice["logprobs"]["text_offset"] == [0, 0, 1, 3, 5, 7, 7, 8]


@pytest.mark.parametrize(
    ("chat_format", "chat", "expected_error"),
    [
        ("llama", {"messages": [{"role": "tool", "content": "3"}]}, "a result needs a call"),
        ("llama", {"messages": make_tool_history("{oops")}, "arguments: is not valid JSON"),
        ("llama", {"messages": MESSAGES, "reasoning_effort": "low"}, "reasoning_effort"),
        ("qwen", {"messages": MESSAGES, "chat_template_kwargs": {"messages": []}}, "no option"),
        ("harmony", {"messages": [*MESSAGES, {"role": "system", "content": "Late"}]}, "messages.1"),
        ("harmony", {"messages": MESSAGES, "reasoning_effort": "none"}, "reasoning_effort"),
        ("sentencepiece", {"messages": MESSAGES, "tools": [TOOL]}, "tools: require a model"),
        ("sentencepiece", {"messages": make_tool_history("{}")}, "does not support tool_calls"),
    ],
)
async def test_chat_unsupported_by_template_is_rejected(
    chat_checkpoints, chat_format, chat, expected_error
):
    async with start_frontend(chat_checkpoints[chat_format]) as frontend:
        assert expected_error in (await frontend.send_invalid_request(**chat))["message"]


async def test_model_without_template_serves_text_and_rejects_chat(tmp_path):
    model_directory = copy_checkpoint(get_tiny_checkpoint(), tmp_path)
    (model_directory / "tokenizer_config.json").unlink()
    async with start_frontend(model_directory) as frontend:
        assert not (await frontend.client.model_info()).has_chat_template
        assert (await frontend.client.generate("Hi")).text == "Hello"
        with pytest.raises(InvalidRequestError, match="no chat template"):
            await frontend.client.generate(MESSAGES)


async def test_invalid_template_or_tokenizer_fails_at_startup(tmp_path):
    bad_template, bad_tokenizer = (
        copy_checkpoint(get_tiny_checkpoint(), tmp_path) for _ in range(2)
    )
    (bad_template / "chat_template.jinja").write_text("{% for %}")
    tokenizer = Tokenizer.from_file(str(bad_tokenizer / "tokenizer.json"))
    tokenizer.decoder = None
    tokenizer.save(str(bad_tokenizer / "tokenizer.json"))
    for model_directory, expected_error in (
        (bad_template, "chat template"),
        (bad_tokenizer, "tokenizer"),
    ):
        with pytest.raises(CheckpointError, match=expected_error):
            async with start_frontend(model_directory):
                pass

"""Tiny checkpoints with the added tokens and chat templates of Qwen, Llama 3 and gpt-oss."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, processors

from support.checkpoints import copy_checkpoint, get_tiny_checkpoint

PADDED_VOCAB_SIZE = 336

_QWEN_TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>
{% elif enable_thinking %}<think>
{% endif %}
"""
_LLAMA_TEMPLATE = """
{{- bos_token }}{% if tools is not none %}ipython {{ tools | tojson(indent=1) }}{% endif %}
{% for m in messages %}
  {% generation %}[{{ m.role }}] {{ m.content | trim }}{% endgeneration %}
  {% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}
  {% if m.role == 'tool' and loop.first %}{{ raise_exception('a result needs a call') }}{% endif %}
{% endfor %}[assistant]
"""
_HARMONY_TEMPLATE = """
{{- '<|start|>system<|message|>' + strftime_now('%Y')[:2] + reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}
{%- for m in messages if m.role not in ('system', 'developer') or m == messages[0] %}
{{- '<|end|><|start|>' + m.role + '<|channel|>' + m.thinking | default('') + '<|message|>' }}
{{- m.content }}{{ m.tool_calls[0].function.arguments | tojson if 'tool_calls' in m }}
{%- endfor %}<|end|><|start|>assistant"""
_HARMONY_TOKEN_NAMES = ("start", "channel", "constrain", "message", "end", "return", "call")
# (template, special tokens, non-special added tokens)
_FORMATS = {
    "qwen": (_QWEN_TEMPLATE, [], ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "llama": (_LLAMA_TEMPLATE, ["<|python_tag|>"], []),
    "harmony": (_HARMONY_TEMPLATE, [f"<|{name}|>" for name in _HARMONY_TOKEN_NAMES], []),
}


def create_chat_checkpoint(chat_format, parent_directory):
    template, special_tokens, added_tokens = _FORMATS[chat_format]
    tokenizer = Tokenizer.from_file(str(get_tiny_checkpoint() / "tokenizer.json"))
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.add_tokens(added_tokens)
    if chat_format == "llama":
        _add_bos(tokenizer, "<|im_start|>")
    model_directory = copy_checkpoint(
        get_tiny_checkpoint(vocab_size=PADDED_VOCAB_SIZE), parent_directory
    )
    tokenizer.save(str(model_directory / "tokenizer.json"))
    (model_directory / "chat_template.jinja").write_text(template)
    return model_directory


def create_sentencepiece_checkpoint(parent_directory):
    """A Llama 2 style tokenizer, with a prefix space, a BOS token and byte fallback."""
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = [*byte_pieces, "<unk>", "<s>", "</s>", *"▁ab", "▁a", "▁b"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    _add_bos(tokenizer, "<s>")
    model_directory = copy_checkpoint(get_tiny_checkpoint(), parent_directory)
    tokenizer.save(str(model_directory / "tokenizer.json"))
    tokenizer_config = {
        "bos_token": {"content": "<s>"},
        "chat_template": "{{ bos_token + messages[0].content }}",
    }
    (model_directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return model_directory


def _add_bos(tokenizer, bos):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )

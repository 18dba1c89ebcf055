"""Tiny checkpoints with seeded random weights, written once in each test process."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Ids 0 to 255 are bytes, so every multi-byte character is split across tokens.
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
BOS_ID, EOS_ID = 257, 258
VOCAB_SIZE = 320
WINDOW_TOKENS = 24
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_BASE_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "dtype": "float32",
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
}
_GPT_OSS_CONFIG = {
    "model_type": "gpt_oss",
    "head_dim": 16,
    "sliding_window": WINDOW_TOKENS,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}
CHECKPOINT_PRESETS = {
    "llama": {"model_type": "llama"},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW_TOKENS},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": _GPT_OSS_CONFIG,
    "gpt_oss_mxfp4": _GPT_OSS_CONFIG | {"quantization_config": {"quant_method": "mxfp4"}},
}


def get_tiny_checkpoint(preset="llama", seed=0, **config_overrides) -> Path:
    """The directory is shared between tests. To modify its files, use `copy_checkpoint`."""
    config = _BASE_CONFIG | CHECKPOINT_PRESETS[preset] | config_overrides
    return _write_checkpoint(json.dumps(config, sort_keys=True), seed)


def copy_checkpoint(directory, parent) -> Path:
    """Copy the checkpoint in `directory` to a new subdirectory of `parent`."""
    return Path(shutil.copytree(directory, tempfile.mkdtemp(dir=parent), dirs_exist_ok=True))


@cache
def _write_checkpoint(config_json, seed):
    directory = Path(tempfile.mkdtemp(prefix="kvbaton-tiny-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    (directory / "config.json").write_text(config_json)
    config = json.loads(config_json)
    tensors = dict(_WeightGenerator(config, seed).generate_model())
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    _write_tokenizer(directory, config["vocab_size"])
    return directory


def _write_tokenizer(directory, vocab_size):
    """A printable ASCII character's id is its code. Two-letter merges follow the special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    remapped = iter(character for character in alphabet if ord(character) > 255)
    tokens = [chr(byte) if chr(byte) in alphabet else next(remapped) for byte in range(256)]
    tokens += SPECIAL_TOKENS
    letters = "etaoinshrdlucmfwypvbgkqjxz"
    merges = [(first, second) for first in "Ġ" + letters for second in letters]
    merges = merges[: max(0, min(vocab_size, VOCAB_SIZE) - len(tokens))]
    tokens += ["".join(pair) for pair in merges]
    tokens += [f"Ġw{token_id}" for token_id in range(len(tokens), vocab_size)]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokens[BOS_ID],
        "eos_token": tokens[EOS_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


class _WeightGenerator:
    """Yields (name, tensor) pairs.

    Attention outputs are larger than the embedding, so each token depends on the whole context.
    """

    def __init__(self, config, seed):
        self.config = config
        self.model_type = config["model_type"]
        self.hidden_size = config["hidden_size"]
        self.rng = np.random.default_rng(seed)

    def generate_model(self):
        shape = (self.config["vocab_size"], self.hidden_size)
        yield from self._generate_linear("model.embed_tokens", *shape, gain=2.0)
        for layer in range(self.config["num_hidden_layers"]):
            for name, tensor in (*self._generate_attention(), *self._generate_feed_forward(layer)):
                yield f"model.layers.{layer}.{name}", tensor
        yield "model.norm.weight", self._sample_norm_weight(self.hidden_size)
        if not self.config["tie_word_embeddings"]:
            yield from self._generate_linear("lm_head", *shape, gain=2.0)

    def _generate_attention(self):
        config, hidden_size = self.config, self.hidden_size
        num_heads, num_kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        head_dim = config.get("head_dim") or hidden_size // num_heads
        query_size, kv_size = num_heads * head_dim, num_kv_heads * head_dim
        bias = config.get("attention_bias", self.model_type == "gpt_oss")
        qkv_bias = bias or self.model_type == "qwen2"
        yield "input_layernorm.weight", self._sample_norm_weight(hidden_size)
        yield "post_attention_layernorm.weight", self._sample_norm_weight(hidden_size)
        for name, size, gain in (("q", query_size, 1.5), ("k", kv_size, 1.5), ("v", kv_size, 1.0)):
            prefix = f"self_attn.{name}_proj"
            yield from self._generate_linear(prefix, size, hidden_size, gain, qkv_bias)
        yield from self._generate_linear("self_attn.o_proj", hidden_size, query_size, bias=bias)
        if self.model_type.startswith("qwen3"):
            yield "self_attn.q_norm.weight", 1.5 * self._sample_norm_weight(head_dim)
            yield "self_attn.k_norm.weight", 1.5 * self._sample_norm_weight(head_dim)
        if self.model_type == "gpt_oss":
            yield "self_attn.sinks", self._sample_normal(num_heads, std=2.0)

    def _generate_feed_forward(self, layer):
        config, hidden_size = self.config, self.hidden_size
        size = config["intermediate_size"]
        num_experts = config.get("num_local_experts") or config.get("num_experts")
        if not num_experts or layer in config.get("mlp_only_layers", ()):
            yield from self._generate_mlp("mlp", size)
        elif self.model_type == "gpt_oss":
            yield from self._generate_linear("mlp.router", num_experts, hidden_size, bias=True)
            yield from self._generate_stacked("gate_up_proj", num_experts, 2 * size, hidden_size)
            yield from self._generate_stacked("down_proj", num_experts, hidden_size, size)
        elif self.model_type == "mixtral":
            yield from self._generate_linear("block_sparse_moe.gate", num_experts, hidden_size)
            for expert in range(num_experts):
                prefix = f"block_sparse_moe.experts.{expert}"
                yield from self._generate_mlp(prefix, size, ("w1", "w3", "w2"))
        else:
            yield from self._generate_linear("mlp.gate", num_experts, hidden_size)
            for expert in range(num_experts):
                prefix = f"mlp.experts.{expert}"
                yield from self._generate_mlp(prefix, config["moe_intermediate_size"])

    def _generate_mlp(self, prefix, intermediate_size, names=("gate_proj", "up_proj", "down_proj")):
        up_shape = (intermediate_size, self.hidden_size)
        bias = self.config.get("mlp_bias", False)
        for name, shape in zip(names, (up_shape, up_shape, up_shape[::-1]), strict=True):
            yield from self._generate_linear(f"{prefix}.{name}", *shape, bias=bias)

    def _generate_stacked(self, projection, num_experts, output_size, input_size):
        """Yield one projection of all experts, as gpt-oss stores it."""
        name = f"mlp.experts.{projection}"
        yield f"{name}_bias", self._sample_normal(num_experts, output_size, std=0.1)
        if "quantization_config" not in self.config:
            std = input_size**-0.5
            yield name, self._sample_normal(num_experts, input_size, output_size, std=std)
            return
        scales_shape = (num_experts, output_size, input_size // 32)
        yield f"{name}_blocks", self.rng.integers(256, size=(*scales_shape, 16), dtype=np.uint8)
        yield f"{name}_scales", self.rng.integers(121, 124, size=scales_shape, dtype=np.uint8)

    def _generate_linear(self, prefix, output_size, input_size, gain=1.0, bias=False):
        std = gain * input_size**-0.5
        yield f"{prefix}.weight", self._sample_normal(output_size, input_size, std=std)
        if bias:
            yield f"{prefix}.bias", self._sample_normal(output_size, std=0.1)

    def _sample_norm_weight(self, size):
        return self._sample_normal(size, std=0.2, mean=1.0)

    def _sample_normal(self, *shape, std, mean=0.0):
        return self.rng.normal(mean, std, shape).astype(np.float32)

"""The supported architectures, keyed by the `model_type` of config.json.

The router reads configs without importing torch, so model classes are named here, not imported.
"""

from typing import Any, NamedTuple


class ArchitectureSpec(NamedTuple):
    """How to read one architecture's config.json, and which class implements it."""

    architecture: str  # Its name in the `architectures` list of config.json.
    model_class: tuple[str, str]  # A module in `models.architectures`, and a class in it.
    defaults: dict[str, Any]  # For keys that config.json omits; the same as in transformers.
    overrides: dict[str, Any]  # For keys whose value in config.json is ignored.
    default_num_experts: int | None = None  # None for an architecture without MoE layers.
    # Without `layer_types`, every n-th layer has full attention and the others a sliding window.
    sliding_window_pattern: int | None = None
    supports_output_bias: bool = True  # Whether `attention_bias` also applies to `o_proj`.
    quant_methods: tuple[str, ...] = ()


_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 0,
}
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_MIXTRAL_DEFAULTS = _MISTRAL_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts_per_tok": 2,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
}
_QWEN_MOE_DEFAULTS = _QWEN_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}
_GPT_OSS_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
}

_BASE_OVERRIDES = {"qk_norm": False, "sinks": False, "mlp_bias": False}
_MISTRAL_OVERRIDES = _BASE_OVERRIDES | {"use_sliding_window": True, "attention_bias": False}
_QWEN3_OVERRIDES = _BASE_OVERRIDES | {"qk_norm": True}

ARCHITECTURES = {
    "llama": ArchitectureSpec(
        architecture="LlamaForCausalLM",
        model_class=("llama", "LlamaForCausalLM"),
        defaults=_LLAMA_DEFAULTS,
        overrides={"qk_norm": False, "sinks": False, "use_sliding_window": False},
    ),
    "mistral": ArchitectureSpec(
        architecture="MistralForCausalLM",
        model_class=("llama", "LlamaForCausalLM"),
        defaults=_MISTRAL_DEFAULTS,
        overrides=_MISTRAL_OVERRIDES,
    ),
    "mixtral": ArchitectureSpec(
        architecture="MixtralForCausalLM",
        model_class=("mixtral", "MixtralForCausalLM"),
        defaults=_MIXTRAL_DEFAULTS,
        overrides=_MISTRAL_OVERRIDES | {"norm_topk_prob": True},
        default_num_experts=8,
    ),
    "qwen2": ArchitectureSpec(
        architecture="Qwen2ForCausalLM",
        model_class=("llama", "LlamaForCausalLM"),
        defaults=_QWEN_DEFAULTS,
        overrides=_BASE_OVERRIDES | {"attention_bias": True},
        supports_output_bias=False,
    ),
    "qwen3": ArchitectureSpec(
        architecture="Qwen3ForCausalLM",
        model_class=("qwen3", "Qwen3ForCausalLM"),
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        overrides=_QWEN3_OVERRIDES,
    ),
    "qwen3_moe": ArchitectureSpec(
        architecture="Qwen3MoeForCausalLM",
        model_class=("qwen3", "Qwen3MoeForCausalLM"),
        defaults=_QWEN_MOE_DEFAULTS,
        overrides=_QWEN3_OVERRIDES | {"max_window_layers": 0},
        default_num_experts=128,
    ),
    "gpt_oss": ArchitectureSpec(
        architecture="GptOssForCausalLM",
        model_class=("gpt_oss", "GptOssForCausalLM"),
        defaults=_GPT_OSS_DEFAULTS,
        overrides=_BASE_OVERRIDES
        | {"sinks": True, "use_sliding_window": True, "norm_topk_prob": True},
        default_num_experts=128,
        sliding_window_pattern=2,
        quant_methods=("mxfp4",),
    ),
}

"""The config.json of each model that `kvbaton random-model` knows by name."""

from collections.abc import Mapping
from typing import Any

from ..models.registry import ARCHITECTURES

# Ids 0 to 255 are the byte tokens.
BOS_TOKEN_ID, EOS_TOKEN_ID = 256, 257


def _build_config(
    model_type: str,
    *,
    num_layers: int,
    hidden_size: int,
    intermediate_size: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    vocab_size: int,
    **overrides: Any,
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "architectures": [ARCHITECTURES[model_type].architecture],
        "num_hidden_layers": num_layers,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab_size,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    } | overrides


MODEL_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "tiny": _build_config(
        "llama",
        num_layers=2,
        hidden_size=128,
        intermediate_size=256,
        num_heads=4,
        num_kv_heads=2,
        head_dim=32,
        vocab_size=32000,
    ),
    # Runs on one CPU core, with steps long enough to dominate the router's overhead.
    "small": _build_config(
        "llama",
        num_layers=6,
        hidden_size=768,
        intermediate_size=2048,
        num_heads=12,
        num_kv_heads=4,
        head_dim=64,
        vocab_size=2048,
    ),
    "llama-8b": _build_config(
        "llama",
        num_layers=32,
        hidden_size=4096,
        intermediate_size=14336,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
        vocab_size=128256,
    ),
    "qwen3-0.6b": _build_config(
        "qwen3",
        num_layers=28,
        hidden_size=1024,
        intermediate_size=3072,
        num_heads=16,
        num_kv_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
    "qwen2.5-1.5b": _build_config(
        "qwen2",
        num_layers=28,
        hidden_size=1536,
        intermediate_size=8960,
        num_heads=12,
        num_kv_heads=2,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
    "gpt-oss-20b": _build_config(
        "gpt_oss",
        num_layers=24,
        hidden_size=2880,
        intermediate_size=2880,
        num_heads=64,
        num_kv_heads=8,
        head_dim=64,
        vocab_size=201088,
        max_position_embeddings=131072,
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
        rope_theta=150000.0,
        rope_scaling=ARCHITECTURES["gpt_oss"].defaults["rope_parameters"],
        quantization_config={
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.embed_tokens",
                "lm_head",
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
            ],
        },
    ),
}

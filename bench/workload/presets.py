"""Named workloads for `--preset`, as values of `Workload` fields."""

from collections.abc import Mapping
from typing import Any

from ...core.errors import SettingsError

_VOCAB_SIZE = 30000
_SAMPLED_OUTPUT = {"output_tokens": "128:384", "temperature": 0.7}
_CHAT = _SAMPLED_OUTPUT | {"users": 64, "requests": 256, "prompt_tokens": "512:1536"}
WORKLOAD_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "warmup": _SAMPLED_OUTPUT
    | {"users": 16, "requests": 16, "prompt_tokens": "64:4096", "output_tokens": "32"},
    "solo": {"users": 1, "requests": 3, "prompt_tokens": "1024", "output_tokens": "256"},
    "long": {"users": 1, "requests": 3, "prompt_tokens": "16000", "output_tokens": "32"},
    "chat": _CHAT,
    "nucleus": _CHAT | {"top_p": 0.9},
    "flood": _SAMPLED_OUTPUT | {"users": 1024, "requests": 1024, "prompt_tokens": "64:192"},
    "shared": _SAMPLED_OUTPUT
    | {"users": 128, "requests": 256, "prompt_tokens": "32:96", "prefix_tokens": 8192},
    "rollout": {"users": 32, "requests": 32, "prompt_tokens": "512:1536"}
    | {"output_tokens": "256:768", "temperature": 1.0, "choices": 16, "logprobs": 0},
    "mixed": {"rate": 1.0, "prompt_tokens": "1024:8192", "output_tokens": "128:384"},
}


def resolve_preset(preset: str) -> dict[str, Any]:
    """Return the field values of `preset`, which is NAME or NAME:RATE."""
    name, _, rate = preset.partition(":")
    if name not in WORKLOAD_PRESETS:
        raise SettingsError(
            f"unknown preset {name[:40]!r}; choose from {', '.join(WORKLOAD_PRESETS)}"
        )
    return {"vocab_size": _VOCAB_SIZE, **WORKLOAD_PRESETS[name]} | ({"rate": rate} if rate else {})

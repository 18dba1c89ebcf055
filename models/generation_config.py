"""A checkpoint's default sampling options and EOS tokens, from generation_config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import CheckpointError, InvalidRequestError
from ..core.sampling import SamplingConfig
from .hub import read_json

_SAMPLER_FIELDS = ("temperature", "top_k", "top_p", "min_p")
_PENALTY_FIELDS = ("repetition_penalty", "no_repeat_ngram_size")


@dataclass(frozen=True)
class GenerationDefaults:
    """`sampling` maps field names of `SamplingConfig` to their default values."""

    eos_token_ids: tuple[int, ...]
    sampling: dict[str, Any]


def load_generation_defaults(model_directory: Path) -> GenerationDefaults:
    path = model_directory / "generation_config.json"
    hf_config = read_json(path, required=False)
    eos_token_ids = _parse_eos_token_ids(read_json(model_directory / "config.json"))
    eos_token_ids += _parse_eos_token_ids(hf_config)
    # Only an explicit `"do_sample": false` makes greedy decoding the default.
    is_greedy = hf_config.get("do_sample") is False
    names = _PENALTY_FIELDS if is_greedy else _PENALTY_FIELDS + _SAMPLER_FIELDS
    sampling = {name: hf_config[name] for name in names if hf_config.get(name) is not None}
    if is_greedy:
        sampling["temperature"] = 0.0
    if sampling.get("top_k") == -1:  # A common way to disable top-k.
        del sampling["top_k"]
    try:
        validated = SamplingConfig.parse(sampling)
    except InvalidRequestError as error:
        raise CheckpointError(f"{path}: {error}") from None
    return GenerationDefaults(
        tuple(dict.fromkeys(eos_token_ids)), validated.model_dump(include=set(sampling))
    )


def _parse_eos_token_ids(hf_config: dict[str, Any]) -> list[int]:
    value = hf_config.get("eos_token_id")
    token_ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token_id, int) and token_id >= 0 for token_id in token_ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {value!r}")
    return token_ids

"""Resolves a model name to a local directory, downloading from the Hugging Face Hub if needed."""

import json
from pathlib import Path
from typing import Any

from ..core.errors import CheckpointError

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
_METADATA_PATTERNS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
# Many repositories have a second copy of the weights in another format, which these exclude.
_WEIGHT_PATTERNS = ("model*.safetensors", WEIGHTS_INDEX_FILE)
# httpx2 passes its timeout to epoll, which raises OverflowError above 2**31 - 1 ms (24.8 days).
_MAX_TIMEOUT_S = 24 * 24 * 3600


def resolve_model(name: str, *, weights: bool) -> Path:
    """Return the directory of `name`, a local path or a Hugging Face repository id.

    Without `weights`, a download fetches only the config, tokenizer and chat template files.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{name} is a file; pass the directory that contains config.json")
    if name.startswith((".", "~", "/")) or name.count("/") > 1:
        raise CheckpointError(f"the model directory {name} does not exist; check the path")
    return _download_snapshot(name, [*_METADATA_PATTERNS, *(_WEIGHT_PATTERNS if weights else ())])


def _download_snapshot(name: str, patterns: list[str]) -> Path:
    # These imports are slow, and a local model does not need them.
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    # The environment sets these, and they take precedence over snapshot_download's arguments.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)

    class DelayedTqdm(tqdm):
        """Shows no progress bar if the files are already cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1.0})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=DelayedTqdm))
    except Exception as error:  # The Hub's transports share no narrower exception type.
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{name!r} is not a directory, and downloading it from Hugging Face failed. Check the "
            "spelling and the network; for a gated or private model, run `hf auth login`. "
            f"Reason: {reason}"
        ) from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Return the JSON object in a model's file, or `{}` if it is missing and not `required`."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(
            f"{path.parent} has no {path.name}; pass a complete Hugging Face model directory"
        ) from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must contain a JSON object")
    return content

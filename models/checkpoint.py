"""Opens a checkpoint's safetensors files."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..core.errors import CheckpointError
from .hub import WEIGHTS_FILE, WEIGHTS_INDEX_FILE, read_json

# Older Llama checkpoints store the RoPE frequencies, which are computed from the config instead.
_IGNORED_SUFFIX = "rotary_emb.inv_freq"


def open_checkpoint(model_directory: Path) -> dict[str, Tensor]:
    """Return all tensors by name. They are memory-mapped, so only accessed pages are read."""
    tensors: dict[str, Tensor] = {}
    for path in _list_weight_files(model_directory):
        file_tensors = _open_safetensors(path)
        if duplicates := file_tensors.keys() & tensors.keys():
            raise CheckpointError(f"{min(duplicates)} is in {path} and also in another file")
        tensors |= file_tensors
    return tensors


def _list_weight_files(model_directory: Path) -> list[Path]:
    if (model_directory / WEIGHTS_FILE).exists():
        return [model_directory / WEIGHTS_FILE]
    index_path = model_directory / WEIGHTS_INDEX_FILE
    if not index_path.exists():
        raise CheckpointError(
            f"{model_directory} has neither {WEIGHTS_FILE} nor {WEIGHTS_INDEX_FILE}; "
            "only safetensors checkpoints can be served"
        )
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{index_path} has no weight_map")
    return [model_directory / name for name in sorted(set(map(str, weight_map.values())))]


def _open_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, framework="pt") as file:
            names = [name for name in file.offset_keys() if not name.endswith(_IGNORED_SUFFIX)]
            return {name: file.get_tensor(name) for name in names}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{path} is missing, truncated or corrupt ({error}); download it again"
        ) from None

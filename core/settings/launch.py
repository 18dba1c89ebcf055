"""Settings of a whole cluster, loaded from flags and a config file."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from ..errors import SettingsError
from ..handshake import Role
from .base import SettingsModel
from .config_file import read_yaml, validate_known_keys
from .roles import RouterSettings, WorkerSettings

MAX_WORKERS = 4096
ROLE_SECTIONS: Mapping[Role, str] = {"ctx": "ctx_worker", "gen": "gen_worker"}


class LauncherSettings(SettingsModel):
    ctx: int = Field(
        default=1,
        ge=0,
        le=MAX_WORKERS,
        description="Number of context workers; 0 selects aggregated serving.",
    )
    gen: int = Field(default=1, ge=1, le=MAX_WORKERS, description="Number of generation workers.")
    share_process: bool | None = Field(
        default=None,
        description="Colocate a context and a generation worker in one process, with one copy of "
        "the weights and one KV cache. Default: when the two have only one GPU.",
    )
    hang_timeout_s: float = Field(
        default=30.0,
        gt=0,
        description="A worker that is disconnected from the router for this long is restarted.",
    )
    ray: str | None = Field(
        default=None,
        min_length=1,
        description="Start the workers on Ray: HOST:PORT of its head, auto for the cluster that "
        "this machine is in, or local to start a private one.",
    )
    ray_cpus_per_worker: int = Field(
        default=1, ge=1, description="CPUs that Ray reserves for each rank of a worker."
    )
    ray_placement_timeout_s: float = Field(
        default=60.0,
        gt=0,
        description="Timeout for Ray to find or add the workers' resources.",
    )


SETTINGS_MODELS = (LauncherSettings, RouterSettings, WorkerSettings)


class ServeSettings(SettingsModel):
    launcher: LauncherSettings
    router: RouterSettings
    ctx_worker: WorkerSettings
    gen_worker: WorkerSettings

    def get_worker_settings(self, role: Role) -> WorkerSettings:
        return self.ctx_worker if role == "ctx" else self.gen_worker


def load_settings(flags: Mapping[str, Any], config_path: Path | None = None) -> ServeSettings:
    """Merge `flags` over the file at `config_path`. In each, a role's section has priority."""
    sources = [flags] if config_path is None else [_read_config(config_path), flags]
    for source in sources:
        _validate_keys(source, "" if source is flags else f"{config_path}: ")
    return ServeSettings(
        launcher=_load_model(LauncherSettings, sources),
        router=_load_model(RouterSettings, sources),
        **{name: _load_model(WorkerSettings, sources, name) for name in ROLE_SECTIONS.values()},
    )


def parse_settings[T: SettingsModel](model: type[T], values: Mapping[str, Any]) -> T:
    """Validate `values` against `model`. Raises SettingsError."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # The message omits the value, because it may be a secret.
        problem = error.errors(include_input=False, include_url=False)[0]
        name = ".".join(str(part) for part in problem["loc"]) or "settings"
        raise SettingsError(f"{name}: {problem['msg']}") from None


def _read_config(path: Path) -> dict[str, Any]:
    document = read_yaml(path)
    if "policy" not in document and "defaults" not in document:
        return document
    if importlib.util.find_spec("omegaconf") is None:
        raise SettingsError(f"{path} is a NeMo-RL file; install kvbaton with its extra, nemo")
    from .nemo_rl import read_nemo_rl

    return read_nemo_rl(path.expanduser())


def _load_model[T: SettingsModel](
    model: type[T], sources: list[Mapping[str, Any]], role_section: str = ""
) -> T:
    values = {
        key: value
        for source in sources
        for key, value in {**source, **(source.get(role_section) or {})}.items()
        if key in model.model_fields
    }
    return parse_settings(model, values)


def _validate_keys(source: Mapping[str, Any], origin: str) -> None:
    known_keys = {name for model in SETTINGS_MODELS for name in model.model_fields}
    per_role_keys = set(WorkerSettings.model_fields) - {"model"}
    validate_known_keys(source, {*known_keys, *ROLE_SECTIONS.values()}, origin)
    for name in ROLE_SECTIONS.values():
        overrides = source.get(name) or {}
        if not isinstance(overrides, Mapping):
            raise SettingsError(f"{origin}{name} must be a mapping; for a count, use {name[:3]}")
        if misplaced := sorted((known_keys - per_role_keys).intersection(overrides)):
            raise SettingsError(f"{origin}{misplaced[0]} belongs at the top level, not in {name}")
        validate_known_keys(overrides, per_role_keys, f"{origin}{name}: ")

"""Lists the public API: every name that users, stored files or other package versions depend on.

`scripts/refresh surface` runs this module to rewrite the listing and docs/settings.md.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import typer.main
from pydantic import BaseModel

import kvbaton
import kvbaton.cluster
from kvbaton.bench.model_presets import MODEL_PRESETS
from kvbaton.bench.planner.profile import Profile
from kvbaton.bench.results.schema import Results
from kvbaton.bench.workload.presets import WORKLOAD_PRESETS
from kvbaton.cli.main import build_app
from kvbaton.client.admin import Admin
from kvbaton.client.aio import AsyncReplyStream
from kvbaton.client.blocking import ReplyStream
from kvbaton.client.nemo import NemoGeneration
from kvbaton.client.rollouts import Rollout
from kvbaton.client.weights import WeightsAdmin
from kvbaton.core import errors
from kvbaton.core.handshake import WeightsVersion
from kvbaton.core.reply import ModelInfo, Output, ToolCall, Usage
from kvbaton.core.request import StageTimes, TokenLogprob
from kvbaton.core.settings.base import NodeSettings
from kvbaton.core.settings.launch import ROLE_SECTIONS, SETTINGS_MODELS
from kvbaton.models.config_loader import load_config
from kvbaton.scheduler import block_hash
from support import goldens
from support.processes import ROOT
from support.settings_page import (
    SETTINGS_PAGE_PATH,
    format_default,
    get_choices,
    render_settings_page,
)
from support.surface_probes import list_runtime_names

LISTING_PATH = ROOT / "tests/cli/surface.txt"
_SERVER_COMMANDS = ("serve", "router", "ctx-worker", "gen-worker")
# Classes that the docs name by their import path.
_DOCUMENTED_CLASSES = (Admin, WeightsAdmin, NemoGeneration, NodeSettings)
# Classes that users receive but do not import, so their modules may change.
_RESULT_CLASSES = (
    *(Output, ToolCall, Usage, StageTimes, TokenLogprob, ModelInfo, Rollout),
    *(ReplyStream, AsyncReplyStream),
)


def build_listing():
    lines = {
        *_list_python_names(),
        *_list_errors(),
        *_list_commands(typer.main.get_command(build_app())),
        *_list_settings(),
        *_list_schema_keys(),
        *_list_grpc_methods(),
        *_list_handshake_values(),
        *_list_environment(),
        *list_runtime_names(),
    }
    return "".join(f"{line}\n" for line in sorted(lines))


def _list_python_names():
    for module in (kvbaton, kvbaton.cluster):
        for name in module.__all__:
            yield from _list_members(f"python {module.__name__}.{name}", getattr(module, name))
    for cls in _DOCUMENTED_CLASSES:
        yield from _list_members(f"python {cls.__module__}.{cls.__name__}", cls)
    for cls in _RESULT_CLASSES:
        yield from _list_members(f"result {cls.__name__}", cls)


def _list_members(prefix, value):
    if not inspect.isclass(value):
        yield f"{prefix}{_get_signature(value)}"
        return
    yield prefix
    yield from (f"{prefix}.{name}" for name in _get_field_names(value))
    for base in (base for base in value.__mro__ if base.__module__.startswith("kvbaton")):
        for name, member in vars(base).items():
            if name.startswith("_") and (name != "__init__" or dataclasses.is_dataclass(value)):
                continue
            if isinstance(member, property):
                yield f"{prefix}.{name}"
            elif inspect.isfunction(member) or isinstance(member, classmethod):
                yield f"{prefix}.{name}{_get_signature(getattr(value, name))}"


def _get_field_names(cls):
    if issubclass(cls, BaseModel):
        return cls.model_fields
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "_fields", ())


def _get_signature(function):
    """Omit annotations, whose text differs between Python versions."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def _list_errors():
    classes = [cls for _, cls in inspect.getmembers(errors, inspect.isclass)]
    for cls in classes:
        yield from _list_members(f"python {errors.__name__}.{cls.__name__}", cls)
    for cls in (*classes, kvbaton.DeadlineError, kvbaton.PartialUpdateError):
        yield f"error {cls.__name__}({', '.join(base.__name__ for base in cls.__bases__)})"
    for error in (
        errors.InvalidRequestError("", ""),
        errors.OverloadedError(""),
        kvbaton.PartialUpdateError(0, []),
    ):
        yield from (f"error {type(error).__name__}.{name}" for name in vars(error))


def _list_commands(command, path="kvbaton"):
    """A server command's flag that is a setting is listed only among the settings."""
    setting_names = {name for model in SETTINGS_MODELS for name in model.model_fields}
    is_server = path.split()[-1] in _SERVER_COMMANDS
    yield f"command {path}"
    for parameter in command.params:
        if not (is_server and parameter.name in setting_names):
            yield f"command {path} {' '.join(parameter.opts + parameter.secondary_opts)}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _list_commands(subcommand, f"{path} {name}")


def _list_settings():
    for model in SETTINGS_MODELS:
        for name, field in model.model_fields.items():
            choices = "".join(f" |{choice}" for choice in get_choices(field))
            yield f"setting {name} = {format_default(field).strip('`')}{choices}"
    yield from (f"section {name}" for name in ROLE_SECTIONS.values())
    yield from (f"preset workload {name}" for name in WORKLOAD_PRESETS)
    yield from (f"preset model {name}" for name in MODEL_PRESETS)


def _list_schema_keys():
    schemas = {"chat": kvbaton.Chat.model_json_schema()}
    for model in (Results, Profile):
        prefix = f"stored {model.model_fields['format'].default}"
        schemas[prefix] = model.model_json_schema(mode="serialization")
    for prefix, schema in schemas.items():
        yield from (f"{prefix} {key}" for key in _walk_schema(schema, schema["$defs"]))


def _walk_schema(schema, definitions, prefix=""):
    """Yield the dotted path of each property in a JSON schema."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for name, child in schema.get("properties", {}).items():
        yield prefix + name
        yield from _walk_schema(child, definitions, f"{prefix}{name}.")
    children = [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]
    for child in children:
        if isinstance(child, dict):
            yield from _walk_schema(child, definitions, prefix)


def _list_grpc_methods():
    """Protobuf's field names and numbers are checked by `buf breaking` and by the goldens."""
    for file in goldens.list_file_descriptors():
        for service in file.services_by_name.values():
            yield from (f"grpc /{service.full_name}/{method.name}" for method in service.methods)


def _list_handshake_values():
    """Peers compare these, so a change makes two package versions reject each other."""
    for preset in ("llama-8b", "gpt-oss-20b"):
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "config.json").write_text(json.dumps(MODEL_PRESETS[preset]))
            fields = load_config(Path(directory)).get_handshake_fields()
        yield from (f"handshake {preset} {name} = {value}" for name, value in fields.items())
    root_hash = block_hash.compute_root_hash(WeightsVersion("fingerprint", "float32"), "salt")
    tokens, hashes = list(range(40)), []
    block_hash.extend_block_hashes(hashes, root_hash, tokens, 16)
    yield f"handshake block hashes = {[block_hash.truncate_block_hash(each) for each in hashes]}"
    yield f"handshake content digest = {block_hash.compute_content_digest(root_hash, tokens).hex()}"


def _list_environment():
    for package in (ROOT / "kvbaton").iterdir():
        for path in package.glob("**/*.py"):
            names = re.findall(r'"((?:KVBATON|XDG)_\w+)"', path.read_text())
            yield from (f"environment {name}" for name in names)
    for name in ("serve", "test", "gpu-check"):
        if (ROOT / "scripts" / name).is_file():
            yield f"file scripts/{name}"


if __name__ == "__main__":
    # The probes print their commands' output, which is useful only in a test report.
    with contextlib.redirect_stdout(io.StringIO()):
        LISTING_PATH.write_text(build_listing())
    SETTINGS_PAGE_PATH.write_text(render_settings_page())

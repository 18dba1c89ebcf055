"""Generates command-line flags from the fields of pydantic models."""

import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

CommandFunction = Callable[..., None]

_METAVARS = {int: "N", float: "X", Path: "PATH"}


def add_settings_flags(
    *models: type[BaseModel], only: Collection[str] | None = None
) -> Callable[[CommandFunction], CommandFunction]:
    """Add a flag to a command for each field of `models`, or for those in `only`.

    The command's `flags` parameter receives the flags that were passed. Their values stay strings,
    so that pydantic validates them exactly as it does the config file's.
    """

    def decorate(command: CommandFunction) -> CommandFunction:
        own_parameters = dict(inspect.signature(command).parameters)
        del own_parameters["flags"]
        fields = {
            name: field
            for model in models
            for name, field in model.model_fields.items()
            if name not in own_parameters and (only is None or name in only)
        }

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in fields}
            flags = {name: value for name, value in values.items() if value is not None}
            command(flags=flags, **arguments)

        parameters = [
            *own_parameters.values(),
            *(_build_parameter(name, field) for name, field in fields.items()),
        ]
        wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def get_value_type(field: FieldInfo) -> Any:
    """Return the field's type without its `| None`."""
    if typing.get_origin(field.annotation) in (types.UnionType, typing.Union):
        return typing.get_args(field.annotation)[0]
    return field.annotation


def _build_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    value_type, flag = get_value_type(field), name.replace("_", "-")
    description = field.description or ""
    if field.default not in (None, (), {}) and "Default:" not in description:
        default = str(field.default)
        description += f" Default: {default.lower() if value_type is bool else default}."
    if value_type is bool:
        annotation: Any = Annotated[
            bool | None, typer.Option(f"--{flag}/--no-{flag}", help=description, show_default=False)
        ]
    else:
        choices = typing.get_args(value_type) if typing.get_origin(value_type) is Literal else ()
        metavar = "|".join(map(str, choices)) or _METAVARS.get(value_type, "TEXT")
        option = typer.Option(f"--{flag}", help=description, metavar=metavar, show_default=False)
        if typing.get_origin(value_type) in (tuple, list):
            annotation = Annotated[list[str] | None, option]
        elif typing.get_origin(value_type) is dict:
            option = typer.Option(f"--{flag}", help=description, metavar="JSON", parser=json.loads)
            annotation = Annotated[Any, option]
        elif choices and all(isinstance(choice, int) for choice in choices):
            annotation = Annotated[int | None, option]
        else:
            annotation = Annotated[str | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )

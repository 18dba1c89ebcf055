"""Reads a YAML config file."""

import difflib
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any

import yaml

from ..errors import SettingsError

MAX_CONFIG_BYTES = 1 << 20


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise SettingsError(f"{path} exceeds {MAX_CONFIG_BYTES} bytes; is it a config file?")
        document = yaml.load(content, _StrictLoader)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise SettingsError(f"{path}{line}: {problem}") from None
    except yaml.YAMLError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    if not isinstance(document, dict | None):
        raise SettingsError(f"{path} must contain a mapping of the form 'name: value'")
    return document or {}


def validate_known_keys(keys: Collection[Any], known: Collection[str], origin: str) -> None:
    """Raise SettingsError, prefixed with `origin`, for the first key that is not in `known`."""
    for key in keys:
        if key not in known:
            name = str(key)[:100]
            (nearest,) = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
            raise SettingsError(f"{origin}unknown setting {name!r}; the nearest is {nearest!r}")


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and parses integers as decimal.

    PyYAML silently keeps the last duplicate, and reads 010 as 8 and 1:30 as 90.
    """

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        try:
            return int(node.value)
        except ValueError:
            return str(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in first_lines:
                problem = f"{key.value!r} is already set on line {first_lines[key.value]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            first_lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_decimal)

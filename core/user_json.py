"""Parses untrusted JSON with limits on its depth and size, without holding the GIL for long."""

import json
import re
from typing import Any

from .errors import InvalidRequestError

MAX_JSON_DEPTH = 128
MAX_JSON_BRACKETS = 1 << 20
_MAX_BYTES_WITHOUT_HOOKS = 1 << 18
_SURROGATE = re.compile("[\ud800-\udfff]")
_DEPTH_LIMIT_MESSAGE = f"is nested deeper than the limit of {MAX_JSON_DEPTH} levels"


def parse_json_object(data: str | bytes, field: str) -> dict[str, Any]:
    """Parse `data` as a JSON object. Raises InvalidRequestError that names `field`."""
    hooks: dict[str, Any] = {}
    if len(data) > _MAX_BYTES_WITHOUT_HOOKS:
        encoded = data.encode() if isinstance(data, str) else data
        if encoded.count(b"[") + encoded.count(b"{") > MAX_JSON_BRACKETS:
            raise InvalidRequestError(field, f"exceeds the limit of {MAX_JSON_BRACKETS} brackets")
        # The C parser lets other threads take the GIL only while it runs a Python hook.
        hooks = {
            "parse_int": lambda digits: int(digits),
            "parse_float": lambda digits: float(digits),
            "object_hook": lambda value: value,
        }
    try:
        parsed = json.loads(data, **hooks)
    except RecursionError:
        raise InvalidRequestError(field, _DEPTH_LIMIT_MESSAGE) from None
    except ValueError as error:
        raise InvalidRequestError(field, f"is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError(field, "must be a JSON object")
    _validate_container(parsed, field, MAX_JSON_DEPTH)
    return parsed


def _validate_container(container: Any, field: str, remaining_depth: int) -> None:
    if not remaining_depth:
        raise InvalidRequestError(field, _DEPTH_LIMIT_MESSAGE)
    for value in [*container, *container.values()] if isinstance(container, dict) else container:
        value_type = type(value)
        if value_type is dict or value_type is list:
            _validate_container(value, field, remaining_depth - 1)
        elif value_type is str and not value.isascii() and _SURROGATE.search(value):
            raise InvalidRequestError(field, "has a lone surrogate, which is not valid Unicode")

"""Builds settings models from a command's flags."""

from collections.abc import Mapping
from typing import Any

from ..core.settings.base import SettingsModel
from ..core.settings.launch import parse_settings


def select_settings[SettingsT: SettingsModel](
    settings_type: type[SettingsT], flags: Mapping[str, Any]
) -> SettingsT:
    """Validate the entries of `flags` that are fields of `settings_type`, and ignore the rest."""
    fields = settings_type.model_fields
    values = {name: value for name, value in flags.items() if name in fields}
    return parse_settings(settings_type, values)

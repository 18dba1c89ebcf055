"""Generates the tables of docs/settings.md from the settings' descriptions."""

import typing

from kvbaton.cli.flags import get_value_type
from kvbaton.core.settings.base import NodeSettings
from kvbaton.core.settings.launch import LauncherSettings
from kvbaton.core.settings.roles import RouterSettings, WorkerSettings
from support.processes import ROOT

SETTINGS_PAGE_PATH = ROOT / "docs/settings.md"
_GENERATED_MARKER = "<!-- `scripts/refresh surface` writes the rest of this page. -->\n"
_TITLES = {
    LauncherSettings: "The launcher",
    NodeSettings: "Every process",
    RouterSettings: "The router",
    WorkerSettings: "Workers",
}


def render_settings_page():
    page = SETTINGS_PAGE_PATH.read_text().partition(_GENERATED_MARKER)[0] + _GENERATED_MARKER
    listed_names = set()
    for model, title in _TITLES.items():
        page += f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        for name, field in model.model_fields.items():
            if name not in listed_names:
                page += f"| `{name}` | {format_default(field)} | {_format_description(field)} |\n"
        listed_names.update(model.model_fields)
    return page


def format_default(field):
    value = field.get_default(call_default_factory=True)
    if value in (None, (), {}):
        return "unset"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def get_choices(field):
    value_type = get_value_type(field)
    return typing.get_args(value_type) if typing.get_origin(value_type) is typing.Literal else ()


def _format_description(field):
    choices = ", ".join(f"`{choice}`" for choice in get_choices(field))
    return field.description.replace("|", r"\|") + (f" One of {choices}." if choices else "")

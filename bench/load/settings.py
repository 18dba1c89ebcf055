"""The load client's settings. The CLI imports this module, so it avoids aiohttp."""

from typing import Literal

from pydantic import Field

from ...core.settings.base import SettingsModel
from ..workload.settings import MAX_DURATION_S


class ClientSettings(SettingsModel):
    prompts_as: Literal["auto", "ids", "text", "chat"] = Field(
        default="auto",
        description="The prompt format. Default: the first that the server accepts.",
    )
    extensions: bool | None = Field(
        default=None,
        description="Send ignore_eos and cache_salt. Default: if the server accepts them.",
    )
    generators: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="Number of load generator processes. Default: a third of the CPU cores, or "
        "one per Ray node.",
    )
    request_timeout_s: float = Field(
        default=600.0,
        gt=0,
        le=MAX_DURATION_S,
        description="A request that exceeds this timeout counts as failed.",
    )

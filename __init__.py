"""kvbaton: an LLM server with disaggregated prefill and decode."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .client.aio import AsyncClient
    from .client.blocking import Client
    from .client.common import DeadlineError
    from .client.rollouts import Rollouts
    from .client.weights import PartialUpdateError, WeightsAdmin
    from .core.chat import Chat
    from .core.errors import KvbatonError
    from .core.reply import Reply
    from .core.sampling import SamplingConfig

# Imported lazily, so that importing a subpackage does not load gRPC and pydantic.
_EXPORT_MODULES = {
    "AsyncClient": ".client.aio",
    "Chat": ".core.chat",
    "Client": ".client.blocking",
    "DeadlineError": ".client.common",
    "KvbatonError": ".core.errors",
    "PartialUpdateError": ".client.weights",
    "Reply": ".core.reply",
    "Rollouts": ".client.rollouts",
    "SamplingConfig": ".core.sampling",
    "WeightsAdmin": ".client.weights",
}
__all__ = [
    "AsyncClient",
    "Chat",
    "Client",
    "DeadlineError",
    "KvbatonError",
    "PartialUpdateError",
    "Reply",
    "Rollouts",
    "SamplingConfig",
    "WeightsAdmin",
]


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name], __name__), name)

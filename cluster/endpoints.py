"""The addresses of a running cluster."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ..core.network import join_host_port
from ..core.settings.roles import RouterSettings

if TYPE_CHECKING:
    from ..router.server import Router

_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Cluster:
    """A router's addresses, as reached from its own machine, and its `pid`."""

    url: str
    grpc_address: str
    control_address: str
    pid: int
    chats: bool
    """Whether the model has a chat template."""

    @property
    def control_port(self) -> int:
        return int(self.control_address.rpartition(":")[2])

    @classmethod
    def behind(cls, router: "Router", settings: RouterSettings) -> Self:
        """Return the addresses of `router`, which runs in this process."""
        host = get_local_router_host(settings)
        scheme = "https" if settings.tls_cert else "http"
        return cls(
            url=f"{scheme}://{join_host_port(host, router.http_port)}",
            grpc_address=join_host_port(host, router.grpc_port),
            control_address=join_host_port(host, router.control_port),
            pid=os.getpid(),
            chats=router.has_chat_template,
        )


def get_local_router_host(settings: RouterSettings) -> str:
    """Return the host at which a process on the router's machine reaches it."""
    return settings.advertised_host or _WILDCARD_TO_LOOPBACK.get(settings.host, settings.host)

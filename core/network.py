"""Host names and addresses."""

import ipaddress
import socket

from .errors import SettingsError
from .settings.base import NodeSettings


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def get_advertised_host(settings: NodeSettings) -> str:
    """Return the host at which peers reach a process that listens on `settings.host`."""
    if settings.advertised_host:
        return settings.advertised_host
    try:
        is_wildcard = ipaddress.ip_address(settings.host).is_unspecified
    except ValueError:
        return settings.host
    return socket.getfqdn() if is_wildcard else settings.host


def is_loopback(host: str) -> bool:
    """Return whether a listener on `host` is unreachable from other machines.

    A name counts only if all its addresses are loopback. Raises SettingsError if it has none.
    """
    try:
        addresses = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot resolve host {host!r}: {error}") from None
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses)

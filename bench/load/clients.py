"""Selects the load client for an endpoint."""

import aiohttp

from ...core.errors import KvbatonError
from .base_client import LoadClient
from .endpoint import ServerEndpoint
from .grpc_client import GrpcLoadClient
from .http_client import HttpLoadClient

_MALFORMED_EVENT_ERRORS = (ValueError, TypeError, AttributeError, RecursionError)
# What a request raises when the server or the connection is at fault.
REQUEST_ERRORS = (KvbatonError, aiohttp.ClientError, OSError, *_MALFORMED_EVENT_ERRORS)


def open_load_client(endpoint: ServerEndpoint, *, keep_alive: bool = False) -> LoadClient:
    """Call this inside an event loop. `keep_alive` reuses HTTP connections.

    It is off by default because some servers, such as llama-server, close the connection after a
    stream without sending `Connection: close`.
    """
    if endpoint.is_http:
        return HttpLoadClient(endpoint, keep_alive=keep_alive)
    return GrpcLoadClient(endpoint)

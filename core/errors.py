"""The exception hierarchy for expected failures."""

import logging


class KvbatonError(Exception):
    """Base class. The message is meant for users, and is shown without a traceback."""


class InvalidRequestError(KvbatonError):
    """The request is invalid, so a retry cannot succeed. `field` names the offending field."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class AuthenticationError(KvbatonError):
    """The API key or the cluster token is missing or wrong."""


class OverloadedError(KvbatonError):
    """A bounded queue is full; the request may succeed after `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class UnavailableError(KvbatonError):
    """No router or worker that could serve the request is reachable."""


class GenerationError(KvbatonError):
    """The request was valid but failed on a worker."""


class IncompatiblePeerError(KvbatonError):
    """The handshake failed: the peer's wire version, features or model are incompatible."""


class WireError(KvbatonError):
    """A peer sent a malformed message or violated the wire protocol."""


class TransferError(KvbatonError):
    """A KV transfer was incomplete or failed verification."""


class InterruptedWorkError(KvbatonError):
    """A worker stopped a request that the router can retry on another worker, or later."""


class CheckpointError(KvbatonError):
    """A model's files are missing or corrupt, or require an unsupported feature."""


class SettingsError(KvbatonError):
    """A flag or a key of the config file is invalid."""


class LaunchError(KvbatonError):
    """A process or a cluster could not start."""


def sanitize_error(error: BaseException, operation: str) -> KvbatonError:
    """Return an error that is safe to send to a peer.

    An unexpected `error` is logged as a failure of `operation`, and only its type is disclosed.
    """
    if isinstance(error, KvbatonError):
        return error
    logging.getLogger(__name__).error("%s failed", operation, exc_info=error)
    return GenerationError(f"internal error ({type(error).__name__}); see the worker's log")

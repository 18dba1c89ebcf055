"""HTTP-specific errors, and the status and headers of an error response."""

import math
from http import HTTPStatus

from ...core import errors


class UnknownModelError(errors.InvalidRequestError):
    def __init__(self, served_model_name: str) -> None:
        problem = f"is not served; request {served_model_name!r} or omit the field"
        super().__init__("model", problem)


class BodyTooLargeError(errors.InvalidRequestError):
    def __init__(self, max_request_mb: int) -> None:
        super().__init__("body", f"exceeds the limit of {max_request_mb} MiB (max_request_mb)")


_STATUS_BY_ERROR: dict[type[errors.KvbatonError], HTTPStatus] = {
    errors.InvalidRequestError: HTTPStatus.BAD_REQUEST,
    errors.AuthenticationError: HTTPStatus.UNAUTHORIZED,
    UnknownModelError: HTTPStatus.NOT_FOUND,
    BodyTooLargeError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    errors.OverloadedError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def get_error_status(error: errors.KvbatonError) -> int:
    return _STATUS_BY_ERROR.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR)


def build_error_headers(error: errors.KvbatonError) -> dict[str, str]:
    if isinstance(error, errors.OverloadedError):
        return {"Retry-After": str(math.ceil(error.retry_after_s))}
    if isinstance(error, errors.AuthenticationError):
        return {"WWW-Authenticate": "Bearer"}
    return {}

"""OpenAI's error format."""

import json

from ....core import errors
from ...frontend.pipeline import MAX_ERROR_CHARS
from ...http.errors import BodyTooLargeError, UnknownModelError

_CODE_BY_ERROR: dict[type[errors.KvbatonError], str] = {
    errors.AuthenticationError: "invalid_api_key",
    UnknownModelError: "model_not_found",
    BodyTooLargeError: "request_too_large",
    errors.OverloadedError: "rate_limit_exceeded",
    errors.UnavailableError: "service_unavailable",
}
_TYPE_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}


class OpenAIErrorFormat:
    def format_body(self, error: errors.KvbatonError, status: int) -> str:
        default_type = "invalid_request_error" if status < 500 else "server_error"
        field = error.field if isinstance(error, errors.InvalidRequestError) else None
        fields = {
            "message": str(error)[:MAX_ERROR_CHARS],
            "type": _TYPE_BY_STATUS.get(status, default_type),
            "param": field and field[:MAX_ERROR_CHARS],
            "code": _CODE_BY_ERROR.get(type(error)),
        }
        return json.dumps({"error": fields})

    def format_event(self, error: errors.KvbatonError, status: int) -> str:
        return f"data: {self.format_body(error, status)}\n\n"

"""Errors in the OpenAI API's format."""

from typing import Any

from shoal.errors import AccessError, EngineError, OverloadedError, RequestError, ShoalError


class UnknownModelError(RequestError):
    """A request names a model that is not served here."""


_STATUSES = {UnknownModelError: 404, RequestError: 400, AccessError: 401, OverloadedError: 429, EngineError: 503}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(message: str, status: int) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    printable = message.encode(errors="backslashreplace").decode()
    return {"error": {"message": printable, "type": kind, "param": None, "code": status}}


def error_response(error: ShoalError) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the JSON body for an error."""
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    return status, error_body(str(error), status)

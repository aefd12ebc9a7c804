"""The HTTP status of an error, which is the same in every API. Each API has its own error body."""

from collections.abc import Callable
from typing import Any

from shoal.errors import AccessError, EngineError, OverloadedError, RequestError, UnknownModelError

ErrorBody = Callable[[Exception], dict[str, Any]]  # formats an error for one API


class HttpError(RequestError):
    """A request that is refused before its body is parsed, with a status of its own such as 405 or 413."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


_STATUSES = {UnknownModelError: 404, RequestError: 400, AccessError: 401, OverloadedError: 429, EngineError: 503}


def error_status(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_message(error: Exception) -> str:
    """An error's message, in valid Unicode even if it quotes a request that was not."""
    return str(error).encode(errors="backslashreplace").decode()

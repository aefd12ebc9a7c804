"""Errors in the Anthropic API's format."""

from typing import Any

from shoal.api.protocol.errors import error_message, error_status
from shoal.errors import ContextLengthError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    message = error_message(error)
    if isinstance(error, ContextLengthError):  # Claude Code reads both numbers, to decide how much history to drop
        longest = error.limit - max(1, error.max_tokens)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {longest} maximum"
    kind = _TYPES.get(error_status(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}

"""Errors in the OpenAI API's format."""

from typing import Any

from shoal.api.protocol.errors import error_message, error_status
from shoal.errors import AccessError, ContextLengthError, OverloadedError, UnknownModelError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {
    ContextLengthError: "context_length_exceeded",
    UnknownModelError: "model_not_found",
    AccessError: "invalid_api_key",
    OverloadedError: "rate_limit_exceeded",
}


def _error(error: Exception, message: str, code: int | str | None, param: str | None = None) -> dict[str, Any]:
    status = error_status(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_body(error: Exception) -> dict[str, Any]:
    """An error whose `code` is its HTTP status, as in vLLM. OpenAI's code for a long prompt goes in the message."""
    message = error_message(error)
    if isinstance(error, ContextLengthError):
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, you requested "
            f"{error.prompt_tokens + error.max_tokens} tokens ({error.prompt_tokens} in the messages, "
            f"{error.max_tokens} in the completion). context_length_exceeded: {message}"
        )
    return _error(error, message, error_status(error))


def responses_error_body(error: Exception) -> dict[str, Any]:
    """An error of the Responses API, whose `code` is a word or null."""
    message = error_message(error)
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
    if isinstance(error, ContextLengthError):
        return _error(error, f"Your input exceeds the context window of this model: {message}", code, "input")
    return _error(error, message, "server_error" if error_status(error) >= 500 else code)

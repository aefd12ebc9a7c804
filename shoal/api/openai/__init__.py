"""The OpenAI API's request and response formats, whether they come over HTTP or as rows of a batch file."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """`prepare_request` and `error_response`, for the callers that do not yet import them from shoal.api.routes."""
    if name not in ("prepare_request", "error_response"):
        raise AttributeError(name)
    return getattr(import_module("shoal.api.routes"), name)

"""The errors that users see. Each message names the cause and, where there is one, a value that works."""


class ShoalError(Exception):
    """The base of all of Shoal's errors."""


class ConfigError(ShoalError, ValueError):
    """The engine cannot start with this model, these settings or this cluster."""


class RequestError(ShoalError, ValueError):
    """A request is invalid, and was refused. No other request is affected."""


class UnknownModelError(RequestError):
    """A request names a model or an adapter that is not served here."""


class ContextLengthError(RequestError):
    """A prompt of `prompt_tokens`, with the `max_tokens` asked for its answer, is longer than the `limit`.

    Each HTTP API words this error in its own way, since clients shorten their history when they see it.
    """

    def __init__(self, message: str, prompt_tokens: int = 0, max_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.max_tokens = max_tokens
        self.limit = limit


class GenerationError(ShoalError, RuntimeError):
    """A request failed while it ran: its logits were NaN, or it crashed a worker. No other request is affected."""


class OverloadedError(ShoalError, RuntimeError):
    """The server's queue is full. Try again later."""


class AccessError(ShoalError):
    """The server needs an API key or an admin key, and the client sent none or a wrong one."""


class EngineError(ShoalError, RuntimeError):
    """The engine cannot be reached, or has stopped."""

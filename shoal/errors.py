"""The errors that users see. Each message names the cause and, where there is one, a value that works."""


class ShoalError(Exception):
    pass


class ConfigError(ShoalError, ValueError):
    """The engine cannot start with this model, these settings or this cluster."""


class RequestError(ShoalError, ValueError):
    """One request is refused. No other is affected."""


class GenerationError(ShoalError, RuntimeError):
    """One request failed while it ran: it made the model give NaN, or crashed a worker. No other is affected."""


class OverloadedError(ShoalError, RuntimeError):
    """The server's queue is full. Try again later."""


class AccessError(ShoalError):
    """The server wants a key, or another one."""


class EngineError(ShoalError, RuntimeError):
    """The engine cannot be reached, or has stopped."""

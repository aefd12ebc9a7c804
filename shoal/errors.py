"""The errors that users see. Each message names the cause and, where there is one, a value that works."""


class ShoalError(Exception):
    pass


class ConfigError(ShoalError, ValueError):
    """The engine cannot start with this model, these settings or this cluster."""


class RequestError(ShoalError, ValueError):
    """One request is refused. No other is affected."""


class EngineError(ShoalError, RuntimeError):
    """The engine cannot be reached, has stopped, or lost the worker that held a request."""

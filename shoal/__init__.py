"""Shoal: a distributed LLM inference engine on Ray.

The exports load on first use, so that `shoal --help` is quick and `shoal.worker` imports without Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.api.chat import Chat
    from shoal.api.client import Client
    from shoal.api.engine import Engine
    from shoal.config import KvCacheConfig
    from shoal.errors import (
        AccessError,
        ConfigError,
        EngineError,
        GenerationError,
        OverloadedError,
        RequestError,
        ShoalError,
    )
    from shoal.request import SamplingParams

__all__ = [
    "AccessError",
    "Chat",
    "Client",
    "ConfigError",
    "Engine",
    "EngineError",
    "GenerationError",
    "KvCacheConfig",
    "OverloadedError",
    "RequestError",
    "SamplingParams",
    "ShoalError",
]

_MODULES = {
    "Chat": "api.chat",
    "Client": "api.client",
    "Engine": "api.engine",
    "KvCacheConfig": "config",
    "SamplingParams": "request",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    return getattr(import_module(f"shoal.{_MODULES.get(name, 'errors')}"), name)

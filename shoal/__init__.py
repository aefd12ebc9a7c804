"""Shoal: a distributed LLM inference engine on Ray.

`Engine` runs a model inside your program, and `Client` talks to `shoal serve`. The public Python interface is what
this package exports, plus `shoal.cache.Connector` and `shoal.kernels.mla_decode`. Everything else is private.

The exports load on first use, so that `shoal --help` is quick and `shoal.worker` imports without Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.api.chat import Chat
    from shoal.api.client import Client
    from shoal.api.engine import Engine
    from shoal.api.results import Choice, Completion, Embeddings, ToolCall, Usage
    from shoal.api.training.sender import WeightSender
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
    from shoal.request import KvCacheRetention, Logprob, PoolingParams, SamplingParams, StructuredOutputs, TokenRange

__all__ = [
    "AccessError",
    "Chat",
    "Choice",
    "Client",
    "Completion",
    "ConfigError",
    "Embeddings",
    "Engine",
    "EngineError",
    "GenerationError",
    "KvCacheConfig",
    "KvCacheRetention",
    "Logprob",
    "OverloadedError",
    "PoolingParams",
    "RequestError",
    "SamplingParams",
    "ShoalError",
    "StructuredOutputs",
    "TokenRange",
    "ToolCall",
    "Usage",
    "WeightSender",
]

# The module that defines each export. The rest are in `shoal.errors`.
_MODULES = {
    "Chat": "api.chat",
    "Client": "api.client",
    "Engine": "api.engine",
    "KvCacheConfig": "config",
    "PoolingParams": "request",
    "WeightSender": "api.training.sender",
    **dict.fromkeys(("Choice", "Completion", "Embeddings", "ToolCall", "Usage"), "api.results"),
    **dict.fromkeys(("KvCacheRetention", "Logprob", "SamplingParams", "StructuredOutputs", "TokenRange"), "request"),
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    return getattr(import_module(f"shoal.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

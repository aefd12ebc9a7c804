"""Tracing with OpenTelemetry. One call gives this trace, here with a failover:

    POST /v1/chat/completions   ------------------------------------   the front end records these
      llm_request                  ---------------------------------
        route                      -                                   the request tracker records these
        worker                      -----------x
        route                                   ---
        worker                                     -----------------
          queue, prefill, decode                   -  ---  ---------

Workers record nothing, since a killed one could not export it. The tracker may be in another process than the front
end, so a request carries its context in `Request.trace_headers`. No span has a prompt, an answer or an error's message,
which may quote either.

OpenTelemetry is optional, and only this package's other modules import it.
"""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from shoal.config import EngineConfig
from shoal.errors import ConfigError

if TYPE_CHECKING:
    from shoal.tracing.tracer import Tracer


def otel_variables(config: EngineConfig) -> dict[str, str]:
    """This process's settings for OpenTelemetry, for a supervisor that Ray starts with another environment."""
    return {name: text for name, text in os.environ.items() if config.otlp_traces_endpoint and name.startswith("OTEL_")}


def start_tracer(cleanup: ExitStack, config: EngineConfig) -> "Tracer | None":
    """A tracer that exports until `cleanup` closes, or None if tracing is off. Raises ConfigError."""
    if not config.otlp_traces_endpoint:
        return None
    try:
        from shoal.tracing.export import start_provider
        from shoal.tracing.tracer import Tracer
    except ModuleNotFoundError as error:
        raise ConfigError(f"otlp_traces_endpoint needs OpenTelemetry ({error}): install Shoal's otel extra") from None
    return Tracer(start_provider(cleanup, config.otlp_traces_endpoint), config.model_names[0])

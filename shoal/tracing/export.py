"""Exporting spans over OTLP. A thread sends them from a bounded queue, so that no request waits for the collector."""

import logging
import os
import threading
from contextlib import ExitStack
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from shoal.errors import ConfigError

_log = logging.getLogger("shoal")
_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_FLUSH_SECONDS = 3.0


def start_provider(cleanup: ExitStack, endpoint: str) -> TracerProvider:
    """A provider that exports to `endpoint`. It is never made global: that one belongs to the enclosing program."""
    try:
        exporter = _make_exporter(endpoint)
        provider = TracerProvider(resource=_describe_service(), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(exporter))
    except ConfigError:
        raise
    except Exception as error:  # the SDK has no one class for a bad variable
        raise ConfigError(f"OpenTelemetry refused otlp_traces_endpoint or an OTEL_ variable: {error}") from None
    cleanup.callback(_shut_down, provider, exporter)
    return provider


def _make_exporter(endpoint: str) -> SpanExporter:
    protocol = os.environ.get(_PROTOCOL) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    if not url.hostname or url.port == 0:  # `port` raises ValueError unless it is a port number
        raise ConfigError(f"otlp_traces_endpoint must name a collector, as http://HOST:4317 does, not {endpoint!r}")
    has_path = url.path not in ("", "/")
    if protocol == "grpc":
        if has_path:
            raise ConfigError(f"otlp_traces_endpoint has a path, which gRPC cannot use: set {_PROTOCOL}=http/protobuf")
        return GrpcExporter(endpoint)
    if protocol == "http/protobuf":
        if url.scheme not in ("http", "https") or not has_path:
            raise ConfigError(f"with {protocol}, otlp_traces_endpoint is a whole URL: http://HOST:4318/v1/traces")
        return HttpExporter(endpoint)
    raise ConfigError(f"{_PROTOCOL} must be grpc or http/protobuf, not {protocol!r}")


def _describe_service() -> Resource:
    """The resource that the OTEL_ variables describe. If they name no service, it is Shoal."""
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "shoal"}))
    return Resource({SERVICE_VERSION: version("shoal")}).merge(resource)


def _shut_down(provider: TracerProvider, exporter: SpanExporter) -> None:
    """Export the spans that are left. The SDK would wait 30 s for a collector that is down, and takes no limit."""
    flush = threading.Thread(target=provider.shutdown, name="shoal-flush-spans", daemon=True)
    flush.start()
    flush.join(_FLUSH_SECONDS)
    if flush.is_alive():
        _log.warning("The last spans are dropped: the collector did not take them within %g s", _FLUSH_SECONDS)
        exporter.shutdown()

"""The monitoring routes: /metrics, the live page at /, and the private routes under /live/ that the page loads."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import TYPE_CHECKING

import msgspec
from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from shoal.api.monitoring.cluster_metrics import ClusterMetrics

if TYPE_CHECKING:
    from shoal.api.frontend import Frontend
    from shoal.api.server.admission import Admission

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_FILES = {
    "/": ("index.html", "text/html"),
    "/live/page.css": ("page.css", "text/css"),
    "/live/icon.svg": ("icon.svg", "image/svg+xml"),
    "/live/common.js": ("common.js", "text/javascript"),
    "/live/dashboard.js": ("dashboard.js", "text/javascript"),
    "/live/prompt.js": ("prompt.js", "text/javascript"),
}
# With trusted types required and none allowed, a browser refuses to turn any string into markup.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _serve_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def serve() -> Response:
        content = (files("shoal.api.monitoring") / "page" / name).read_bytes()
        return Response(content, headers=_HEADERS, media_type=media_type)

    return serve


def add_monitoring_routes(app: FastAPI, frontend: "Frontend", admission: "Admission") -> None:
    shared = frontend.shared_metrics

    @app.get("/metrics")
    async def metrics() -> Response:
        cluster = ClusterMetrics(await frontend.status())
        requests = await shared.collector() if shared else frontend.metrics.registry
        text = generate_latest(requests) + generate_latest(cluster)
        return Response(text, media_type=_PROMETHEUS_TEXT)

    @app.get("/live/state", include_in_schema=False)
    async def state() -> Response:
        recent = await shared.summary() if shared else frontend.metrics.summary()
        content = {"status": await frontend.status(), "recent": recent, "why_not_ready": admission.why_not_ready}
        return Response(msgspec.json.encode(content), headers=_HEADERS, media_type="application/json")

    for path, (name, media_type) in _FILES.items():
        app.add_api_route(path, _serve_file(name, media_type), include_in_schema=False)

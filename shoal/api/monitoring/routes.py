"""/metrics, the live page at /, and what that page loads."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from shoal.api.monitoring.cluster_metrics import ClusterMetrics
from shoal.errors import EngineError

if TYPE_CHECKING:
    from shoal.api.frontend import Frontend

_STATUS_TIMEOUT = 5.0  # half of what Prometheus allows a scrape by default
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_FILES = {
    "/": ("index.html", "text/html"),
    "/live/page.css": ("page.css", "text/css"),
    "/live/icon.svg": ("icon.svg", "image/svg+xml"),
    "/live/common.js": ("common.js", "text/javascript"),
    "/live/board.js": ("board.js", "text/javascript"),
    "/live/prompt.js": ("prompt.js", "text/javascript"),
}
# With trusted types required and none allowed, a browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


async def _read_status(frontend: "Frontend") -> tuple[dict[str, Any] | None, str | None]:
    """The status, or why there is none. What the door measures matters most while the cluster is in trouble."""
    try:
        return await asyncio.wait_for(frontend.status(), _STATUS_TIMEOUT), None
    except TimeoutError:
        return None, f"the controller did not answer within {_STATUS_TIMEOUT:g} s"
    except EngineError as error:
        return None, str(error)


def _serve_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def serve() -> Response:
        content = (files("shoal.api.monitoring") / "page" / name).read_bytes()
        return Response(content, headers=_HEADERS, media_type=media_type)

    return serve


def add_routes(app: FastAPI, frontend: "Frontend") -> None:
    @app.get("/metrics")
    async def metrics() -> Response:
        status, _ = await _read_status(frontend)
        cluster = ClusterMetrics(frontend.metrics.model_name, status)
        text = generate_latest(frontend.metrics.registry) + generate_latest(cluster)
        return Response(text, media_type=_PROMETHEUS_TEXT)

    @app.get("/live/state", include_in_schema=False)
    async def state() -> Response:
        status, problem = await _read_status(frontend)
        content = {"status": status, "problem": problem, "recent": frontend.metrics.summary()}
        return Response(msgspec.json.encode(content), headers=_HEADERS, media_type="application/json")

    for path, (name, media_type) in _FILES.items():
        app.add_api_route(path, _serve_file(name, media_type), include_in_schema=False)

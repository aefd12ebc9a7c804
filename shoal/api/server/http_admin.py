"""The check on HTTP routes that change what a server serves."""

from fastapi import Request

from shoal.api.protocol.errors import HttpError
from shoal.api.server.auth import is_authorised
from shoal.config import ServerConfig
from shoal.errors import AccessError


def require_admin(config: ServerConfig, request: Request) -> None:
    """Raise unless the request has the admin key, and does not come from a web page."""
    header, x_api_key = request.headers.get("authorization", ""), request.headers.get("x-api-key", "")
    if not is_authorised(config, header, x_api_key=x_api_key, admin=True):
        message = "this needs the server's admin key, as 'Authorization: Bearer KEY'"
        raise HttpError(message, 403) if config.api_key else AccessError(message)
    if "origin" in request.headers:  # any site's page can send a POST without a body, with no CORS preflight
        raise HttpError("this route cannot be called from a web page", 403)

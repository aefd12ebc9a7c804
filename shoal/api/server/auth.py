"""Authentication by API key and admin key, for both the HTTP and the gRPC server."""

import base64
import secrets

from shoal.config import ServerConfig


def _key_from_header(header: str) -> bytes:
    """The key in an Authorization header: `Bearer KEY` or, as a browser sends it, the password of `Basic`."""
    scheme, _, value = header.strip().partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def is_authorised(config: ServerConfig, header: str, *, x_api_key: str = "", admin: bool = False) -> bool:
    """Whether an Authorization header permits a request, or with `admin` an administrative one.

    The key may instead be in an `x-api-key` header, where Anthropic's clients send it. The admin key permits both
    kinds of request. If the server has no admin key, the API key does.
    """
    needed = (admin and config.admin_key) or config.api_key
    if not needed:
        return True
    presented = (_key_from_header(header), x_api_key.encode(errors="replace"))
    keys = [key.encode() for key in (needed, config.admin_key) if key]
    return any(secrets.compare_digest(each, key) for each in presented for key in keys)

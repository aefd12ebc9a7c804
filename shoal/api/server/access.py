"""Who may call: keys in an Authorization header, for both doors."""

import base64
import secrets

from shoal.config import ServerConfig


def _presented(header: str) -> bytes:
    """`Bearer KEY`; or, as a browser sends it, `Basic` with the key for a password."""
    scheme, _, value = header.strip().partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def is_allowed(config: ServerConfig, header: str, *, admin: bool = False) -> bool:
    """The admin key opens everything. Without one, the API key does."""
    needed = (admin and config.admin_key) or config.api_key
    if not needed:
        return True
    presented = _presented(header)
    return any(secrets.compare_digest(presented, key.encode()) for key in (needed, config.admin_key) if key)

"""The server's ports: opening them, and what must be checked before it listens."""

import contextlib
import ipaddress
import logging
import resource
import socket
import ssl

from shoal.cluster.sockets import address_family
from shoal.config import EngineConfig, ServerConfig
from shoal.errors import ConfigError

_log = logging.getLogger("shoal")
_MAX_OPEN_FILES = 65_536


def bracketed(host: str) -> str:
    """A host as it stands before a port."""
    return f"[{host}]" if ":" in host else host


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=address_family(host))
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port} ({error.strerror}): change --host or {flag}") from None


def reserve_shared_port(host: str, port: int, flag: str) -> socket.socket:
    """A socket that holds a free port without listening, so that processes with SO_REUSEPORT can all listen on it."""
    with listen(host, port, flag) as probe:
        address = probe.getsockname()
    holder = socket.socket(address_family(host))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind(address)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or another command would find the port free
    return holder


def trusts_its_admins(config: ServerConfig) -> bool:
    """Whether only those who may replace the model can make admin calls: they have a key, or are on this machine."""
    return bool(config.admin_key) or (not config.api_key and _is_loopback(config.host))


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(host, None, address_family(host))[0][4][0]).is_loopback


def check_before_loading(engine: EngineConfig, config: ServerConfig) -> None:
    """Refuse bad ports, certificates and event settings now, before the model takes its time to load."""
    with listen(config.host, config.port, "--port"), listen(config.host, config.grpc_port, "--grpc-port"):
        if engine.enable_weight_updates and not trusts_its_admins(config):
            raise ConfigError("enable_weight_updates would let any client replace the weights: set --admin-key")
        if not config.api_key and not _is_loopback(config.host):
            _log.warning(
                "Warning: whoever can reach %s can use this server and read its prompts. Set --api-key.", config.host
            )
    if config.kv_events_endpoint and not engine.kv_cache_config.event_buffer_max_size:
        raise ConfigError("kv_events_endpoint needs KV events: set event_buffer_max_size above 0")
    if config.ssl_certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.ssl_certfile, config.ssl_keyfile, b"")
        except OSError as error:
            raise ConfigError(
                f"ssl_certfile and ssl_keyfile must be a PEM certificate and its key, without a password: {error}"
            ) from None


def raise_open_file_limit() -> None:
    """Each stream is an open file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))


def log_addresses(model_name: str, config: ServerConfig, port: int, grpc_port: int) -> None:
    host, scheme = bracketed(config.host), "https" if config.ssl_certfile else "http"
    _log.info("Serving %s: HTTP on %s://%s:%d, gRPC on %s:%d", model_name, scheme, host, port, host, grpc_port)

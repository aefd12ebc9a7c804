"""`shoal serve`: the front end, the HTTP server and the gRPC server, on one event loop."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import resource
import signal
import socket
import ssl
from collections.abc import Iterator

import uvicorn
import uvloop

from shoal.api.frontend import Frontend
from shoal.api.server.admission import Admission
from shoal.api.server.grpc_server import GrpcServer
from shoal.api.server.http_server import create_app
from shoal.api.server.zmq_events import ZmqPublisher
from shoal.config import EngineConfig, ServerConfig
from shoal.errors import ConfigError

_log = logging.getLogger("shoal")
_SHUTDOWN_GRACE_SECONDS = 1  # for the streams that outlast the drain to send their error
_MAX_OPEN_FILES = 65_536


class _HttpServer(uvicorn.Server):
    """uvicorn without its signal handlers: `_serve` handles signals, since they stop the gRPC server too."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port} ({error.strerror}): change --host or {flag}") from None


def _check_before_loading(engine: EngineConfig, config: ServerConfig) -> None:
    """Refuse bad ports, certificates and event settings now, before the model takes its time to load."""
    with _listen(config.host, config.port, "--port") as probe, _listen(config.host, config.grpc_port, "--grpc-port"):
        is_local = ipaddress.ip_address(probe.getsockname()[0]).is_loopback
        if engine.enable_weight_updates and not config.admin_key and (config.api_key or not is_local):
            raise ConfigError("enable_weight_updates would let any client replace the weights: set --admin-key")
        if not config.api_key and not is_local:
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


def serve(engine: EngineConfig, config: ServerConfig) -> None:
    """Start the engine, and serve it until SIGINT or SIGTERM. SIGTERM first lets open requests finish."""
    _check_before_loading(engine, config)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each stream is an open file
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
    with contextlib.ExitStack() as cleanup:
        frontend, publisher = Frontend(cleanup, engine), None
        if config.kv_events_endpoint:
            num_workers = frontend.supervisor.state.num_workers
            publisher = ZmqPublisher(cleanup, config, engine.kv_cache_config, num_workers)
        listener = cleanup.enter_context(_listen(config.host, config.port, "--port"))
        gc.freeze()  # or each full collection would walk torch's and transformers' objects, while streams wait
        uvloop.run(_serve(frontend, config, listener, publisher))


async def _serve(
    frontend: Frontend, config: ServerConfig, listener: socket.socket, publisher: ZmqPublisher | None
) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    host = f"[{config.host}]" if ":" in config.host else config.host
    admission = Admission(frontend, config)
    grpc_server = GrpcServer(frontend, config, admission, f"{host}:{config.grpc_port}")
    http_config = uvicorn.Config(
        create_app(frontend, config, admission),
        log_level="warning",
        ws="none",
        backlog=4096,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
    )
    http_server = _HttpServer(http_config)
    async with asyncio.TaskGroup() as group:
        engine_tasks = [group.create_task(frontend.run())]
        if publisher:
            engine_tasks.append(group.create_task(publisher.run(frontend.supervisor.events())))
        group.create_task(http_server.serve([listener]))
        await grpc_server.start()
        url = f"{'https' if config.ssl_certfile else 'http'}://{host}:{listener.getsockname()[1]}"
        _log.info("Serving %s: HTTP on %s, gRPC on %s:%d", frontend.model_name, url, host, grpc_server.port)

        received = await signals.get()
        admission.start_draining()
        await grpc_server.announce_shutdown()
        if received == signal.SIGTERM and not admission.idle.is_set():
            _log.info("Draining for up to %g s", config.drain_timeout)
            waiters = [asyncio.ensure_future(admission.idle.wait()), asyncio.ensure_future(signals.get())]
            await asyncio.wait(waiters, timeout=config.drain_timeout, return_when=asyncio.FIRST_COMPLETED)
        for task in engine_tasks:
            task.cancel()  # this ends the open streams with an error
        http_server.should_exit = True
        await grpc_server.stop(_SHUTDOWN_GRACE_SECONDS)

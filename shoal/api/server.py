"""`shoal serve`: the frontend and both network doors, on one event loop."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop

from shoal.api.frontend import Frontend
from shoal.api.grpc_server import GrpcServer
from shoal.api.http_server import create_app
from shoal.api.zmq_events import ZmqPublisher
from shoal.config import EngineConfig, ServerConfig
from shoal.errors import ConfigError, EngineError

_log = logging.getLogger("shoal")
_GRACE_SECONDS = 2


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they stop both doors, so they are not uvicorn's to handle


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port} ({error.strerror}): change --host or {flag}") from None


def serve(engine: EngineConfig, config: ServerConfig) -> None:
    """Returns after SIGINT or SIGTERM. Raises if the engine is lost, so that whatever runs it can restart it."""
    with contextlib.ExitStack() as cleanup:
        # A port that is taken should be found before the model is loaded.
        with _listen(config.host, config.port, "--port"), _listen(config.host, config.grpc_port, "--grpc-port"):
            pass
        if config.kv_events_endpoint and not engine.kv_cache_config.event_buffer_max_size:
            raise ConfigError("kv_events_endpoint needs KV events: set event_buffer_max_size above 0")
        frontend, publisher = Frontend(cleanup, engine), None
        if config.kv_events_endpoint:
            publisher = ZmqPublisher(cleanup, config, engine.kv_cache_config, frontend.supervisor.ranks)
        listener = cleanup.enter_context(_listen(config.host, config.port, "--port"))
        uvloop.run(_serve(frontend, config, listener, publisher))


async def _serve(
    frontend: Frontend, config: ServerConfig, listener: socket.socket, publisher: ZmqPublisher | None
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    host = f"[{config.host}]" if ":" in config.host else config.host
    grpc_server = GrpcServer(frontend, f"{host}:{config.grpc_port}")
    http_server = _HttpServer(
        uvicorn.Config(create_app(frontend), log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS + 1)
    )
    running = asyncio.create_task(frontend.supervisor.run())
    running.add_done_callback(lambda _: stop.set())
    if publisher:
        publishing = asyncio.create_task(publisher.run(frontend.supervisor.events()))
        running.add_done_callback(lambda _: publishing.cancel())
    http = asyncio.create_task(http_server.serve([listener]))
    await grpc_server.start()
    ports = (listener.getsockname()[1], grpc_server.port)
    _log.info("Serving %s: HTTP on http://%s:%d, gRPC on %s:%d", frontend.model_name, host, ports[0], host, ports[1])

    await stop.wait()
    lost = running.done()
    http_server.should_exit = True
    asyncio.get_running_loop().call_later(_GRACE_SECONDS, running.cancel)  # which ends open streams with an error
    await asyncio.gather(http, grpc_server.stop(_GRACE_SECONDS))
    if lost:
        running.result()
        raise EngineError(frontend.supervisor.failure)

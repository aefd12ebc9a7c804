"""`shoal serve`: the front end, the HTTP server and the gRPC server, on one event loop."""

import asyncio
import contextlib
import gc
import logging
import socket
from collections.abc import Callable, Iterator
from functools import partial

import uvicorn
import uvloop

from shoal.api.frontend import Frontend
from shoal.api.server import listeners
from shoal.api.server.admission import Admission
from shoal.api.server.delivery import deliver_answers
from shoal.api.server.grpc_server import GrpcServer
from shoal.api.server.http_responses import with_direct_send
from shoal.api.server.http_server import create_app
from shoal.api.server.shutdown import Shutdown
from shoal.api.server.zmq_events import ZmqPublisher
from shoal.cluster.heap import trim_heap_periodically
from shoal.config import EngineConfig, ServerConfig
from shoal.errors import EngineError

_log = logging.getLogger("shoal")
_SHUTDOWN_GRACE_SECONDS = 1  # for the streams that outlast the drain to send their error
_RESUBSCRIBE_SECONDS = 1.0
# A step's outputs are about ten objects for each stream. Below this number, they are freed without a collection.
_YOUNG_OBJECTS = 20_000


class _HttpServer(uvicorn.Server):
    """uvicorn without its signal handlers: a signal must stop the gRPC server too."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def serve(engine: EngineConfig, config: ServerConfig) -> None:
    """Start the engine in this process, and serve it until SIGINT or SIGTERM. SIGTERM lets open requests finish."""
    listeners.check_before_loading(engine, config)
    listeners.raise_open_file_limit()
    with contextlib.ExitStack() as cleanup:
        frontend = Frontend(cleanup, engine)
        publisher = open_publisher(cleanup, frontend, config)
        listener = cleanup.enter_context(listeners.listen(config.host, config.port, "--port"))
        announce = partial(listeners.log_addresses, frontend.model_name, config, listener.getsockname()[1])

        async def serve_until_signal() -> None:
            shutdown = Shutdown()
            shutdown.follow_signals()
            await run_servers(frontend, config, listener, publisher, shutdown, announce)

        uvloop.run(serve_until_signal())


def open_publisher(cleanup: contextlib.ExitStack, frontend: Frontend, config: ServerConfig) -> ZmqPublisher | None:
    if not config.kv_events_endpoint:
        return None
    state = frontend.supervisor.state
    return ZmqPublisher(cleanup, config, state.config.kv_cache_config, state.num_workers)


async def _publish(publisher: ZmqPublisher, frontend: Frontend) -> None:
    """Publish KV events. If a supervisor in another process is lost, begin again with its successor's snapshots."""
    while True:
        try:
            await publisher.run(frontend.supervisor.events())
        except* EngineError:
            await asyncio.sleep(_RESUBSCRIBE_SECONDS)


async def run_servers(
    frontend: Frontend,
    config: ServerConfig,
    listener: socket.socket,
    publisher: ZmqPublisher | None,
    shutdown: Shutdown,
    on_listening: Callable[[int], None],
) -> None:
    """Serve HTTP on `listener`, and gRPC, until `shutdown` says so. `on_listening` is given the gRPC port."""
    gc.freeze()  # or each full collection would walk torch's and transformers' objects, while streams wait
    gc.set_threshold(_YOUNG_OBJECTS)
    admission = Admission(frontend, config)
    grpc_server = GrpcServer(frontend, config, admission, f"{listeners.bracketed(config.host)}:{config.grpc_port}")
    http_config = uvicorn.Config(
        with_direct_send(create_app(frontend, config, admission, listener)),
        log_level="warning",
        ws="none",
        backlog=4096,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
    )
    http_server = _HttpServer(http_config)
    async with asyncio.TaskGroup() as group:
        engine_tasks = [group.create_task(frontend.run()), group.create_task(trim_heap_periodically())]
        if publisher:
            engine_tasks.append(group.create_task(_publish(publisher, frontend)))
        group.create_task(http_server.serve([listener]))
        await grpc_server.start()
        on_listening(grpc_server.port)

        await shutdown.begun.wait()
        admission.start_draining()
        await grpc_server.announce_shutdown()
        grace = config.drain_timeout + _SHUTDOWN_GRACE_SECONDS
        if shutdown.leaves_ports:
            for server in http_server.servers:
                server.close()
            for connection in list(http_server.server_state.connections):
                connection.shutdown()  # it closes after its current response, if any
            group.create_task(grpc_server.stop(grace))
        if not shutdown.at_once.is_set():
            _log.info("Draining for up to %g s", config.drain_timeout)
            delivery = deliver_answers(admission, http_server, grpc_server, grace)
            waiters = [asyncio.ensure_future(each) for each in (delivery, shutdown.at_once.wait())]
            await asyncio.wait(waiters, timeout=config.drain_timeout, return_when=asyncio.FIRST_COMPLETED)
        for task in engine_tasks:
            task.cancel()  # this ends the open streams with an error
        http_server.should_exit = True
        await grpc_server.stop(_SHUTDOWN_GRACE_SECONDS)

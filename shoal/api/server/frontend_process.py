"""A front end in a process of its own. The launcher starts it, and it ends when the launcher does."""

import asyncio
import signal
import socket
from contextlib import ExitStack
from dataclasses import dataclass

import uvloop

from shoal.api.console_log import log_to_console
from shoal.api.frontend import Frontend
from shoal.api.server.serve import open_publisher, run_servers
from shoal.api.server.shutdown import Shutdown
from shoal.cluster.remote.client import SupervisorClient
from shoal.cluster.remote.connection import Connection
from shoal.cluster.sockets import Endpoint
from shoal.config import ServerConfig
from shoal.errors import ShoalError


@dataclass(frozen=True)
class FrontendArguments:
    """Launcher to front end, at its start."""

    config: ServerConfig  # with the gRPC port that the launcher has reserved
    endpoint: Endpoint
    node: str
    listener: socket.socket  # for HTTP; all front ends of a launcher accept from it
    publishes_events: bool  # over ZeroMQ; only one front end can bind those ports


class _LauncherCalls:
    """The handler of the connection to the launcher."""

    def __init__(self, shutdown: Shutdown, client: SupervisorClient) -> None:
        self.drain, self.stop = shutdown.drain, shutdown.stop
        self._client = client

    def on_supervisor_restart(self, endpoint: Endpoint) -> None:
        self._client.endpoint = endpoint


def main(arguments: FrontendArguments, to_launcher: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which says what to do
    log_to_console()
    uvloop.run(_serve(arguments, to_launcher))


async def _serve(arguments: FrontendArguments, to_launcher: socket.socket) -> None:
    shutdown, client = Shutdown(), SupervisorClient(arguments.endpoint, arguments.node)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: shutdown.drain(leaves_ports=True))
    launcher = await Connection.of_socket(to_launcher, timeout=float("inf"))  # a frozen launcher harms no request
    listening = asyncio.create_task(launcher.run(_LauncherCalls(shutdown, client)))
    listening.add_done_callback(lambda _: shutdown.stop())

    def on_listening(_: int) -> None:
        client.announce()
        launcher.notify("on_serving")

    with ExitStack() as cleanup:
        try:
            await client.start()
            frontend = await asyncio.to_thread(Frontend, cleanup, client)
            publisher = open_publisher(cleanup, frontend, arguments.config) if arguments.publishes_events else None
        except ShoalError as error:
            return launcher.notify("on_refusal", error)
        await run_servers(frontend, arguments.config, arguments.listener, publisher, shutdown, on_listening)

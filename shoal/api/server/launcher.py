"""The launcher: `shoal serve` with its front ends in processes of their own, which it replaces when they die.

It takes no requests itself. Without a name for the cluster, it also runs the supervisor, so all ends with the command.
"""

import asyncio
import logging
import multiprocessing
import socket
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import uvloop

from shoal.api.served_model import ModelFiles
from shoal.api.server import frontend_process, listeners
from shoal.api.server.frontend_process import FrontendArguments
from shoal.api.server.shutdown import Shutdown
from shoal.cluster.backoff import MAX_BACKOFF_SECONDS, next_backoff
from shoal.cluster.remote.connection import Connection
from shoal.cluster.remote.named_cluster import NamedCluster
from shoal.cluster.remote.server import SupervisorServer
from shoal.cluster.runtime.ray_session import node_address
from shoal.cluster.sockets import Endpoint
from shoal.cluster.supervision.supervisor import Supervisor
from shoal.config import EngineConfig, ServerConfig
from shoal.errors import EngineError, ShoalError
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_EXIT_SECONDS = 5.0  # for a front end whose connection has closed, before it is killed
_STOP_SECONDS = 10.0  # for the front ends to stop, beyond any drain

# Runs for as long as the cluster does, and reports each new endpoint of its supervisor.
_FollowCluster = Callable[[Callable[[Endpoint], None]], Coroutine[Any, Any, None]]


def launch(engine: EngineConfig, config: ServerConfig) -> None:
    """Start a cluster, or with `config.name` find it if it is running, and serve it until a signal."""
    listeners.check_before_loading(engine, config)
    listeners.raise_open_file_limit()
    with ExitStack() as cleanup:
        if config.name:
            cluster = NamedCluster.start(cleanup, config.name, engine, lambda: _checked_checkpoint(engine))
            return _run(cleanup, config, cluster.config, cluster.endpoint, cluster.follow)
        files = ModelFiles(engine, Checkpoint.from_config(engine))
        server = SupervisorServer(cleanup, Supervisor(cleanup, engine, files.checkpoint, files.tokenizer), "127.0.0.1")
        del files
        _run(cleanup, config, engine, server.endpoint, lambda _: server.run())


def join(ray_address: str | None, config: ServerConfig) -> None:
    """Serve the running cluster that `config.join` names, until a signal."""
    assert config.join
    listeners.raise_open_file_limit()
    with ExitStack() as cleanup:
        cluster = NamedCluster.join(cleanup, config.join, ray_address)
        listeners.check_before_loading(cluster.config, config)
        _run(cleanup, config, cluster.config, cluster.endpoint, cluster.follow)


def _checked_checkpoint(engine: EngineConfig) -> Checkpoint:
    files = ModelFiles(engine, Checkpoint.from_config(engine))
    files.tokenizer.result()
    return files.checkpoint


def _run(
    cleanup: ExitStack, config: ServerConfig, engine: EngineConfig, endpoint: Endpoint, follow: _FollowCluster
) -> None:
    listener = cleanup.enter_context(listeners.listen(config.host, config.port, "--port"))
    grpc_port = cleanup.enter_context(listeners.reserve_shared_port(config.host, config.grpc_port, "--grpc-port"))
    config = replace(config, port=listener.getsockname()[1], grpc_port=grpc_port.getsockname()[1])
    arguments = FrontendArguments(config, endpoint, node_address(), listener, publishes_events=False)
    uvloop.run(_Launcher(arguments, engine.model_names[0]).run(follow))


class _FrontendHandle:
    """The launcher's handle on one front-end process, and the handler of that process's calls."""

    def __init__(self, arguments: FrontendArguments, on_serving: Callable[[], None]) -> None:
        self.connection: Connection | None = None
        self.has_served = False
        self.refusal: ShoalError | None = None
        self._timeout = arguments.endpoint.timeout
        self._on_serving = on_serving
        self._socket, theirs = socket.socketpair()
        self.process = multiprocessing.get_context("spawn").Process(
            target=frontend_process.main, args=(arguments, theirs)
        )
        with theirs:
            self.process.start()

    def on_serving(self) -> None:
        self.has_served = True
        self._on_serving()

    def on_refusal(self, error: ShoalError) -> None:
        self.refusal = error

    async def wait_until_gone(self, on_connected: Callable[[Connection], None]) -> str:
        """Wait until the process exits or freezes, and say which. It is dead when this returns or is cancelled."""
        try:
            self.connection = await Connection.of_socket(self._socket, self._timeout)
            on_connected(self.connection)
            await self.connection.run(self)
            if not self.connection.has_timed_out:
                await asyncio.to_thread(self.process.join, _EXIT_SECONDS)
            code = self.process.exitcode
        finally:
            self.process.kill()
            self.process.join()
        return "it froze" if code is None else f"it got signal {-code}" if code < 0 else f"it exited with status {code}"


class _Launcher:
    """Keeps `api_server_count` front ends running."""

    def __init__(self, arguments: FrontendArguments, model_name: str) -> None:
        self._arguments = arguments
        self._model_name = model_name
        self._count = arguments.config.api_server_count or 1
        self._frontends: dict[int, _FrontendHandle] = {}  # by index
        self._has_served = False  # all front ends have, once
        self._refusal: ShoalError | None = None
        self._shutdown = Shutdown()

    async def run(self, follow: _FollowCluster) -> None:
        self._shutdown.follow_signals()
        async with asyncio.TaskGroup() as group:
            cluster = group.create_task(follow(self._on_supervisor_restart))
            cluster.add_done_callback(lambda _: self._shutdown.stop())
            keepers = [group.create_task(self._keep_running(index)) for index in range(self._count)]
            await self._shutdown.begun.wait()
            self._notify_all("drain")
            stopping = group.create_task(self._stop_when_asked())
            await asyncio.wait(keepers, timeout=self._arguments.config.drain_timeout + _STOP_SECONDS)
            for task in (*keepers, stopping, cluster):
                task.cancel()
        if self._refusal:
            raise self._refusal

    async def _stop_when_asked(self) -> None:
        await self._shutdown.at_once.wait()
        self._notify_all("stop")
        for frontend in self._frontends.values():
            if not frontend.has_served:
                frontend.process.kill()

    async def _keep_running(self, index: int) -> None:
        backoff = 0.0
        while not self._shutdown.begun.is_set():
            arguments = replace(self._arguments, publishes_events=index == 0)
            try:
                frontend = self._frontends[index] = _FrontendHandle(arguments, self._on_serving)
            except OSError as error:  # the machine is out of memory or of processes, for now
                _log.error("A front end's process could not be started: %s", error)
                await self._wait(MAX_BACKOFF_SECONDS)
                continue
            reason = await frontend.wait_until_gone(self._catch_up)
            if self._shutdown.begun.is_set():
                return
            if not (self._has_served or frontend.has_served):
                self._refusal = frontend.refusal or EngineError(f"a front end did not start: {reason}")
                return self._shutdown.stop()
            _log.error("The front end with pid %s is replaced: %s", frontend.process.pid, frontend.refusal or reason)
            backoff = 0 if frontend.has_served else next_backoff(backoff)
            await self._wait(backoff)

    async def _wait(self, seconds: float) -> None:
        """Wait so long, or until a shutdown begins."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._shutdown.begun.wait(), seconds)

    def _catch_up(self, connection: Connection) -> None:
        """Tell a new front end what has happened since it was started."""
        connection.notify("on_supervisor_restart", self._arguments.endpoint)
        if self._shutdown.begun.is_set():
            connection.notify("stop")

    def _on_serving(self) -> None:
        if not self._has_served and sum(each.has_served for each in self._frontends.values()) == self._count:
            self._has_served, config = True, self._arguments.config
            listeners.log_addresses(self._model_name, config, config.port, config.grpc_port)

    def _on_supervisor_restart(self, endpoint: Endpoint) -> None:
        self._arguments = replace(self._arguments, endpoint=endpoint)
        self._notify_all("on_supervisor_restart", endpoint)

    def _notify_all(self, method: str, *arguments: object) -> None:
        for frontend in self._frontends.values():
            if frontend.connection:
                frontend.connection.notify(method, *arguments)

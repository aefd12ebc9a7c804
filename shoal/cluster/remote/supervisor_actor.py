"""The supervisor actor: the process that owns a named cluster, on Ray's head node.

It is detached, so it outlives the command that created it. It owns every other actor, so none outlives it. If it dies,
Ray starts it again, and it starts new workers from the record that it keeps in Ray's key-value store.
"""

import asyncio
import logging
import os
import pickle
import threading
import time
import uuid
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from logging.handlers import RotatingFileHandler

import ray
import uvloop

from shoal.cluster.remote.connection import SHOAL_VERSION
from shoal.cluster.remote.messages import SharedState
from shoal.cluster.remote.server import SupervisorServer
from shoal.cluster.runtime import ray_internals
from shoal.cluster.sockets import Endpoint
from shoal.cluster.supervision.lora_registry import read_lora_modules
from shoal.cluster.supervision.supervisor import Supervisor
from shoal.config import EngineConfig
from shoal.errors import ConfigError, EngineError, RequestError, ShoalError
from shoal.training import FIRST_WEIGHT_VERSION
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_KEPT_LOG_LINES = 1000
_LOG_FILE_BYTES = 16 << 20
_RETRY_SECONDS = 5.0
_REFUSAL_SECONDS = 10.0  # for which a failed first start can be asked for its reason
_STOP_SECONDS = 15.0

LogCursor = tuple[str, int]  # (the id of one run of the actor, the number of lines that it had logged)


@dataclass(frozen=True)
class _Record:
    """What a restarted supervisor takes over from the one before it."""

    config: EngineConfig
    checkpoint: Checkpoint
    num_workers: int | None
    weight_version: str = FIRST_WEIGHT_VERSION
    weights: bytes = b""  # the hash of the checkpoint that has that version
    num_updates: int = 0  # a trainer's updates; the latest is lost with the supervisor that held it


@dataclass(frozen=True)
class SupervisorReport:
    """The answer to `SupervisorActor.poll`."""

    creator: str  # the id that the creating command gave
    first_config: EngineConfig
    config: EngineConfig  # as rolls have changed it
    endpoint: Endpoint | None  # None while the workers start
    refusal: ShoalError | None  # why the cluster did not start
    log: list[tuple[int, str]]  # (level, message)
    cursor: LogCursor


def record_key(actor: ray.actor.ActorHandle) -> str:  # type: ignore[type-arg]
    return f"shoal-supervisor-{ray_internals.actor_id(actor)}"


class _LogBuffer(logging.Handler):
    """Keeps the latest lines of the log, for each `shoal serve` of the cluster to print."""

    def __init__(self) -> None:
        super().__init__()
        self._run = uuid.uuid4().hex
        self._numbers = count(1)
        self._lines: deque[tuple[int, int, str]] = deque(maxlen=_KEPT_LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((next(self._numbers), record.levelno, self.format(record)))

    def read(self, cursor: LogCursor | None) -> tuple[list[tuple[int, str]], LogCursor]:
        seen, lines = cursor[1] if cursor and cursor[0] == self._run else 0, self._lines.copy()
        new = [(level, message) for number, level, message in lines if number > seen]
        return new, (self._run, lines[-1][0] if lines else 0)


def _reduced(config: EngineConfig) -> EngineConfig:
    """The settings for a restart that has failed before: the fewest workers, and the adapters that can be read."""
    readable = []
    for module in config.lora_modules:
        try:
            read_lora_modules(replace(config, lora_modules=(module,)))
            readable.append(module)
        except ConfigError as error:
            _log.error("The cluster goes on without an adapter: %s", error)
    workers = config.workers if config.expert_parallel else config.fewest_workers
    return replace(config, workers=workers, lora_modules=tuple(readable))


async def _serve_until(stop_requested: Future[None], server: SupervisorServer, num_workers: int | None) -> None:
    serving = asyncio.create_task(server.run())
    if num_workers and num_workers > server.supervisor.state.target_workers:
        with suppress(RequestError):
            await server.supervisor.scale(num_workers)
    await asyncio.wait((serving, asyncio.wrap_future(stop_requested)), return_when=asyncio.FIRST_COMPLETED)
    serving.cancel()
    with suppress(asyncio.CancelledError):
        await serving


class SupervisorActor:
    """Runs a `SupervisorServer` on a thread of its own, so that its calls are answered while the workers load."""

    def __init__(self, creator: str, config: EngineConfig, checkpoint: Checkpoint, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._creator, self._first_config = creator, config
        self._handle = ray.get_runtime_context().current_actor
        self._key = record_key(self._handle)
        stored = ray_internals.kv_get(self._key)
        self._has_served = stored is not None
        self._record: _Record = pickle.loads(stored) if stored else _Record(config, checkpoint, config.workers)
        self._endpoint: Endpoint | None = None
        self._refusal: ShoalError | None = None
        self._stop_requested: Future[None] = Future()
        self._log = _LogBuffer()
        log_file = ray_internals.logs_dir() / f"shoal-supervisor-{os.getpid()}.log"
        file = RotatingFileHandler(log_file, maxBytes=_LOG_FILE_BYTES, backupCount=1, delay=True)
        file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        _log.handlers, _log.propagate = [self._log, file], False
        _log.setLevel(logging.INFO)
        self._thread = threading.Thread(target=self._run, name="shoal-supervisor", daemon=True)
        self._thread.start()

    def version(self) -> str:
        """Shoal's version. Every version has this method, and `stop`."""
        return SHOAL_VERSION

    def poll(self, cursor: LogCursor | None) -> SupervisorReport:
        configs = (self._first_config, self._record.config)
        return SupervisorReport(self._creator, *configs, self._endpoint, self._refusal, *self._log.read(cursor))

    def stop(self) -> None:
        """Let the workers finish writing to their stores, and end them. The caller then kills this actor."""
        if not self._stop_requested.done():
            self._stop_requested.set_result(None)
        if self._endpoint:
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        if self._has_served:
            _log.error("The supervisor has been restarted, and is starting new workers")
        config = replace(self._record.config, workers=(num_workers := self._record.num_workers))
        while not self._stop_requested.done():
            try:
                with ExitStack() as cleanup:
                    uvloop.run(_serve_until(self._stop_requested, self._start(cleanup, config), num_workers))
            except Exception as error:
                if not self._has_served:
                    return self._refuse(error)
                if self._endpoint:
                    _log.exception("The supervisor has failed")
                    os._exit(1)  # and Ray restarts it
                _log.error("The workers did not start, so the fewest are started first: %s", error)
                config = _reduced(config)
                time.sleep(_RETRY_SECONDS)

    def _refuse(self, error: Exception) -> None:
        """Report why the first start failed, and then end, in case the creating command has gone and cannot end it."""
        if not isinstance(error, ShoalError):
            _log.exception("The supervisor has failed")
            error = EngineError(f"the supervisor did not start: {type(error).__name__}: {error}")
        self._refusal = error
        time.sleep(_REFUSAL_SECONDS)
        ray.kill(self._handle)

    def _start(self, cleanup: ExitStack, config: EngineConfig) -> SupervisorServer:
        record, validated = self._record, Future[None]()
        validated.set_result(None)
        supervisor = Supervisor(cleanup, config, record.checkpoint, validated, is_restart=self._has_served)
        if self._has_served:
            supervisor.follow_weights(record.weights, record.weight_version)
        server = SupervisorServer(cleanup, supervisor, ray.util.get_node_ip_address(), self._save)
        if server.training and record.num_updates:
            server.training.forget_weights(record.num_updates)
        server.publish_state()
        self._endpoint = server.endpoint
        return server

    def _save(self, state: SharedState) -> None:
        cluster, num_updates = state.cluster, state.training.num_updates if state.training else 0
        num_workers = self._record.num_workers if cluster.is_rolling else cluster.target_workers
        record = _Record(
            cluster.config, cluster.checkpoint, num_workers, cluster.weight_version, cluster.model.weights, num_updates
        )
        if record != self._record or not self._has_served:
            ray_internals.kv_put(self._key, pickle.dumps(record))
            self._record, self._has_served = record, True

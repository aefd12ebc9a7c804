"""Named clusters, from outside: starting one, finding it, following its supervisor, and stopping it."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from shoal.cluster.remote.connection import require_same_version
from shoal.cluster.remote.supervisor_actor import LogCursor, SupervisorActor, SupervisorReport, record_key
from shoal.cluster.runtime import ray_internals
from shoal.cluster.runtime.ray_session import ray_session, uses_private_ray
from shoal.cluster.sockets import Endpoint
from shoal.cluster.supervision.rolling_upgrade import flat_settings
from shoal.config import EngineConfig
from shoal.errors import ConfigError, EngineError
from shoal.tracing import otel_variables
from shoal.worker.loading.checkpoint import Checkpoint

_log = logging.getLogger("shoal")
_NAMESPACE = "shoal"  # of Ray's actor names
_ON_HEAD_NODE = {"node:__internal_head__": 0.001}
_POLL_SECONDS = 0.5
_STOP_TIMEOUT_SECONDS = 20.0


def _connect_to_ray(cleanup: ExitStack, address: str | None) -> None:
    cleanup.enter_context(ray_session("auto" if uses_private_ray(address) else address))


def _find(name: str) -> Any:
    """The supervisor actor of that name, or None."""
    with suppress(ValueError):
        return ray.get_actor(name, _NAMESPACE)
    return None


def _require(name: str) -> Any:
    if actor := _find(name):
        return actor
    names = [
        each["name"] for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == _NAMESPACE
    ]
    known = f"it has {', '.join(sorted(names))}" if names else "start one with `shoal serve MODEL --name NAME`"
    raise ConfigError(f"this Ray cluster has no Shoal cluster named {name}: {known}")


def _kill(actor: Any) -> None:
    ray.kill(actor, no_restart=True)
    ray_internals.kv_delete(record_key(actor))


def stop_cluster(name: str, ray_address: str | None) -> None:
    """Stop a named cluster's workers and its supervisor, whatever its version. Its front ends then exit."""
    with ExitStack() as cleanup:
        _connect_to_ray(cleanup, ray_address)
        actor = _require(name)
        with suppress(RayError):
            ray.get(actor.stop.remote(), timeout=_STOP_TIMEOUT_SECONDS)
        _kill(actor)


def _create(name: str, creator: str, config: EngineConfig, checkpoint: Checkpoint) -> Any:
    """Create the supervisor actor of that name, unless another command just has."""
    lasting = {"lifetime": "detached", "max_restarts": -1, "max_task_retries": -1}
    named = {"name": name, "namespace": _NAMESPACE, "get_if_exists": True}
    options: dict[str, Any] = {"num_cpus": 0, "resources": _ON_HEAD_NODE, **lasting, **named}
    return ray.remote(SupervisorActor).options(**options).remote(creator, config, checkpoint, otel_variables(config))


def _differences(wanted: EngineConfig, running: EngineConfig, ignored: Collection[str]) -> list[str]:
    ours, theirs = flat_settings(wanted), flat_settings(running)
    return [name for name in ours if ours[name] != theirs[name] and name not in ignored]


class NamedCluster:
    """A handle on a named cluster. `start` and `join` block until its workers are ready."""

    config: EngineConfig  # this and `endpoint` are as the supervisor last reported them
    endpoint: Endpoint

    def __init__(self, name: str, actor: Any) -> None:
        self.name = name
        self._actor = actor
        self._cursor: LogCursor | None = None

    @classmethod
    def join(cls, cleanup: ExitStack, name: str, ray_address: str | None) -> "NamedCluster":
        _connect_to_ray(cleanup, ray_address)
        cluster = cls(name, _require(name))
        cluster._wait_until_ready(cluster._first_report())
        return cluster

    @classmethod
    def start(
        cls, cleanup: ExitStack, name: str, config: EngineConfig, pin: Callable[[], Checkpoint]
    ) -> "NamedCluster":
        """Create the cluster, for the checkpoint that `pin` checks and returns; or join it, if it is already there."""
        if uses_private_ray(config.ray_address):
            raise ConfigError(
                "a named cluster outlives this command, so it needs a Ray cluster that does too: start one (see "
                "docs/deploy.md), and set --ray-address"
            )
        _connect_to_ray(cleanup, config.ray_address)
        creator, absolute = uuid.uuid4().hex, config.with_absolute_paths()
        is_creator = not (actor := _find(name))  # until the actor says that another command was quicker
        try:
            cluster = cls(name, actor := actor or _create(name, creator, absolute, pin()))
            report = cluster._first_report()
            if not (is_creator := report.creator == creator):
                cluster._require_same_settings(absolute, report, has_own_name=bool(config.served_model_name))
                _log.info("The cluster %s is already running, so this command adds front ends to it", name)
            cluster._wait_until_ready(report)
        except BaseException:
            if is_creator and actor:
                _kill(actor)
            raise
        return cluster

    def _require_same_settings(self, config: EngineConfig, report: SupervisorReport, *, has_own_name: bool) -> None:
        """The command that created the cluster must work again after a roll, since a process manager repeats it."""
        ignored = {"ray_address", "workers"} | (set() if has_own_name else {"served_model_name"})
        if _differences(config, report.first_config, ignored) and (
            names := _differences(config, report.config, ignored)
        ):
            raise ConfigError(
                f"the cluster {self.name} is already running, with another {' and '.join(names)}: change it with "
                f"`shoal roll`, add front ends with --join {self.name}, or end it with `shoal stop {self.name}`"
            )

    def _get(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except RayError as error:
            raise EngineError(f"the supervisor of {self.name} has been stopped, or did not start: {error}") from None

    def _first_report(self) -> SupervisorReport:
        require_same_version(self._get(self._actor.version.remote()))
        report: SupervisorReport = self._get(self._actor.poll.remote(None))
        return replace(report, log=[]) if report.endpoint else report  # a running cluster's earlier log is old news

    def _wait_until_ready(self, report: SupervisorReport) -> None:
        while not self._take(report):
            if report.refusal:
                raise report.refusal
            time.sleep(_POLL_SECONDS)
            report = self._get(self._actor.poll.remote(self._cursor))

    def _take(self, report: SupervisorReport) -> bool:
        """Print a report's log, and keep its config and its endpoint. Returns whether it has an endpoint."""
        for level, message in report.log:
            _log.log(level, "%s", message)
        self._cursor, self.config = report.cursor, report.config
        if report.endpoint:
            self.endpoint = report.endpoint
        return report.endpoint is not None

    async def follow(self, on_restart: Callable[[Endpoint], None]) -> None:
        """Print the supervisor's log, and report its restarts. Returns when the cluster has been stopped."""
        with suppress(RayActorError):
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                before = self.endpoint
                if self._take(await self._actor.poll.remote(self._cursor)) and self.endpoint != before:
                    on_restart(self.endpoint)
        _log.info("The cluster %s has been stopped", self.name)

"""This process's connection to Ray, shared by all of its engines.

With no address and no enclosing job, Shoal starts a private Ray. It listens on loopback only, contacts no other
machine, and has a home folder and an authentication token of its own. Connecting leaves this process's environment,
signal handlers, random state, limits and logging as they were.
"""

import contextlib
import logging
import os
import resource
import secrets
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import ray

from shoal.cluster.runtime import ray_internals
from shoal.errors import ConfigError, EngineError

_OBJECT_STORE_BYTES = 512 << 20
# With no dashboard, nobody reads Ray's own statistics, and gathering them is a fifth of what an idle engine uses.
_NO_STATISTICS = {"enable_metrics_collection": False, "event_stats": False, "task_events_report_interval_ms": 0}


class _Shared:
    """The state of this process's one connection, which lasts while any `ray_session` is open."""

    lock = threading.RLock()
    ref_count = 0
    is_private = False
    address: str | None = None
    cleanup = contextlib.ExitStack()


def uses_private_ray(address: str | None) -> bool:
    """Whether `ray_session(address)` would run on a private Ray, as opposed to a cluster that is already there."""
    if _Shared.ref_count:
        return _Shared.is_private
    return address is None and not ray.is_initialized() and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ


@contextlib.contextmanager
def ray_session(address: str | None = None, num_actors: int = 2, *, holds_weights: bool = False) -> Iterator[None]:
    """A context in which this process is connected to Ray. A private Ray starts `num_actors` processes in advance.

    With `holds_weights`, its object store has Ray's default size, and not the little that requests and KV blocks need.
    Sessions nest and overlap. The last one to close disconnects, unless the program had called `ray.init` itself.
    """
    _refuse_ray_client(address)
    with _Shared.lock:
        if _Shared.ref_count and address not in (None, _Shared.address):
            raise ConfigError(f"this process already uses another Ray cluster, so it cannot join {address}")
        if not _Shared.ref_count:
            _Shared.is_private, _Shared.address = uses_private_ray(address), address
            with contextlib.ExitStack() as cleanup:
                if _Shared.is_private:
                    _start_private(cleanup, num_actors, None if holds_weights else _OBJECT_STORE_BYTES)
                elif not ray.is_initialized():
                    _join(cleanup, address or "auto")
                _Shared.cleanup = cleanup.pop_all()
        _Shared.ref_count += 1
    try:
        yield
    finally:
        with _Shared.lock:
            _Shared.ref_count -= 1
            if not _Shared.ref_count:
                _Shared.cleanup.close()


def node_address() -> str:
    """The address of this process's node, as Ray knows it. A session must be open."""
    return str(ray.util.get_node_ip_address())


def _refuse_ray_client(address: str | None) -> None:
    if address in (None, "auto") and not (ray.is_initialized() or uses_private_ray(address)):
        address = os.environ.get("RAY_ADDRESS")  # which `ray.init` would take
    if "://" in (address or "") or ray.util.client.ray.is_connected():
        raise ConfigError(
            f"Shoal cannot work through Ray Client ({address or 'ray://'}), which cannot carry the streams of tokens "
            "from the workers. Run it on a node of the cluster: in a Ray job, in an actor, or with the head's HOST:PORT"
        )


def _join(cleanup: contextlib.ExitStack, address: str) -> None:
    try:
        _init(cleanup, os.environ, address=address)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from None


def _start_private(cleanup: contextlib.ExitStack, num_actors: int, object_store_bytes: int | None) -> None:
    """Start a private Ray on this machine. Closing `cleanup` stops it."""
    home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shoal-ray-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks cloud metadata servers
    token = secrets.token_hex(32)
    cleanup.enter_context(ray_internals.authenticated(token))
    cleanup.enter_context(ray_internals.loopback_only())
    # Ray starts a process in advance for each of its CPUs. The actors themselves reserve none.
    sizes = {"num_cpus": num_actors, "object_store_memory": object_store_bytes}
    settings = _NO_STATISTICS | ray_internals.TOKEN_MODE
    try:
        agent_port = _reserve_port(cleanup)
        with ray_internals.without_autoscaler_and_dashboard(), ray_internals.without_waiting_for_agents(agent_port):
            _init(cleanup, _private_environment(home, token), address="local", **sizes, _system_config=settings)
    except Exception as error:  # Ray raises plain `Exception`
        raise EngineError(f"Ray did not start: {error}") from None


def _reserve_port(cleanup: contextlib.ExitStack) -> int:
    """A port on loopback, for a server that sets SO_REUSEADDR. Linux gives it to no other until `cleanup` closes."""
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = int(holder.getsockname()[1])
    if sys.platform != "linux":  # elsewhere, two sockets cannot be bound to one address in this way
        holder.close()
    return port


def _private_environment(home: Path, token: str) -> dict[str, str]:
    """The environment of a private Ray's processes: a temporary home folder, with the user's caches and packages."""
    real_home = Path.home()
    kept = {"XDG_CACHE_HOME": real_home / ".cache", "TRITON_HOME": real_home, "PYTHONUSERBASE": site.getuserbase()}
    own = {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        ray_internals.TOKEN_VARIABLE: token,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
        "RAY_worker_niceness": "0",  # by default, Ray's processes yield the CPU to every other program
    }
    return {name: str(path) for name, path in kept.items()} | dict(os.environ) | own


def _init(cleanup: contextlib.ExitStack, environment: Mapping[str, str], **options: Any) -> None:
    """Call `ray.init(**options)` on a thread that lives until `cleanup` is closed. Its children get `environment`.

    Linux ends Ray's processes when the thread that started them ends. Off the main thread, Ray also installs
    no signal handlers, and Ctrl-C cannot interrupt it when it is half started.
    """
    started: Future[None] = Future()
    closed = threading.Event()

    def hold_connection() -> None:
        try:
            with ray_internals.host_unchanged(environment), contextlib.ExitStack() as restore:
                # Ray raises the limit for the processes that it starts, which keep it.
                restore.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
                restore.callback((ray_log := logging.getLogger("ray")).setLevel, ray_log.level)
                for handler in ray_log.handlers:
                    restore.callback(handler.setFormatter, handler.formatter)
                ray.init(logging_level=logging.ERROR, **options)
            started.set_result(None)
        except BaseException as error:
            started.set_exception(error)
        closed.wait()

    def disconnect() -> None:
        with ray_internals.host_unchanged(environment):
            ray.shutdown()

    cleanup.callback(closed.set)
    cleanup.callback(disconnect)
    cleanup.callback(wait, [started])
    threading.Thread(target=hold_connection, name="shoal-ray", daemon=True).start()
    started.result()

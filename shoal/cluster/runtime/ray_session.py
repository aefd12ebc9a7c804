"""This process's connection to Ray, shared by all of its engines.

With no address and no enclosing job, Shoal starts a private Ray. It listens on loopback, asks nothing of the
network, and has a home folder and an authentication token of its own.
"""

import contextlib
import logging
import os
import secrets
import site
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants
from ray._raylet import AuthenticationTokenLoader

from shoal.errors import ConfigError, EngineError

_OBJECT_STORE_BYTES = 512 << 20
# With no dashboard, nobody reads Ray's own statistics, and gathering them is a fifth of what an idle engine uses.
_NO_STATISTICS = {"enable_metrics_collection": False, "event_stats": False, "task_events_report_interval_ms": 0}


class _Shared:
    lock = threading.RLock()
    users = 0
    private = False
    address: str | None = None
    cleanup = contextlib.ExitStack()


def starts_private(address: str | None) -> bool:
    if _Shared.users:
        return _Shared.private
    return address is None and not ray.is_initialized() and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ


@contextlib.contextmanager
def ray_session(address: str | None = None, actors: int = 2) -> Iterator[None]:
    """The last user to leave disconnects, unless the program had connected by itself."""
    with _Shared.lock:
        if _Shared.users and address not in (None, _Shared.address):
            raise ConfigError(f"this process already uses another Ray cluster, so it cannot join {address}")
        if not _Shared.users:
            _Shared.private, _Shared.address = starts_private(address), address
            with contextlib.ExitStack() as cleanup:
                if _Shared.private:
                    _start_private(cleanup, actors)
                elif not ray.is_initialized():
                    _join(cleanup, address or "auto")
                _Shared.cleanup = cleanup.pop_all()
        _Shared.users += 1
    try:
        yield
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users:
                _Shared.cleanup.close()


def _join(cleanup: contextlib.ExitStack, address: str) -> None:
    try:
        _init(cleanup, address=address)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from None


def _start_private(cleanup: contextlib.ExitStack, actors: int) -> None:
    home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shoal-ray-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks cloud metadata servers
    # Ray's calls go on needing these in this process.
    cleanup.callback(AuthenticationTokenLoader.instance().reset_cache)
    lasting = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    cleanup.enter_context(_environment(lasting))
    AuthenticationTokenLoader.instance().reset_cache()
    cleanup.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False  # it was read from the environment when Ray was imported

    real_home = Path.home()
    kept = {"XDG_CACHE_HOME": real_home / ".cache", "TRITON_HOME": real_home, "PYTHONUSERBASE": site.getuserbase()}
    inherited = {name: os.environ.get(name, str(path)) for name, path in kept.items()}
    # By default Ray's workers yield the processor to every other program.
    own = {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}
    own["REPORTER_UPDATE_INTERVAL_MS"] = "600000"  # of the node's statistics
    # One node needs no autoscaler and no dashboard. Each is a Python process to start, and `init` has no switch.
    lean = mock.patch.multiple(node.Node, start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT)
    try:
        with _environment(inherited | own), lean:
            # Ray starts a process ahead of time for each of its CPUs. Our actors then ask for none.
            sizes = {"num_cpus": actors, "object_store_memory": _OBJECT_STORE_BYTES}
            _init(cleanup, address="local", **sizes, _system_config=dict(_NO_STATISTICS))
    except Exception as error:  # Ray raises the bare class
        raise EngineError(f"Ray did not start: {error}") from None


def _init(cleanup: contextlib.ExitStack, **options: Any) -> None:
    """On a thread that lives as long as the session.

    Linux ends Ray's processes when the thread that started them ends. Off the main thread, Ray also leaves
    the signal handlers alone, and Ctrl-C cannot catch it half started.
    """
    started: Future[object] = Future()
    closed = threading.Event()

    def own_ray() -> None:
        try:
            started.set_result(ray.init(logging_level=logging.ERROR, **options))
        except BaseException as error:
            started.set_exception(error)
        closed.wait()

    cleanup.callback(closed.set)
    cleanup.callback(ray.shutdown)
    cleanup.callback(wait, [started])
    threading.Thread(target=own_ray, name="shoal-ray", daemon=True).start()
    started.result()


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

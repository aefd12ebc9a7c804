"""Every use of Ray's private API, so that a new version of Ray has one module to be checked against."""

import builtins
import contextlib
import json
import os
import random
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray import _raylet
from ray._common.usage import usage_lib
from ray._private import external_storage, node, ray_constants, services, state, utils, worker
from ray.experimental import internal_kv, tqdm_ray

# The settings of a Ray that needs a token. A driver takes its cluster's settings in place of its own, as it connects.
TOKEN_MODE = {"AUTH_MODE": "token"}
TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
_DASHBOARD_AGENT_PORTS = (
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
)
_NO_PORT = -1  # what the dashboard agent reports in a minimal installation of Ray
# A raylet must have a process as its dashboard agent, and ends if that does. This program only waits for the raylet.
_IDLE_AGENT = "import os, time\nwhile os.getppid() == int(os.environ['RAY_RAYLET_PID']): time.sleep(1)"


def num_cpus() -> int:
    """The CPUs of this machine as Ray counts them: within the container's quota, if there is one."""
    return int(utils.get_num_cpus(override_docker_cpu_warning=True))


def logs_dir() -> Path:
    """The folder of Ray's logs on this node. The process must be connected to Ray."""
    own_node = worker.global_worker.node
    assert own_node is not None
    return Path(own_node.get_logs_dir_path())


def draining_node_ids() -> Collection[str]:
    """The nodes that Ray is about to remove. It is a blocking call to the head node."""
    return set(state.state.get_draining_nodes())


def actor_id(actor: object) -> str:
    """The id of an actor, given its handle. It stays the same when Ray restarts the actor."""
    return str(actor._actor_id.hex())  # type: ignore[attr-defined]


def kv_get(key: str) -> bytes | None:
    """Read from the key-value store of Ray's head node. This and the next two are blocking calls."""
    value: bytes | None = internal_kv._internal_kv_get(key)
    return value


def kv_put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value)


def kv_delete(key: str) -> None:
    internal_kv._internal_kv_del(key)


def waits_for_node(actor: object) -> bool:
    """Whether Ray has yet to give an actor a process. It is a blocking call to the head node."""
    entry = state.state.actor_table(actor_id(actor))
    return entry.get("State") != "DEAD" and not entry.get("Pid")


@contextlib.contextmanager
def authenticated(token: str) -> Iterator[None]:
    """A context in which this process presents `token` to Ray. `os.environ` does not change."""
    loader = _raylet.AuthenticationTokenLoader.instance()
    _raylet.Config.initialize(json.dumps(TOKEN_MODE))
    loader.reset_cache()
    os.putenv(TOKEN_VARIABLE, token)  # Ray's C++ takes a token only from a file or with `getenv`, and then caches it
    try:
        loader.get_token_for_http_header()
    finally:
        if TOKEN_VARIABLE in os.environ:
            os.putenv(TOKEN_VARIABLE, os.environ[TOKEN_VARIABLE])
        else:
            os.unsetenv(TOKEN_VARIABLE)
    try:
        yield
    finally:
        _raylet.Config.initialize("")
        loader.reset_cache()


@contextlib.contextmanager
def host_unchanged(environment: Mapping[str, str]) -> Iterator[None]:
    """A context in which `ray.init` and `ray.shutdown` leave this process as it is. New processes get `environment`.

    Otherwise Ray sets variables, draws from `random`, and handles SIGTERM and crashes. Its modules get stand-ins, since
    every thread would see a change to the real `os.environ` or `random`, however brief.
    """
    with _replaced(builtins, "print", print):
        tqdm_ray.instance()  # its first call replaces `print`, and Ray makes one for each line that it logs
    own_os = SimpleNamespace(**vars(os) | {"environ": dict(environment)})
    with contextlib.ExitStack() as stack:
        for module in (services, usage_lib, worker):
            stack.enter_context(_replaced(module, "os", own_os))
        for module in (_raylet, external_storage):
            stack.enter_context(_replaced(module, "random", random.Random()))
        stack.enter_context(_replaced(worker, "faulthandler", SimpleNamespace(is_enabled=lambda: True)))
        stack.enter_context(_replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        yield


def loopback_only() -> contextlib.AbstractContextManager[None]:
    """A context in which this process takes 127.0.0.1 as its node's address.

    Ray reads `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` when it is imported, so setting that variable reaches only children.
    """
    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextlib.contextmanager
def without_autoscaler_and_dashboard() -> Iterator[None]:
    """A context in which `ray.init` starts neither the autoscaler nor the dashboard's server.

    A single node needs neither, each is a Python process to start, and `ray.init` has no switch for them.
    """
    with _replaced(node.Node, "start_monitor", _do_nothing), _replaced(node.Node, "start_api_server", _do_nothing):
        yield


@contextlib.contextmanager
def without_waiting_for_agents(runtime_env_agent_port: int) -> Iterator[None]:
    """A context in which `ray.init` starts no dashboard agent, and does not wait for the runtime environment agent.

    A raylet aborts unless its agents have written their ports to files within 15 s. They are Python programs with many
    imports, so a busy machine misses that limit, which has no setting. Here the ports are settled beforehand.
    """
    start_raylet, start_process = node.Node.start_raylet, services.start_ray_process

    def start_raylet_with_ports(self: node.Node, *args: Any, **kwargs: Any) -> None:
        self._ray_params.runtime_env_agent_port = runtime_env_agent_port
        for name in _DASHBOARD_AGENT_PORTS:
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, _NO_PORT)
        start_raylet(self, *args, **kwargs)

    def start_with_idle_agent(command: list[str], *args: Any, **kwargs: Any) -> Any:
        flag, idle = "--dashboard_agent_command=", subprocess.list2cmdline([sys.executable, "-ISc", _IDLE_AGENT])
        return start_process([flag + idle if word.startswith(flag) else word for word in command], *args, **kwargs)

    with (
        _replaced(node.Node, "start_raylet", start_raylet_with_ports),
        _replaced(services, "start_ray_process", start_with_idle_agent),
        _replaced(utils, "get_dashboard_dependency_error", ImportError),  # it would import them all, to find out
    ):
        yield


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute for the length of the context. Raises AttributeError if Ray has no such attribute."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)

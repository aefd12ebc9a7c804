"""Every use of Ray's private API, so that a new version of Ray has one module to be checked against."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from ray._private import node, ray_constants, state, utils, worker
from ray._raylet import AuthenticationTokenLoader, Config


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


def reload_authentication() -> None:
    """Make Ray read its authentication mode and token from the environment again: it caches both."""
    Config.initialize("")  # Ray 2.55 reads the mode when it is imported, and `ray.init` does not read it again
    AuthenticationTokenLoader.instance().reset_cache()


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

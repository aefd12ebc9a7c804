import os
import signal
from importlib import import_module

import httpx
import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as kernels are defined

from shoal import Client
from tests.cluster.supervision.injected.sitecustomize import ALWAYS_DRAFT, always_draft
from tests.cluster.supervision.streams import with_faults
from tests.models import REAL_MODEL, save_model
from tests.processes import Server, wait_until_idle

torch.set_num_threads(1)  # its threads spin, and would slow the processes that tests start
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

httpx._config.DEFAULT_TIMEOUT_CONFIG.read = httpx._config.DEFAULT_TIMEOUT_CONFIG.write = (
    120  # not 5 s: nothing is timed
)
settings.load_profile("ci")  # no deadlines, and the same examples every time

_SHARING_A_SERVER = ("api", "bench", "monitoring")


def pytest_addoption(parser):
    parser.addoption("--speculate", action="store_true", help="every real worker drafts tokens at every step")


def pytest_configure(config):
    config.addinivalue_line("markers", "sets_speculation: it depends on when drafts are made, so --speculate skips it")
    if config.getoption("--speculate"):
        os.environ.update(with_faults() | {ALWAYS_DRAFT: "1"})
        always_draft(import_module("shoal.worker.build"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A folder's tests run in one process, so that they share their servers."""
    for item in items:
        if config.getoption("--speculate") and item.get_closest_marker("sets_speculation"):
            item.add_marker(pytest.mark.skip("it sets speculation itself"))
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group("doors" if folder in _SHARING_A_SERVER else folder))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Llama's folder."""
    folder = tmp_path_factory.mktemp("tiny")
    save_model(folder)
    return folder


@pytest.fixture(scope="session")
def real():
    """The real model's folder."""
    from shoal.worker.loading.checkpoint import Checkpoint

    return Checkpoint.pin(REAL_MODEL, None).weight_files()[0].parent


@pytest.fixture(scope="session")
def shared_ray():
    """While it is held, every Engine in this process uses the same private Ray."""
    from shoal.cluster.runtime.ray_session import ray_session

    with ray_session():
        yield


@pytest.fixture(scope="session")
def server(tiny):
    """`shoal serve` with the small model on one worker."""
    with Server(tiny, "--served-model-name", "tiny", "--kv-max-tokens", "16384") as running:
        yield running


@pytest.fixture
def client(server):
    """Each test must leave the server idle, with no block held."""
    with Client(server.address) as connected:
        yield connected
        wait_until_idle(connected)

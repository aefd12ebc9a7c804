"""Fixtures that every test folder may use, and the rule by which pytest-xdist divides the tests.

Slow imports (torch, transformers, Ray, gRPC) are inside the fixtures, so a test that needs none of them starts quickly.
"""

import os
import signal
import sys
from importlib import import_module

import httpx
import pytest
from hypothesis import settings

from tests.gpu_access import GpuAccess, open_gpu, uses_gpu
from tests.processes import Server, wait_until_idle

# Session fixtures that only provide files. Each pytest process can afford its own, so they tie no tests together.
_CHEAP_FIXTURES = ("tiny", "real")

_HAS_GPU = open_gpu()
_GPU_ACCESS = GpuAccess(_HAS_GPU)
if not _HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A busy machine can exceed httpx's default timeout of 5 s, and no test measures time with it.
httpx._config.DEFAULT_TIMEOUT_CONFIG.read = httpx._config.DEFAULT_TIMEOUT_CONFIG.write = 120
settings.load_profile("ci")  # no deadlines, and the same examples every time


def pytest_addoption(parser):
    parser.addoption("--speculate", action="store_true", help="every real worker drafts tokens at every step")


def pytest_configure(config):
    config.addinivalue_line("markers", "sets_speculation: it depends on when drafts are made, so --speculate skips it")
    config.addinivalue_line("markers", "gpu: it may use the host's GPU, which is hidden from other tests")
    if config.getoption("--speculate"):
        from tests.cluster.supervision.injected.sitecustomize import ALWAYS_DRAFT, always_draft
        from tests.cluster.supervision.streams import with_faults

        os.environ.update(with_faults() | {ALWAYS_DRAFT: "1"})
        always_draft(import_module("shoal.worker.build"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("--speculate") and item.get_closest_marker("sets_speculation"):
            item.add_marker(pytest.mark.skip("it sets speculation itself"))
    _group_by_shared_fixtures(items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Runs before the test's fixtures of any scope are set up, so that a server or a Ray which they start obeys it."""
    _GPU_ACCESS.allow(uses_gpu(item))


def pytest_collection_finish():
    _limit_torch_threads()


def _group_by_shared_fixtures(items):
    """Puts tests that share a fixture (a server, Ray, a loaded model) in one xdist group, so that it is set up once.

    Sharing is transitive. xdist hands out the largest groups first, and then balances the ungrouped tests one by one.
    """
    merged_into = {}  # a union-find over the fixtures

    def group_of(fixture):
        while fixture in merged_into:
            fixture = merged_into[fixture]
        return fixture

    shared = {item: fixtures for item in items if (fixtures := _shared_fixtures(item))}
    for fixtures in shared.values():
        first, *others = sorted(set(map(group_of, fixtures)))
        merged_into.update(dict.fromkeys(others, first))
    for item, fixtures in shared.items():
        item.add_marker(pytest.mark.xdist_group(group_of(fixtures[0])))


def _shared_fixtures(item):
    """Names the test's fixtures that outlive it. Each parameter of a parametrised fixture counts as a fixture."""
    param_indices = item.callspec.indices if hasattr(item, "callspec") else {}
    names = []
    for name, definitions in item._fixtureinfo.name2fixturedefs.items():
        fixture = definitions[-1]  # the one that overrides the others
        module = fixture.func.__module__
        if fixture.scope != "function" and module.startswith("tests.") and name not in _CHEAP_FIXTURES:
            names.append(f"{module}.{name}" + (f"-{param_indices[name]}" if name in param_indices else ""))
    return names


def _limit_torch_threads():
    """torch's threads spin while idle, and would slow the processes that tests start."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small Llama with random weights."""
    from tests.models import save_model

    _limit_torch_threads()
    folder = tmp_path_factory.mktemp("tiny")
    save_model(folder)
    return folder


@pytest.fixture(scope="session")
def real():
    """The folder of a small pretrained model, which is downloaded on first use."""
    from shoal.worker.loading.checkpoint import Checkpoint
    from tests.models import REAL_MODEL

    _limit_torch_threads()
    return Checkpoint.pin(REAL_MODEL, None).weight_files()[0].parent


@pytest.fixture(scope="session")
def shared_ray():
    """A private Ray cluster that every Engine in this process uses, instead of starting its own."""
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
    """A gRPC client of `server`. The test must leave the server idle, with no block in use."""
    from shoal import Client

    with Client(server.address) as connected:
        yield connected
        wait_until_idle(connected)

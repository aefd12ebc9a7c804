import httpx
import pytest

from shoal import Client
from tests.cluster.supervision.streams import wait_until_ready, with_faults
from tests.cluster.training.checkpoints import save_two
from tests.cluster.training.trainer import NO_DNS
from tests.processes import Server, wait_for, wait_until_idle


@pytest.fixture(scope="package")
def weights(tmp_path_factory):
    """(old, new). The server starts with the old ones."""
    return save_two(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="package")
def server(weights, tmp_path_factory):
    """Two workers with all three tiers, whose device tier holds four of the tests' requests."""
    tiers = ("--kv-max-tokens", 640, "--host-cache-size", "1MiB", "--disk-cache-dir", tmp_path_factory.mktemp("disk"))
    access = ("--enable-weight-updates", "--api-key", "user", "--admin-key", "admin")
    with Server(weights[0].folder, "--workers", 2, *tiers, *access, env=with_faults() | NO_DNS) as running:
        yield running


@pytest.fixture
def client(server, weights):
    """Each test starts with the old weights, as version "old", and must leave the server awake and idle."""
    with Client(server.address, api_key="admin") as connected:
        connected.update_weights(weights[0].folder, version="old")
        yield connected
        wait_until_ready(connected)
        wait_until_idle(connected)
        wait_for(lambda: not (status := connected.status())["open_requests"] + status["controller"]["booked_requests"])
        assert not connected.status()["paused"] and not connected.status()["sleeping"]


@pytest.fixture
def http(server, client):
    with httpx.Client(base_url=server.url, headers={"Authorization": "Bearer admin"}) as connected:
        yield connected

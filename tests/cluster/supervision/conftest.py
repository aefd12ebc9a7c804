import pytest

from shoal import Client
from tests.cluster.supervision.streams import wait_until_ready, with_faults
from tests.processes import Server, wait_for, wait_until_idle


@pytest.fixture(scope="package")
def server(tiny):
    """A server with two workers, into which requests can inject faults."""
    limits = ("--worker-timeout", 6, "--max-body-size", "6MiB", "--max-num-batched-tokens", 64)
    with Server(tiny, "--workers", 2, "--kv-max-tokens", 8192, *limits, env=with_faults()) as running:
        yield running


@pytest.fixture
def client(server):
    """Each test must leave two ready workers, no block in use, and no request in the front end or the router."""
    with Client(server.address) as connected:
        yield connected
        wait_until_ready(connected)
        wait_until_idle(connected)
        wait_for(lambda: not (status := connected.status())["open_requests"] + status["controller"]["booked_requests"])

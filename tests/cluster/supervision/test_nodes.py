import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def may_create_namespaces():
    probe = "unshare --net ip link add hub type bridge && unshare --net ip link add one type veth peer name two"
    return subprocess.run(probe, shell=True, capture_output=True).returncode == 0


@pytest.mark.skipif(not may_create_namespaces(), reason="it needs root, iproute2, and network namespaces")
def test_a_node_is_cut_off_and_returns_another_drains_and_the_head_is_lost(tiny):
    command = ["unshare", "--net", sys.executable, "-m", "tests.cluster.supervision.three_nodes", tiny]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)

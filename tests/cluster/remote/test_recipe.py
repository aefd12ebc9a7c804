import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.supervision.test_nodes import may_create_namespaces

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not may_create_namespaces(), reason="it needs root, iproute2, and network namespaces")
def test_the_replicated_recipe_outlives_the_node_that_started_it(tiny):
    command = ["unshare", "--net", sys.executable, "-m", "tests.cluster.remote.two_nodes", tiny]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)

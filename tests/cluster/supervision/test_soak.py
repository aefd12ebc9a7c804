import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_a_short_soak(real):
    soak = [sys.executable, Path(__file__).parents[3] / "benchmarks" / "soak.py"]
    flags = ["--requests=200", "--rounds=1", "--round=kill_controller,kill_worker", "--clients=8", "--heavy-pause=5"]
    assert "2 workers and controllers lost" in subprocess.check_output([*soak, *flags], text=True)

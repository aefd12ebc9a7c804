import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_a_short_soak(real):
    soak = [sys.executable, Path(__file__).parents[3] / "benchmarks" / "soak.py"]
    flags = ["--requests=200", "--rounds=1", "--clients=2", "--heavy-pause=30"]
    assert "3 workers and controllers lost" in subprocess.check_output([*soak, *flags], text=True)

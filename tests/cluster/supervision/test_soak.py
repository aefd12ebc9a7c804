import pytest

from benchmarks import soak

pytestmark = pytest.mark.slow


def test_a_short_soak(real, capsys):
    soak.main(["--requests", "200", "--rounds", "1", "--heavy-pause", "15"])
    assert "3 workers and controllers lost" in capsys.readouterr().out

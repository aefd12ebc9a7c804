import pytest

from benchmarks import soak

pytestmark = pytest.mark.slow


def test_a_short_soak(shared_ray, capsys):
    soak.main(["--requests", "300", "--kills", "2"])
    assert "2 kills, 2 restarts" in capsys.readouterr().out

"""A batch job's memory does not grow with its input."""

import sys

import pytest

from benchmarks.batch_memory import measure
from tests.batch.fake_engine import FAKE_SHOAL, ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_ten_times_the_rows_take_no_more_memory(tmp_path, monkeypatch):
    """4 MiB is 47 bytes for each further row: less than a set of their ids would take."""
    monkeypatch.chdir(ROOT)
    few, many = (measure([*FAKE_SHOAL, "batch", "model"], rows, tmp_path) for rows in (10_000, 100_000))
    assert (few.summary["succeeded"], many.summary["succeeded"]) == (10_000, 100_000)
    assert many.job_bytes < few.job_bytes + (4 << 20)

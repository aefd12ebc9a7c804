"""A worker runs without its crash record."""

from shoal.cluster.runtime import ray_internals
from shoal.cluster.supervision.crash_record import CrashRecord
from tests.disk_faults import unwritable


def test_a_record_that_cannot_be_written_stops_no_worker(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ray_internals, "logs_dir", lambda: tmp_path)
    with unwritable(tmp_path) as refused:
        (record := CrashRecord()).note_isolated("a")
    assert refused == [record.path] and record.isolated_id == "a" and "may look like a kill" in caplog.text

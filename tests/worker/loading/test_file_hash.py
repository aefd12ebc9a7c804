"""A weight file is read for its hash as seldom as possible, and a changed one is always noticed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from types import SimpleNamespace

import pytest

from shoal.worker.loading import file_hash
from shoal.worker.loading.checkpoint import fingerprint
from shoal.worker.loading.file_hash import file_sha256
from tests.disk_faults import unwritable

OLD, NEW = sha256(b"old").digest(), sha256(b"new").digest()


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """The files that have been read. Even small files are cached, in a folder of the test's own."""
    paths, read = [], file_hash._read_and_hash
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_hash, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(file_hash, "_TIMESTAMP_TICK_SECONDS", 0.05)
    monkeypatch.setattr(file_hash, "_read_and_hash", lambda path: paths.append(path) or read(path))
    return paths


@pytest.fixture
def weights(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(b"old")
    return path


def test_of_many_shards_that_start_together_one_reads_the_file(reads, weights):
    with ThreadPoolExecutor(8) as shards:  # each opens the entry for itself, so its lock works as between processes
        fingerprints = set(shards.map(fingerprint, [[weights]] * 8))
    assert fingerprints == {sha256((32).to_bytes(8) + OLD).digest()}  # stored blocks are found by this value
    assert len(reads) == 1


@pytest.mark.parametrize("in_place", [True, False])
def test_other_weights_with_the_same_name_size_and_mtime_are_noticed(reads, weights, in_place):
    before = weights.stat()
    assert file_sha256(weights) == OLD
    (written := weights if in_place else weights.with_suffix(".new")).write_bytes(b"new")
    os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
    written.replace(weights)
    assert file_sha256(weights) == file_sha256(weights) == NEW
    assert len(reads) == 2


def test_a_write_that_leaves_the_timestamps_unchanged_is_noticed(reads, weights, monkeypatch):
    def write_within_the_tick(seconds):
        assert seconds > 30
        weights.write_bytes(b"new")

    monkeypatch.setattr(file_hash, "_TIMESTAMP_TICK_SECONDS", 3600)
    monkeypatch.setattr(file_hash, "_version", lambda _: b"one tick")
    monkeypatch.setattr(file_hash, "time", SimpleNamespace(time=time.time, sleep=write_within_the_tick))
    assert file_sha256(weights) == file_sha256(weights) == NEW


@pytest.mark.parametrize("damage", [lambda _: b"", lambda entry: entry[:40], lambda entry: NEW + entry[32:]])
def test_a_damaged_entry_is_replaced(reads, weights, tmp_path, damage):
    file_sha256(weights)
    (entry,) = (tmp_path / "cache/shoal/file-hashes").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert file_sha256(weights) == file_sha256(weights) == OLD
    assert len(reads) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(reads, weights, tmp_path):
    (tmp_path / "cache").touch()
    assert file_sha256(weights) == file_sha256(weights) == OLD
    assert len(reads) == 2


def test_a_read_only_cache_still_gives_its_hashes_and_no_stale_one(reads, weights, tmp_path):
    file_sha256(weights)
    with unwritable(tmp_path / "cache") as refused:
        assert file_sha256(weights) == OLD and len(reads) == 1
        weights.write_bytes(b"new")
        assert file_sha256(weights) == NEW and refused


def test_a_hub_model_is_not_read(reads, real):
    hub_hash = file_sha256(real / "model.safetensors")
    assert not reads and hub_hash == file_hash._read_and_hash(real / "model.safetensors")


def test_a_hub_blob_that_was_edited_is_read(reads, tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / OLD.hex()).write_bytes(b"old")
    (snapshot := tmp_path / "snapshots/commit").mkdir(parents=True)
    (link := snapshot / "model.safetensors").symlink_to(f"../../blobs/{OLD.hex()}")
    assert file_sha256(link) == OLD and not reads
    link.write_bytes(b"new")
    os.utime(link, (time.time() + 1,) * 2)
    assert file_sha256(link) == NEW

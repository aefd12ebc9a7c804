"""Two jobs on one object-store output. One is paused just before a write, and the other acts meanwhile."""

import threading
from contextlib import ExitStack

import pytest

from shoal.batch import writer_lock
from shoal.batch.conditional import ObjectVersion
from shoal.batch.object_store_output import ObjectStoreOutput
from shoal.batch.storage import BatchError, Location
from shoal.batch.writer_lock import LOCK_NAME, WriterLock
from tests.processes import wait_for

# What a killed job of the first release left: its token, and after a heartbeat a random word.
OLD_LOCKS = [b"0123456789abcdef" * 2, b"0123456789abcdef" * 2 + b" 0011223344556677"]


@pytest.fixture
def target(bucket, monkeypatch):
    monkeypatch.setattr(writer_lock, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(writer_lock, "_MISSED_HEARTBEATS", 1)
    return Location.parse(bucket.target)


@pytest.fixture
def no_heartbeats(monkeypatch):
    """Every holder looks dead, as a paused one does."""
    monkeypatch.setattr(WriterLock, "_send_heartbeats", lambda lock: None)


@pytest.fixture
def before_next_write(target, monkeypatch):
    """Takes an object's name and a function, which runs just before the next request to write or delete that object.

    Returns an event that is set once that request has ended.
    """
    pending = {}

    def wrap(name, path_of):
        original = getattr(target.store, name)

        def method(*arguments, **options):
            with ExitStack() as after:
                if interruption := pending.pop(path_of(*arguments, **options).rpartition("/")[2], None):
                    after.callback(interruption[1].set)
                    interruption[0]()
                return original(*arguments, **options)

        monkeypatch.setattr(target.store, name, method)

    wrap("pipe_file", lambda path, *_, **__: path)
    wrap("rm_file", lambda path: path)
    wrap("call_s3", lambda _, Key, **__: Key)
    return lambda name, function: pending.setdefault(name, (function, threading.Event()))[1]


@pytest.mark.parametrize("stale", [None, *OLD_LOCKS])
def test_of_two_jobs_that_take_a_lock_at_once_one_gets_it(bucket, target, before_next_write, no_heartbeats, stale):
    if stale:
        bucket.store.pipe_file(f"{bucket.target}/{LOCK_NAME}", stale)
    winners = []
    before_next_write(LOCK_NAME, lambda: winners.append(WriterLock(target)))
    with pytest.raises(BatchError, match="another job is writing"):
        WriterLock(target)
    winners[0].check()
    winners[0].release()
    assert not bucket.contents()


def test_a_heartbeat_that_was_paused_does_not_take_the_lock_back(bucket, target, before_next_write):
    old = WriterLock(target)
    path = f"{bucket.target}/{LOCK_NAME}"
    assert before_next_write(LOCK_NAME, lambda: bucket.store.pipe_file(path, b"the successor's")).wait(120)
    with pytest.raises(BatchError, match="has taken over"):
        old.check()
    old.release()
    assert bucket.contents() == {LOCK_NAME: b"the successor's"}


def test_a_release_that_was_paused_leaves_the_successors_lock(target, before_next_write, no_heartbeats):
    old, successors = WriterLock(target), []
    before_next_write(LOCK_NAME, lambda: successors.append(WriterLock(target)))
    old.release()
    successors[0].check()


@pytest.mark.parametrize(
    ("name", "stale"), [("manifest.json", []), ("part-000000.jsonl", [0]), ("part-000000.jsonl", [0, 1])]
)
def test_a_write_that_was_paused_changes_nothing_of_the_successors(
    bucket, target, before_next_write, no_heartbeats, name, stale
):
    def opened():
        list((output := ObjectStoreOutput(target, 30)).lines())
        return output

    def finish(stale, line):
        (output := opened()).start_appending(iter(stale))
        output.append(line)
        output.close({"last": line.decode()})
        finished.append(bucket.contents())

    finished = []
    finish([], b"a\nb\n")
    old = opened()
    before_next_write(name, lambda: finish([1], b"c\n"))
    with pytest.raises(BatchError, match="another job wrote"):
        old.start_appending(iter(stale))
    old.close()
    assert bucket.contents() == finished[1] and bucket.results() == b"a\nc\n" and bucket.manifest()["complete"]


def test_heartbeats_go_on_after_a_write_whose_reply_was_lost(bucket, target, before_next_write):
    def fail():
        bucket.store.pipe_file(f"{bucket.target}/{LOCK_NAME}", lock._token + b" arrived")
        raise ConnectionResetError

    lock = WriterLock(target)
    assert before_next_write(LOCK_NAME, fail).wait(120)
    wait_for(lambda: not lock.check().data.endswith(b" arrived"))
    lock.release()


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_a_write_succeeds_once_and_may_be_sent_again(bucket, scheme):
    place = Location.parse(bucket.source.replace("s3", scheme, 1))
    absent = ObjectVersion.read(place.store, place.path)
    assert absent.replace(b"a") and absent.replace(b"a") and not absent.replace(b"b")
    first = ObjectVersion.read(place.store, place.path)
    assert first.replace(b"b") and not first.replace(b"c") and not first.replace(None)
    assert (second := ObjectVersion.read(place.store, place.path)).data == b"b"
    assert second.replace(None) and not second.replace(b"d") and not place.store.exists(place.path)

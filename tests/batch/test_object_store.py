"""What only an object store's output has: parts, a manifest, and a lock that can be lost."""

import asyncio
import gzip

import pytest

from shoal.batch import object_store_output
from shoal.errors import ShoalError
from tests.batch.fake_engine import FakeEngine, answers, row, text


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(object_store_output, "_PART_BYTES", 1000)


def assert_manifest_is_true(bucket):
    parts = {name: data.count(b"\n") for name, data in bucket.contents().items() if name != "manifest.json"}
    assert bucket.manifest()["parts"] == [{"name": name, "rows": rows} for name, rows in sorted(parts.items())]
    assert all(parts.values())


def test_the_manifest_lists_the_parts_and_says_when_they_are_complete(run, bucket, small_parts):
    seen = []

    async def during(prompt):
        seen.append(bucket.manifest()["complete"])

    lines = [row(str(number), "refused" if number < 4 else None) for number in range(12)]
    bucket.store.pipe_file(f"{bucket.source}.gz", gzip.compress(text(*lines)))
    places = {"source": f"{bucket.source}.gz", "target": f"{bucket.target}/"}
    run(**places)
    assert_manifest_is_true(bucket)
    first = set(bucket.contents())
    assert len(first) > 4 and bucket.manifest()["summary"]["failed"] == 4

    run("--retry-failed", engine=FakeEngine(during=during, refuses=()), **places)
    assert seen == [False] * 4
    assert first - set(bucket.contents()), "no part held errors only"
    assert_manifest_is_true(bucket)
    assert bucket.manifest()["complete"] and bucket.manifest()["summary"]["succeeded"] == 12
    assert len(answers(bucket.results())) == len(bucket.results().splitlines()) == 12


def test_a_part_that_the_manifest_missed_still_counts(run, bucket, source):
    source.write_bytes(text(row("a")))
    run(target=bucket.target)
    manifest = bucket.contents()["manifest.json"]
    source.write_bytes(text(row("a"), row("b")))
    run(target=bucket.target)
    bucket.store.pipe_file(f"{bucket.target}/manifest.json", manifest)
    assert run(target=bucket.target).resumed == 2
    assert_manifest_is_true(bucket)


@pytest.mark.parametrize(
    ("name", "message"), [("_writer.lock", "has taken over"), ("part-000000.jsonl", "another job wrote")]
)
def test_a_writer_that_was_replaced_stops_and_overwrites_nothing(run, bucket, source, name, message):
    async def during(prompt):
        await asyncio.to_thread(bucket.store.pipe_file, f"{bucket.target}/{name}", b"the successor's")

    source.write_bytes(text(row("a")))
    with pytest.raises(ShoalError, match=message):
        run(target=bucket.target, engine=FakeEngine(during=during))
    assert bucket.contents()[name] == b"the successor's"
    assert set(bucket.contents()) == {name, "manifest.json"} and not bucket.manifest()["complete"]


@pytest.mark.parametrize("name", ["", "/photo.jpg", "/deep/er", "/manifest.json", "/part-000000.jsonl"])
def test_unrelated_objects_are_left_alone(run, bucket, source, name):
    source.write_bytes(text(row("a")))
    bucket.store.pipe_file(bucket.target + name, b"{}")
    before = bucket.contents()
    with pytest.raises(ShoalError, match=r"choose an(other output| empty folder)"):
        run(target=bucket.target)
    assert bucket.contents() == before and not run.starts


def test_missing_objects_and_buckets_are_named_before_the_model_loads(run, bucket, source):
    source.write_bytes(text(row("a")))
    with pytest.raises(ShoalError, match=f"cannot read {bucket.source}: it does not exist"):
        run(source=bucket.source)
    with pytest.raises(ShoalError, match=f"cannot write {bucket.url}-not/out: it does not exist"):
        run(target=f"{bucket.url}-not/out")
    assert not run.starts

"""How a batch job reads, orders and reports its rows."""

import asyncio
import gzip
import json
import logging
import os

import pyarrow.feather
import pyarrow.parquet
import pytest

from shoal.batch import dispatcher, progress
from shoal.errors import ConfigError, ShoalError
from tests.batch.fake_engine import FakeEngine, answers, errors, parse, row, text

GOOD = json.loads(row("bad"))
BAD_ROWS = [
    (b'{"custom_id": "bad", "body": {', None, "not JSON"),
    (b"[1, 2]", None, "must be an object"),
    (b"[" * 100_000, None, "too deep"),
    (b"9" * 5000, None, "too long a number"),
    (row("bad").encode().replace(b"say", b"caf\xe9"), None, "not UTF-8"),
    (json.dumps(GOOD | {"custom_id": 7}).encode(), None, "custom_id must be a string"),
    (json.dumps(GOOD | {"custom_id": ""}).encode(), None, "custom_id must be a string"),
    (json.dumps(GOOD | {"method": "GET"}).encode(), "bad", "method must be POST"),
    (json.dumps(GOOD | {"url": "/v1/moderations"}).encode(), "bad", "url must be"),
    (json.dumps(GOOD | {"url": {}}).encode(), "bad", "url must be"),
    (json.dumps(GOOD | {"body": "hello"}).encode(), "bad", "body must be an object"),
    (row("bad", "refused").encode(), "bad", "the model refuses it"),
    (row("a", "another prompt").encode(), None, "custom_id 'a' is already used on line 1"),
    (row("a").encode(), None, "custom_id 'a' is already used on line 1"),
]


def test_results_have_openais_shape_and_the_summary_adds_them_up(run, source, target):
    source.write_bytes(text(row("a"), row("b", "refused"), row("c")))
    summary = run()
    for result in parse(target.read_bytes()):
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert list(result["response"]) == ["status_code", "request_id", "body"]
        assert result["response"]["status_code"] == (400 if result["error"] else 200)
    assert answers(target.read_bytes()) == {"a": "SAY A", "c": "SAY C"}
    assert (summary.rows, summary.succeeded, summary.failed, summary.resumed) == (3, 2, 1, 0)
    assert (summary.prompt_tokens, summary.cached_tokens, summary.completion_tokens) == (10, 2, 4)


@pytest.mark.parametrize(("line", "custom_id", "message"), BAD_ROWS, ids=[case[2] for case in BAD_ROWS])
def test_a_bad_row_gets_one_error_row_however_often_the_job_runs(run, source, target, line, custom_id, message):
    source.write_bytes(text(row("a"), "") + line + text("", row("z")))
    run()
    written = target.read_bytes()
    assert answers(written) == {"a": "SAY A", "z": "SAY Z"}
    assert list(errors(written)) == [3]
    assert errors(written)[3]["custom_id"] == custom_id
    assert message in errors(written)[3]["error"]["message"]
    assert run().resumed == 3
    assert target.read_bytes() == written


def test_equal_bad_rows_each_get_their_own_result(run, source, target):
    source.write_bytes(text("oops", "oops", row("a"), row("a"), row("a")))
    run()
    assert list(errors(target.read_bytes())) == [1, 2, 4, 5]
    assert len({result["id"] for result in parse(target.read_bytes())}) == 5


def test_a_bug_fails_only_the_row_that_hit_it(run, source, target):
    async def during(prompt):
        if prompt == "say b":
            raise KeyError("surprise")

    source.write_bytes(text(*map(row, "abc")))
    run(engine=FakeEngine(during=during))
    assert set(answers(target.read_bytes())) == {"a", "c"}
    assert errors(target.read_bytes())[2]["response"]["status_code"] == 500


PLAIN = text(row("a"), row("b", "café\u2028\x85 🐟").replace("\\u2028\\u0085", "\u2028\x85"), row("\ud800"))
FORMS = {
    "bom": b"\xef\xbb\xbf" + PLAIN,
    "bom on each line": b"".join(b"\xef\xbb\xbf" + line for line in PLAIN.splitlines(keepends=True)),
    "crlf": PLAIN.replace(b"\n", b"\r\n"),
    "blank lines": b"\n" + PLAIN.replace(b"\n", b"\n \t\r\n\n"),
    "no last newline": PLAIN.rstrip(),
    "utf-16": PLAIN.decode().encode("utf-16"),
    "other spacing and order": text(*(json.dumps(r, sort_keys=True, separators=(",", ":")) for r in parse(PLAIN))),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_files_encoding_and_spacing_change_nothing(run, source, target, form):
    source.write_bytes(FORMS[form])
    run()
    assert answers(target.read_bytes()) == {"a": "SAY A", "b": "CAFÉ\u2028\x85 🐟", "\ud800": "SAY \ud800"}
    assert len(target.read_text().splitlines()) == 3
    source.write_bytes(PLAIN)
    assert run().resumed == 3


def test_a_compressed_input_is_read(run, tmp_path):
    (tmp_path / "in[1].jsonl.gz").write_bytes(gzip.compress(PLAIN))
    assert run(source=tmp_path / "in[1].jsonl.gz").succeeded == 3


def test_an_input_that_cannot_be_used_is_refused_before_anything_starts(run, tmp_path, target):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "blank").write_text("\n\n")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(PLAIN)[:-10])
    cases = {
        "missing": "does not exist",
        "pipe": "a pipe",
        ".": "a folder",
        "blank": "no rows",
        "cut.gz": "cannot read",
    }
    for name, message in cases.items():
        with pytest.raises(ShoalError, match=message):
            run(source=tmp_path / name)
    with pytest.raises(ShoalError, match="cannot use nope://"):
        run(source="nope://bucket/in.jsonl")
    assert not run.starts and not target.exists()


def test_a_file_in_another_format_is_refused_before_anything_starts(run, tmp_path, target):
    table = pyarrow.Table.from_pylist([json.loads(row(name)) for name in "abc"])
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "in.arrow")
    cases = {
        "in.parquet": (None, "is a Parquet file: convert it to JSON Lines"),
        "in.arrow": (None, "is an Arrow file"),
        "parquet.jsonl.gz": (gzip.compress((tmp_path / "in.parquet").read_bytes()), "is a Parquet file"),
        "gzip.jsonl": (gzip.compress(PLAIN), r"end its name in \.gz"),
        "in.csv": (b"custom_id,prompt\na,hello\n", "no line of .* is a JSON object. On line 1, the line is not JSON"),
        "array.json": (json.dumps([GOOD], indent=1).encode(), "no line of .* one object on one line"),
        "prompts.jsonl": (b'\n"hello"\n', "On line 2, a row must be an object"),
        "binary": (bytes(range(128, 256)) * 9, "not UTF-8"),
    }
    for name, (content, message) in cases.items():
        if content:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(ShoalError, match=message):
            run(source=tmp_path / name)
    assert not run.starts and not target.exists()


def test_a_file_whose_objects_are_all_bad_requests_gets_error_rows(run, source, target):
    source.write_bytes(text(json.dumps(GOOD | {"url": "/chat/completions"}), '{"prompt": "hello"}'))
    assert run().failed == 2 and list(errors(target.read_bytes())) == [1, 2]


@pytest.mark.parametrize("later", [b"", text(row("other"))])
def test_an_input_that_changes_under_the_job_stops_it(run, source, later):
    class InputChangingEngine(FakeEngine):
        async def run(self):
            source.write_bytes(text(row("a")) + later)
            await super().run()

    source.write_bytes(text(row("a"), row("b")))
    with pytest.raises(ShoalError, match="changed while the job ran"):
        run(engine=InputChangingEngine())


def test_shared_prefixes_run_together_within_a_window(run, source):
    prompts = [f"{topic} {number}" for number in range(4) for topic in "cab"]
    source.write_bytes(text(*(row(prompt, prompt) for prompt in prompts)))
    assert run("--window", 6).asked == sorted(prompts[:6]) + sorted(prompts[6:])
    assert run("--window", 1, target=source.with_name("second")).asked == prompts


@pytest.mark.parametrize(("limit", "n"), [("rows", 1), ("characters", 2)])
def test_only_two_windows_are_read_ahead_and_the_engine_is_kept_full(run, source, monkeypatch, limit, n):
    running, most_running, most_ahead = 0, 0, 0

    async def during(prompt):
        nonlocal running, most_running, most_ahead
        running += 1
        most_running, most_ahead = max(most_running, running), max(most_ahead, engine.prepared - len(engine.asked))
        await asyncio.sleep(0.001)
        running -= 1

    engine = FakeEngine(during=during)
    source.write_bytes(text(*(row(f"{number:03}", n=n) for number in range(300))))
    if limit == "characters":
        monkeypatch.setattr(dispatcher, "_MAX_WINDOW_CHARACTERS", 10 * len(row("000", n=n)))
    assert run("--window", 10 if limit == "rows" else 1000, engine=engine).succeeded == 300
    assert most_running * n == 2 * engine.capacity
    assert 6 <= most_ahead <= 20


def test_the_exit_status_follows_the_share_of_failed_rows(run, source, target, tmp_path):
    source.write_bytes(text("oops", *(row(str(number)) for number in range(19))))
    assert run("--max-failed-share", "5%").failed == 1
    with pytest.raises(ShoalError, match=r"5% of the rows failed, and --max-failed-share is 4\.9%"):
        run("--max-failed-share", 0.049)  # rows that failed in an earlier run count too
    with pytest.raises(ConfigError, match=r"such as 0\.05 or 5%"):
        run("--max-failed-share", 5)
    assert len(answers(target.read_bytes())) == 19


def test_progress_is_logged_where_there_is_no_terminal(run, source, monkeypatch, caplog):
    async def during(prompt):
        while prompt == "say b" and "2 of 3 rows, 1 failed" not in caplog.text:
            await asyncio.sleep(0.01)

    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    caplog.set_level(logging.INFO, "shoal")
    source.write_bytes(text(row("a"), row("b"), "oops"))
    run(engine=FakeEngine(during=during))
    assert "Line 3 failed: the line is not JSON" in caplog.text

"""Running a job again, on a file and on an S3 server, and what it refuses to take for its own output."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from shoal.batch import writer_lock
from shoal.errors import EngineError, ShoalError
from tests.batch.fake_engine import FAKE_SHOAL, ROOT, FakeEngine, answers, errors, row, text
from tests.processes import wait_for


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.slow)])
def out(request, target):
    if request.param == "file":
        return SimpleNamespace(name=target, read=lambda: target.read_bytes() if target.exists() else b"")
    bucket = request.getfixturevalue("bucket")
    return SimpleNamespace(name=bucket.target, read=bucket.results)


@contextmanager
def hanging_job(source, output, *flags):
    """Another process, which has finished every row of `source` but the last."""
    command = [*FAKE_SHOAL, "batch", "model", "-i", source, "-o", output, "--window", "1", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"HANG": "1"}, text=True, **pipes) as job:
        try:
            assert job.stderr.readline() == "hanging\n", job.stderr.read()
            yield job
        finally:
            job.kill()


def test_a_live_writer_is_respected_and_a_killed_one_is_resumed(run, source, out, monkeypatch):
    source.write_bytes(text(*map(row, "abc"), row("d", "hang")))
    with hanging_job(source, out.name, "--part-seconds", "0.1") as job:
        wait_for(lambda: len(answers(out.read())) == 3)  # so results do not wait for the job's end
        before = out.read()
        with pytest.raises(ShoalError, match="another job is writing"):
            run(target=out.name)
        assert job.poll() is None and not run.starts
    monkeypatch.setattr(writer_lock, "_HEARTBEAT_SECONDS", 0.05)
    assert run(target=out.name).asked == ["hang"]
    assert out.read().startswith(before)
    assert set(answers(out.read())) == set("abcd")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stores_what_is_finished_and_says_how_to_resume(run, source, out, capsys, number):
    async def during(prompt):
        if prompt == "say d":
            signal.raise_signal(number)
            await asyncio.Event().wait()

    source.write_bytes(text(*map(row, "abcd")))
    with pytest.raises(SystemExit) as stopped:
        run("--part-seconds", 3600, target=out.name, engine=FakeEngine(during=during))
    printed = capsys.readouterr()
    assert stopped.value.code == 128 + number
    assert json.loads(printed.out)["succeeded"] == 3 and "again to resume" in printed.err
    assert run(target=out.name).asked == ["say d"]
    assert set(answers(out.read())) == set("abcd")


def test_a_lost_engine_fails_no_row(run, source, out):
    async def during(prompt):
        if prompt == "say c":
            raise EngineError("no worker is left")

    source.write_bytes(text(*map(row, "abc")))
    with pytest.raises(EngineError, match=r"no worker is left\. Run the same command again"):
        run(target=out.name, engine=FakeEngine(during=during))
    assert not errors(out.read())
    assert run(target=out.name).asked == ["say c"]


def test_failed_rows_run_again_only_when_asked(run, source, out):
    source.write_bytes(text(row("a"), row("b", "refused"), "oops", row("d")))
    run(target=out.name)
    assert run(target=out.name, engine=FakeEngine(refuses=())).asked == []
    assert run("--retry-failed", target=out.name, engine=FakeEngine(refuses=())).asked == ["refused"]
    assert answers(out.read()) == {"a": "SAY A", "b": "REFUSED", "d": "SAY D"}
    assert list(errors(out.read())) == [3]


def test_error_rows_follow_edits_to_the_input(run, source, out):
    source.write_bytes(text(row("a"), row("b", "refused"), "oops", row("a"), "still bad"))
    run(target=out.name)
    assert sorted(errors(out.read())) == [2, 3, 4, 5]
    source.write_bytes(text(row("new"), row("b"), row("c"), row("a"), "", "still bad"))
    assert run(target=out.name).asked == ["say b", "say c", "say new"]
    assert set(answers(out.read())) == {"a", "b", "c", "new"}
    assert list(errors(out.read())) == [6]


def test_answers_to_another_body_are_not_taken_as_done(run, source, out):
    source.write_bytes(text(*map(row, "abc")))
    run(target=out.name)
    before = out.read()
    source.write_bytes(text(row("a"), row("b", temperature=0), row("c")))
    with pytest.raises(ShoalError, match=r'"b" for another request than the one on line 2'):
        run("--retry-failed", target=out.name)
    assert out.read() == before and run.starts == 1
    assert run("--redo-changed", target=out.name).asked == ["say b"]
    assert set(answers(out.read())) == set("abc")


def test_answers_of_another_model_or_batch_are_not_taken_as_done(run, source, out):
    source.write_bytes(text(row("a"), "oops"))
    run(target=out.name)
    before = out.read()
    with pytest.raises(ShoalError, match="another model"):
        run("--retry-failed", "--redo-changed", target=out.name, engine=FakeEngine(weights=b"b" * 32))
    source.write_bytes(text(row("x")))
    with pytest.raises(ShoalError, match="another batch"):
        run("--retry-failed", "--redo-changed", target=out.name)
    assert out.read() == before


def test_errors_of_another_model_are_not_taken_as_done(run, source, target):
    source.write_bytes(text(row("a", "refused")))
    assert run().failed == 1
    assert run(engine=FakeEngine(weights=b"b" * 32, refuses=())).failed == 0
    assert answers(target.read_bytes()) == {"a": "REFUSED"} and not errors(target.read_bytes())


def test_a_file_cut_at_any_byte_is_repaired(run, source, target):
    source.write_bytes(text(row("a"), row("b")))
    run()
    whole = target.read_bytes()
    first = whole.index(b"\n")
    for length in [*range(20), *range(20, len(whole), 37), *range(first - 2, first + 20), len(whole) - 1]:
        for zeros in (b"", b"\0" * 9) if length else (b"",):
            target.write_bytes(whole[:length] + zeros)
            kept = whole[: length + (not zeros)].count(b"\n")  # a result that lacks only its newline stands
            assert run().resumed == kept, length
            assert answers(target.read_bytes()) == {"a": "SAY A", "b": "SAY B"}
            assert target.read_bytes().endswith(b"\n")


def test_rewriting_keeps_the_lock_the_link_and_the_mode(run, source, target, tmp_path):
    refusals = []

    async def during(prompt):
        with pytest.raises(ShoalError, match="another job is writing") as refusal:
            run()
        refusals.append(refusal)

    target.symlink_to(tmp_path / "real")
    source.write_bytes(text(row("a", "refused"), row("b")))
    run()
    target.write_bytes(target.read_bytes() * 2)  # as if two copies had been joined
    target.chmod(0o640)
    inode = target.stat().st_ino
    run("--retry-failed", engine=FakeEngine(during=during, refuses=()))
    assert refusals and target.stat().st_ino != inode
    assert answers(target.read_bytes()) == {"a": "REFUSED", "b": "SAY B"}
    assert target.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "real"}


OPENAI_RESULT = b'{"id": "batch_req_1", "custom_id": "a", "response": {"status_code": 200}, "error": null}'


@pytest.mark.parametrize("content", [b"notes\n", b"notes", b"\0\0\0", b'{"id": 1}', OPENAI_RESULT, text(row("a"))])
def test_an_unrelated_file_is_left_alone(run, source, target, content):
    source.write_bytes(text(row("a")))
    target.write_bytes(content)
    with pytest.raises(ShoalError, match=r"line 1 of .* is not a result of shoal batch"):
        run("--retry-failed", "--redo-changed")
    assert target.read_bytes() == content and not run.starts


def test_an_unusable_output_is_refused_before_the_model_loads(run, source, tmp_path, monkeypatch):
    source.write_bytes(text(row("a")))
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    job_folder = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    job_folder.mkdir(parents=True)
    monkeypatch.chdir(job_folder)
    cases = {
        source: "is the input",
        f"file://{source}": "is the input",
        tmp_path / "soft": "is the input",
        tmp_path / "hard": "is the input",
        tmp_path: "a folder",
        os.devnull: "a device",
        tmp_path / "missing/out.jsonl": "there is no folder",
        tmp_path / "out.jsonl.gz": "plain text",
        "out.jsonl": "Ray job's working folder",
    }
    for name, message in cases.items():
        with pytest.raises(ShoalError, match=message):
            run(target=name)
    assert source.read_bytes() == text(row("a")) and not run.starts and not any(job_folder.iterdir())


def test_a_deleted_output_stops_the_job(run, source, target):
    async def during(prompt):
        target.unlink()
        await asyncio.Event().wait()

    source.write_bytes(text(row("a")))
    with pytest.raises(ShoalError, match="was deleted or replaced"):
        run(engine=FakeEngine(during=during))


def test_a_full_disk_ends_the_job_with_a_message_and_it_resumes(run, source, target):
    source.write_bytes(text(*(row(str(number)) for number in range(50))))
    command = ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh", *FAKE_SHOAL, "batch", "model", "-i", source, "-o", target]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (job.returncode, job.stderr) == (1, f"shoal: cannot write {target}: File too large\n")
    assert not target.read_bytes().endswith(b"\n")
    assert 0 < run().resumed < 50
    assert len(answers(target.read_bytes())) == 50


def test_the_command_prints_a_summary_and_fails_above_five_percent(source, target, tmp_path):
    source.write_bytes(text("oops", *(row(str(number)) for number in range(18))))
    command = [*FAKE_SHOAL, "batch", "-i", source, "-o", target, "--config", tmp_path / "config.yaml"]
    for settings, status in (("", 1), ("max-failed-share: 6%", 0)):
        (tmp_path / "config.yaml").write_text(f"model: any\nport: 8000\n{settings}")
        job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert job.returncode == status, job.stderr
        assert job.stdout.startswith("19 rows: 18 succeeded, 1 failed")
        assert ("5.26% of the rows failed" in job.stderr) == bool(status)

"""Programs and files from Shoal 0.1.0 work unchanged. README.md says how the files in release/ were made."""

import json
import pickle
import shutil
import uuid
from pathlib import Path

import fsspec
import pytest

from shoal import Client, KvCacheConfig
from shoal.cli.main import shoal as command_line
from tests.compatibility.release import program
from tests.processes import Server

RELEASE = Path(__file__).with_name("release")
MODEL = RELEASE / "model"
CONFIG = RELEASE / "config.yaml"
UNFINISHED = {"long-1": "a" * 1500, "long-2": "a" * 1500}  # the batch's remaining rows, and their answers


def release_answers():
    """The program's output under the release. Floats match approximately, since CPUs differ in how sums round."""
    return json.loads(
        (RELEASE / "answers.json").read_text(), parse_float=lambda text: pytest.approx(float(text), abs=1e-3)
    )


def test_a_program_gets_the_same_answers(shared_ray):
    assert program.main(MODEL) == release_answers()


@pytest.mark.slow
def test_a_config_file_starts_the_same_server():
    with Server(MODEL, "--config", CONFIG) as server, Client(server.address) as client:
        assert program.ask(client) == release_answers()


@pytest.mark.parametrize(("suffix", "load"), [("msgpack", KvCacheConfig.from_bytes), ("pickle", pickle.loads)])
def test_a_serialised_cache_config_loads(suffix, load):
    expected = KvCacheConfig(tokens_per_block=16, host_cache_size=2**30, max_attention_window=[64, 128], dtype="fp8")
    assert load((RELEASE / f"kv_cache_config.{suffix}").read_bytes()) == expected


def resume_batch(output, capsys):
    """Runs `shoal batch` in this process, and checks that it ran only the unfinished rows."""
    files = [MODEL, "--config", CONFIG, "-i", RELEASE / "requests.jsonl", "-o", output]
    command_line.main(["batch", *map(str, files), "--max-failed-share", "20%", "--json"], standalone_mode=False)
    summary = json.loads(capsys.readouterr().out)
    assert [summary[key] for key in ("rows", "resumed", "succeeded", "failed")] == [5, 3, 4, 1]
    assert summary["completion_tokens"] == 3000


def check_results(before, after):
    """The release's lines are kept byte for byte (each has a random request id), and the other rows follow."""
    assert after.startswith(before)
    added = [json.loads(line) for line in after.removeprefix(before).splitlines()]
    texts = [(result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in added]
    assert sorted(texts) == sorted(UNFINISHED.items())


def test_a_half_done_batch_resumes_in_a_file(shared_ray, tmp_path, capsys):
    output = Path(shutil.copy(RELEASE / "results.jsonl", tmp_path))
    before = output.read_bytes()
    resume_batch(output, capsys)
    check_results(before, output.read_bytes())


@pytest.mark.slow
def test_a_half_done_batch_resumes_in_an_object_store(shared_ray, capsys):
    store, folder = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    store.put(str(RELEASE / "parts"), folder, recursive=True)

    def read():
        manifest = json.loads(store.cat_file(f"{folder}/manifest.json"))
        return manifest["complete"], b"".join(store.cat_file(f"{folder}/{part['name']}") for part in manifest["parts"])

    was_complete, before = read()
    resume_batch(folder, capsys)
    is_complete, after = read()
    assert (was_complete, is_complete) == (False, True)
    check_results(before, after)

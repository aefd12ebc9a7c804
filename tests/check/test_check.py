"""`shoal check` at toy sizes, so that it still works when a GPU is at hand."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shoal.check import SECTION_NAMES, workers
from shoal.check.processes import can_start, run_sections
from shoal.check.run import run_check
from shoal.check.sections import Section, builtin_sections
from shoal.cli.main import shoal as command_line
from shoal.errors import ConfigError
from tests.check import failing
from tests.kernels.wrong_ops import with_wrong_scale

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[2]
# Every process of the run imports this first. An import of a module that is None fails.
A_BARE_HOST = 'import sys; sys.modules.update(dict.fromkeys(["ray", "pydantic", "msgspec", "grpc", "fastapi"]))'


@pytest.mark.slow
def test_it_passes_on_a_cpu_without_the_serving_libraries(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(A_BARE_HOST)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "shoal", "check", tiny, "--device", "cpu", "--kv-cache-dtype", "fp8"]
    environment = os.environ | {"PYTHONPATH": path, "HF_TOKEN": "hf_secret"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for said in ("graphs off", "decode attention", "TFLOP/s", "pinned copy", "tokens/s", "encoding=fp8", "all passed"):
        assert said in result.stdout
    report = (tmp_path / "shoal-check.md").read_text()
    for said in ("- torch: 2.", "- settings: kv_cache_dtype=fp8", "bit-equal", "a replayed decode step", "all passed"):
        assert said in report
    assert report.count("| ok |") == len(list(builtin_sections(CPU))) + 1
    assert "hf_secret" not in report


@pytest.mark.slow
def test_a_slightly_wrong_attention_fails_the_worker_check():
    with pytest.raises(AssertionError, match="a logprob is off by"):
        workers.check_worker(with_wrong_scale(CPU, 0.9), workers.TOY, graphs=False)


def test_a_failed_section_is_named_and_the_rest_still_run(tmp_path, capsys):
    works = {"kernels, broken": failing.raises, "kernels, crashing": failing.crashes, "worker, sound": failing.passes}
    sections = [Section(title, work, 1) for title, work in works.items()]
    assert not run_check(CPU, sections, tmp_path / "report.md", jobs=1, timeout=300, settings={})
    printed, report = capsys.readouterr().out, (tmp_path / "report.md").read_text()
    assert printed.endswith("FAILED: kernels, broken; kernels, crashing\n")
    assert "ValueError: wrong value" in printed
    for said in ("| kernels, crashing | CRASHED (Segmentation fault", "in crashes", "| worker, sound | ok |", "it ran"):
        assert said in report
    for said in ("a driver's complaint", "Traceback", "wrong value in ~/models", "- triton: ", "- device: CPU"):
        assert said in report


def test_a_section_that_hangs_is_ended():
    (outcome,) = run_sections([Section("worker", failing.hangs, 1)], jobs=1, gpu_bytes=None, timeout=0.5)
    assert outcome.verdict == "TIMED OUT"
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_section_also_runs_in_a_fresh_interpreter_as_on_a_gpu():
    section = next(section for section in builtin_sections(CPU) if section.name == "kernels")
    (outcome,) = run_sections([section], jobs=1, gpu_bytes=1 << 30, timeout=300)
    assert outcome.passed, outcome.output
    assert "sample 7 1003: ok" in outcome.output


def test_an_interrupt_ends_the_sections_that_still_run():
    sections = [Section("hangs", failing.hangs, 1), Section("passes", failing.passes, 1)]
    outcomes = run_sections(sections, jobs=2, gpu_bytes=None, timeout=300)
    assert next(outcomes).title == "passes"  # so they ran side by side
    outcomes.close()
    assert not multiprocessing.active_children()


def test_sections_share_a_gpu_within_its_cores_and_memory_and_timings_run_alone():
    small, large, timing = (Section("", failing.passes, gpu_bytes) for gpu_bytes in (2, 30, None))
    assert can_start(small, [small, small], jobs=3, gpu_bytes=6)
    assert not can_start(small, [small, small], jobs=2, gpu_bytes=6)
    assert not can_start(small, [small, small], jobs=3, gpu_bytes=5)
    assert can_start(large, [], jobs=3, gpu_bytes=5)
    assert not can_start(timing, [small], jobs=3, gpu_bytes=99)
    assert not can_start(small, [timing], jobs=3, gpu_bytes=99)
    alone = {section.name for section in builtin_sections(torch.device("cuda")) if section.gpu_bytes is None}
    assert alone == {"kernel-speed", "host-copies", "model-speed"}


def test_the_benchmarks_entry_lists_every_section():
    sections = runpy.run_path(str(ROOT / "benchmarks" / "gpu_check.py"))["sections"](torch.device("cuda"))
    assert len(dict(sections)) == len(sections)
    assert {title.partition(",")[0] for title in dict(sections)} == set(SECTION_NAMES) - {"model"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only kernel", "--only takes kernels, layer-kinds, .*; not 'kernel'"),
        ("--only kernels worker", "--only kernels,worker"),
        ("--only model", "needs a MODEL"),
        ("m --only kernels", "give --only kernels,model"),
        ("--exact", "--exact is for a model's start-up check"),
        ("m --dtype int8", "dtype must be"),
        (". --device cpu", "has no config.json"),
        ("--device cpu --report no/folder/report.md", "cannot write no/folder/report.md"),
        ("", "finds no GPU. --device cpu runs"),
    ],
)
def test_a_mistake_is_refused_before_any_section_runs(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match=message):
        command_line(["check", *arguments.split()], standalone_mode=False)
    assert not list(tmp_path.iterdir())

"""Chooses the sections of `shoal check`, runs them, and keeps the report up to date."""

import os
import textwrap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import psutil
import torch

from shoal.check import SECTION_NAMES
from shoal.check.processes import Outcome, run_sections
from shoal.check.report import describe_machine, format_report, summarise
from shoal.check.sections import CPU_THREADS, Section, builtin_sections, model_section
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.memory.host import free_host_memory

_HOST_BYTES_PER_JOB = 3 << 30  # torch, a CUDA context and Triton's compiler


def open_gpu_or_cpu(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"torch {torch.__version__} finds no GPU. --device cpu runs at toy sizes without one")
    return torch.device(name)


def choose_sections(device: torch.device, names: Collection[str], model: EngineConfig | None) -> list[Section]:
    """The sections with those names, in the order in which they run."""
    sections = list(builtin_sections(device))
    if model is not None and "model" in names:
        sections.append(model_section(model, device))
    return [section for name in SECTION_NAMES if name in names for section in sections if section.name == name]


def _default_jobs(device: torch.device) -> int:
    """A section on a GPU spends most of its time compiling, on one core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    by_cores = cores if device.type == "cuda" else cores // CPU_THREADS
    return max(min(by_cores, free_host_memory() // _HOST_BYTES_PER_JOB), 1)


def run_check(
    device: torch.device,
    sections: Sequence[Section],
    report: Path,
    *,
    jobs: int | None,
    timeout: float,
    settings: Mapping[str, object],
) -> bool:
    """Run the sections, print each outcome, and return whether all passed. `settings` go into the report.

    The report is rewritten after each section, so that it survives an interrupt or a crash of the machine.
    """
    facts, titles, outcomes = describe_machine(device), [section.title for section in sections], list[Outcome]()
    if settings:
        facts["settings"] = ", ".join(f"{name}={value}" for name, value in settings.items())

    def write_report() -> None:
        try:
            report.write_text(format_report(facts, titles, outcomes), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {report} ({error.strerror}): give another file with --report") from None

    write_report()
    jobs = jobs or _default_jobs(device)
    gpu_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    print(f"{facts['device']}; torch {torch.__version__}; {len(titles)} sections, up to {jobs} at once", flush=True)
    is_shown = {section.title: section.gpu_bytes is None for section in sections}  # timings, and a user's model
    for outcome in run_sections(sections, jobs, gpu_bytes, timeout):
        outcomes.append(outcome)
        write_report()
        print(f"{outcome.verdict:9} {outcome.seconds:4.0f} s  {outcome.title}", flush=True)
        if outcome.output.strip() and (is_shown[outcome.title] or not outcome.passed):
            lines = outcome.output.rstrip().splitlines()
            print(textwrap.indent("\n".join(lines if outcome.passed else lines[-12:]), "    "), flush=True)
    print(f"\nThe report is in {report}\n{summarise(titles, outcomes)}")
    return all(outcome.passed for outcome in outcomes)

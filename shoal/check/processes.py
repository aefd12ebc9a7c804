"""Runs sections side by side, each in a process of its own, so that a crash or a hang costs only that section."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch

from shoal.check.sections import Section

_STACK_DUMP_SECONDS = 5  # that a section gets to print where it hangs
_EXIT_SECONDS = 10  # a process that is stuck in the GPU's driver can outlive SIGKILL


@dataclass(frozen=True)
class Outcome:
    """How a section ended."""

    title: str
    verdict: str  # "ok", "FAILED", "TIMED OUT", or "CRASHED" with the signal
    seconds: float
    output: str  # all that it printed, with the traceback of a failure

    @property
    def passed(self) -> bool:
        return self.verdict == "ok"


def _run_in_child(work: Callable[[], object], log: Path) -> None:
    with log.open("ab") as file:  # at the level of descriptors, to catch what the driver and the compiler print
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and ends its children
    torch.set_num_threads(1)  # its threads would spin on the cores that the kernels and other sections need
    try:
        work()
    except Exception:
        traceback.print_exc()
        sys.exit(1)


class _Child:
    """A running section."""

    def __init__(self, section: Section, log: Path, timeout: float, on_gpu: bool) -> None:
        # A fork server imports torch once for all sections. But an import may start CUDA, which survives no fork.
        context = multiprocessing.get_context("spawn") if on_gpu else multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        log.touch()
        self.section = section
        self.process = context.Process(target=_run_in_child, args=(section.work, log), daemon=True)
        self.process.start()
        self._log = log
        self._started = time.monotonic()
        self.deadline = self._started + timeout

    def finish(self) -> Outcome:
        """Collect the outcome. A process that still runs has timed out, and is ended."""
        seconds, code = time.monotonic() - self._started, self.process.exitcode
        if code is None:
            self.process.terminate()
            self.process.join(_STACK_DUMP_SECONDS)
            self.kill()
            verdict = "TIMED OUT"
        elif code < 0:
            verdict = f"CRASHED ({signal.strsignal(-code)})"
        else:
            verdict = "FAILED" if code else "ok"
        return Outcome(self.section.title, verdict, seconds, self._log.read_text(errors="replace"))

    def kill(self) -> None:
        self.process.kill()
        self.process.join(_EXIT_SECONDS)


def can_start(section: Section, running: Sequence[Section], jobs: int, gpu_bytes: int | None) -> bool:
    """Whether the section may run beside these. On an idle machine any may, even one that looks too large."""
    if not running:
        return True
    needs = [each.gpu_bytes for each in (section, *running)]
    return None not in needs and len(needs) <= jobs and (gpu_bytes is None or sum(filter(None, needs)) <= gpu_bytes)


def run_sections(sections: Sequence[Section], jobs: int, gpu_bytes: int | None, timeout: float) -> Iterator[Outcome]:
    """Yield each section's outcome as it ends. At most `jobs` run at once, within `gpu_bytes` (None on a CPU)."""
    waiting, running = list(sections), list[_Child]()
    with tempfile.TemporaryDirectory(prefix="shoal-check-") as folder:
        try:
            while waiting or running:
                for section in list(waiting):
                    if can_start(section, [child.section for child in running], jobs, gpu_bytes):
                        waiting.remove(section)
                        running.append(_Child(section, Path(folder, str(len(waiting))), timeout, gpu_bytes is not None))
                next_deadline = min(child.deadline for child in running)
                wait([child.process.sentinel for child in running], max(next_deadline - time.monotonic(), 0))
                for child in list(running):
                    if not child.process.is_alive() or time.monotonic() >= child.deadline:
                        outcome = child.finish()
                        running.remove(child)
                        yield outcome
        finally:
            for child in running:
                child.kill()

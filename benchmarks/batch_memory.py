"""The peak memory of `shoal batch` for a given number of rows. Linux only.

python benchmarks/batch_memory.py ROWS MODEL [FLAG...]
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass
class PeakMemory:
    """A finished job's summary, and the peak resident memory of its processes."""

    summary: dict[str, Any]
    job_bytes: int  # the command's own process, which reads and writes the rows
    engine_bytes: int  # the peaks of Ray's processes and the workers, added up


def _peak(pid: int) -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(match[1]) << 10
    return 0


def measure(command: Sequence[str], rows: int, folder: Path) -> PeakMemory:
    """Run a `shoal batch` command on `rows` generated rows, in `folder`."""
    source = folder / f"in-{rows}.jsonl"
    with source.open("w") as file:
        for number in range(rows):
            body = {"prompt": f"{number % 7}: {number}", "max_tokens": 1}
            row = {"custom_id": f"request-{number}", "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(row), file=file)
    peaks: dict[int, int] = {}
    files = ["-i", str(source), "-o", str(folder / f"out-{rows}.jsonl"), "--json"]
    with subprocess.Popen([*command, *files], stdout=subprocess.PIPE) as job:
        while job.poll() is None:
            for pid in (job.pid, *(child.pid for child in psutil.Process(job.pid).children(recursive=True))):
                peaks[pid] = _peak(pid) or peaks.get(pid, 0)
            time.sleep(0.1)
        printed = job.communicate()[0]
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, job.args)
    return PeakMemory(json.loads(printed.splitlines()[-1]), peaks.pop(job.pid), sum(peaks.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run = measure([sys.executable, "-m", "shoal", "batch", *sys.argv[2:]], int(sys.argv[1]), Path(scratch))
    print(
        f"{run.summary['rows']:,} rows in {run.summary['seconds']:.0f} s: "
        f"job {run.job_bytes / 2**20:.1f} MiB, Ray and workers {run.engine_bytes / 2**20:.0f} MiB"
    )

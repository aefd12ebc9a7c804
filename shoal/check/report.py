"""The report of `shoal check`, in Markdown, to attach to a bug report.

It holds no environment variable, host name or serial number, and the home folder is written as ~.
"""

import platform
import shutil
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import psutil
import torch

from shoal._fields import format_size
from shoal.check.processes import Outcome

_PACKAGES = ("shoal", "torch", "triton", "transformers", "numpy", "ray")
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")
_MAX_OUTPUT = 20_000  # characters of a section's output, of which the end has the traceback


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _driver() -> str:
    """The driver's version. The NVIDIA file goes on to name the machine that built it, which is left out."""
    for path in map(Path, _DRIVER_FILES):
        if path.is_file():
            return next((word for word in path.read_text().split() if word[0].isdigit() and "." in word), "unknown")
    return "unknown"


def describe_machine(device: torch.device) -> dict[str, str]:
    """The versions and the hardware on which a kernel's behaviour can depend."""
    facts = {package: _version(package) for package in _PACKAGES}
    facts["Python"] = platform.python_version()
    facts["system"] = f"{platform.system()} {platform.release()}, {platform.machine()}"
    facts["host"] = f"{psutil.cpu_count()} cores, {format_size(psutil.virtual_memory().total)}"
    facts["C compiler"] = next((name for name in ("gcc", "clang") if shutil.which(name)), "none found")
    if device.type != "cuda":
        return facts | {"device": "CPU, toy sizes"}
    gpu, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    return facts | {
        "device": f"{gpu.name}, the first of {torch.cuda.device_count()}",
        "architecture": f"{gpu.major}.{gpu.minor}, {gpu.multi_processor_count} multiprocessors",
        "GPU memory": f"{format_size(free)} free of {format_size(total)}",
        "driver": _driver(),
        "runtime": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
    }


def summarise(titles: Sequence[str], outcomes: Sequence[Outcome]) -> str:
    """One line: that all passed, or which sections failed and how many did not end."""
    failed = [outcome.title for outcome in outcomes if not outcome.passed]
    parts = [f"FAILED: {'; '.join(failed)}"] if failed else []
    if len(outcomes) < len(titles):
        parts.append(f"{len(titles) - len(outcomes)} of {len(titles)} sections did not run to their end")
    return ". ".join(parts) or "all passed"


def format_report(facts: Mapping[str, str], titles: Sequence[str], outcomes: Sequence[Outcome]) -> str:
    """The machine, a table of the sections, and then each one's output, with the failures first."""
    by_title = {outcome.title: outcome for outcome in outcomes}
    lines = ["# shoal check", "", summarise(titles, outcomes), ""]
    lines += [f"- {name}: {value}" for name, value in facts.items()]
    lines += ["", "| section | result | seconds |", "| --- | --- | --- |"]
    for title in titles:
        ended = by_title.get(title)
        lines.append(f"| {title} | {ended.verdict} | {ended.seconds:.0f} |" if ended else f"| {title} | not run | |")
    for outcome in sorted(outcomes, key=lambda each: (each.passed, titles.index(each.title))):
        output = outcome.output.rstrip()
        output = output if len(output) <= _MAX_OUTPUT else f"[...]\n{output[-_MAX_OUTPUT:]}"
        lines += ["", f"## {outcome.title}: {outcome.verdict}", "", "````text", output, "````"]
    text, home = "\n".join(lines) + "\n", str(Path.home()).rstrip("/")
    return text.replace(f"{home}/", "~/") if home else text

"""`shoal check`, from a clone in which Shoal is not installed: PYTHONPATH=. python benchmarks/gpu_check.py"""

import sys
from collections.abc import Callable

import torch

from shoal.check.sections import builtin_sections
from shoal.cli.main import main


def sections(device: torch.device) -> list[tuple[str, Callable[[], object]]]:
    """The title of each check or timing, and a function that runs it in this process: for a profiler or a debugger."""
    return [(section.title, section.work) for section in builtin_sections(device)]


if __name__ == "__main__":
    sys.argv.insert(1, "check")
    main()

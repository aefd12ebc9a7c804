"""What a worker leaves behind, to tell a crash of its own from a kill. Ray reports both alike.

The record is a file beside Ray's logs. Its first line names the request that has the current step to itself, and on a
fatal signal Python writes a traceback below. SIGKILL writes nothing.
"""

import faulthandler
import os
from dataclasses import dataclass
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_HEADER_BYTES = 64


@dataclass(frozen=True)
class Failure:
    reason: str
    crashed: bool = False  # by its own doing, so that a request may be to blame
    culprit: str | None = None  # the request that had the fatal step to itself


class WorkerCrashError(Exception):
    """Carries a `Failure` out of a worker that can still speak."""


class CrashRecord:
    def __init__(self) -> None:
        node = ray._private.worker.global_worker.node
        assert node is not None
        self.path = str(Path(node.get_logs_dir_path(), f"shoal-{os.getpid()}.crash"))
        self.alone: str | None = None
        self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        os.write(self._file, b"\n".rjust(_HEADER_BYTES))
        faulthandler.enable(self._file)

    def note_isolated(self, request_id: str | None) -> None:
        self.alone = request_id
        os.pwrite(self._file, (request_id or "").encode().ljust(_HEADER_BYTES - 1), 0)


def _read(path: str) -> Failure | None:
    alone, *rest = Path(path).read_text(errors="replace").splitlines()
    return Failure(f"it crashed ({rest[0]}; see {path} on its node)", True, alone.strip() or None) if rest else None


async def read_crash_record(node_id: str, path: str) -> Failure | None:
    """None if the worker did not crash. Raises a RayError if its node is gone."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    call = ray.remote(_read).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(path)
    death: Failure | None = await call
    return death

"""Crash records: files that tell a worker's crash from a kill, which Ray reports alike.

Each shard keeps one beside Ray's logs. Its first line is the id of the request that is isolated in the current step,
if any. On a fatal signal, `faulthandler` writes a traceback below that line. SIGKILL writes nothing.
"""

import faulthandler
import logging
import os
from contextlib import suppress
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.cluster.messages import Failure
from shoal.cluster.runtime import ray_internals

_log = logging.getLogger(__name__)
_HEADER_BYTES = 64


class WorkerCrashError(Exception):
    """Raised by a worker actor whose engine thread has failed. Its arguments are the fields of a `Failure`."""


class CrashRecord:
    """The crash record of this process. Constructing it redirects `faulthandler` to the file."""

    def __init__(self) -> None:
        self.path = str(ray_internals.logs_dir() / f"shoal-{os.getpid()}.crash")
        self.isolated_id: str | None = None  # the id of the request that is isolated in the current step
        self._file = -1  # no descriptor, so writes fail
        try:
            self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            os.write(self._file, b"\n".rjust(_HEADER_BYTES))
            faulthandler.enable(self._file)
        except OSError as error:
            _log.warning("%s cannot be written, so a crash of this worker may look like a kill: %s", self.path, error)

    def note_isolated(self, request_id: str | None) -> None:
        """Record which request is isolated in the current step, or None if no request is."""
        self.isolated_id = request_id
        with suppress(OSError):
            os.pwrite(self._file, (request_id or "").encode().ljust(_HEADER_BYTES - 1), 0)


def _parse(path: str) -> Failure | None:
    header, *traceback = Path(path).read_text(errors="replace").splitlines()
    if not traceback:
        return None
    reason = f"it crashed ({traceback[0]}; see {path} on its node)"
    return Failure(reason, crashed=True, isolated_id=header.strip() or None)


async def read_crash_record(node_id: str, path: str) -> Failure | None:
    """The crash that a record on some node describes, or None if it shows none. Raises RayError if the node is gone."""
    on_that_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task = ray.remote(_parse).options(num_cpus=0, max_retries=0, scheduling_strategy=on_that_node)
    failure: Failure | None = await task.remote(path)
    return failure

"""Running Shoal as users do, and waiting for what it should do."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SHOAL = str(Path(sys.executable).with_name("shoal"))


def wait_for(condition, seconds=120):
    """The limit only ends a test that would otherwise hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def fresh_status(door):
    """A process that a busy machine holds up is asked again."""

    def if_fresh():
        status = door.status()
        parts = [status["controller"], *status["workers"]]
        return None if any(part["stale"] and part.get("state") != "dead" for part in parts) else status

    return wait_for(if_fresh)


def total(door, key):
    return sum(worker.get(key, worker["cache"].get(key)) for worker in fresh_status(door)["workers"])


def progress(door):
    """It grows by at least one for each token of a lone request, guessed or not."""
    return sum(worker["steps"] + worker["accepted_tokens"] for worker in fresh_status(door)["workers"])


def wait_until_routable(door):
    """The controller has heard of every request's end, and so of its blocks."""
    wait_for(lambda: not fresh_status(door)["controller"]["booked_requests"])


def wait_until_idle(door):
    wait_for(lambda: not any(total(door, key) for key in ("running", "waiting", "used_num_blocks")))


def shoal(*arguments, **options):
    return subprocess.run([SHOAL, *map(str, arguments)], capture_output=True, text=True, **options)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """`shoal serve` on free ports, in a process group of its own as under a shell."""

    def __init__(self, model, *flags, prefix=(), env=None):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [*prefix, SHOAL, "serve", str(model), "--port", "0", "--grpc-port", "0", *map(str, flags)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=env, start_new_session=True)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def interrupt(self):
        """Ctrl-C reaches the whole group."""
        os.killpg(self.process.pid, signal.SIGINT)

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"HTTP on (\S+), gRPC on (\S+)\n", self.log)

        try:
            self.url, self.address = wait_for(announced).groups()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.interrupt()
            try:
                self.process.wait(60)
            finally:
                self.process.kill()
        print(self.log)

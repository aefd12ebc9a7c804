"""Helpers that run the `shoal` command in a subprocess, and that wait on the status of a Client or an Engine."""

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
    """Polls `condition` and returns its first true result. The time limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.02)
    return result


def fresh_status(client):
    """Returns a status in which no live process is marked stale, as one can be on a busy machine."""

    def if_fresh():
        status = client.status()
        parts = [status["controller"], *status["workers"]]
        return None if any(part["stale"] and part.get("state") != "dead" for part in parts) else status

    return wait_for(if_fresh)


def total(client, key):
    """Sums a key of the workers' status, or of their cache's, over all workers."""
    return sum(worker.get(key, worker["cache"].get(key)) for worker in fresh_status(client)["workers"])


def progress(client):
    """Returns a counter that grows by at least one for each token of a lone request, with or without speculation."""
    return sum(worker["steps"] + worker["accepted_tokens"] for worker in fresh_status(client)["workers"])


def wait_until_routable(client):
    """Waits until the controller knows that every request has finished, and therefore where its blocks are cached."""
    wait_for(lambda: not fresh_status(client)["controller"]["booked_requests"])


def wait_until_idle(client):
    """Waits until no worker has a request, or a block in use."""
    wait_for(lambda: not any(total(client, key) for key in ("running", "waiting", "used_num_blocks")))


def shoal(*arguments, **options):
    """Runs the `shoal` command to its end, and captures its output."""
    return subprocess.run([SHOAL, *map(str, arguments)], capture_output=True, text=True, **options)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """`shoal serve` on free ports, in its own process group as under a shell.

    Entering it waits until it listens, and sets `url` (HTTP) and `address` (gRPC).
    """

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
        """Sends SIGINT to the whole process group, as Ctrl-C does."""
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

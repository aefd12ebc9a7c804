"""Processes that run llguidance, as their owner sees them. `grammar_server.py` is the other side."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from shoal._fields import format_size
from shoal.worker.scheduling.grammar_server import HEADER_BYTES, Ended, Job, Reply, frame

if TYPE_CHECKING:
    from llguidance import LLParserLimits

MAX_GRAMMAR_SECONDS = 20  # of processor time
MAX_GRAMMAR_BYTES = 1 << 30
MAX_GRAMMAR_STACK_BYTES = 8 << 20
_READ_BYTES = 1 << 18
_SERVER_SCRIPT = """
import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from shoal.worker.scheduling.grammar_server import serve
serve(*arguments)
"""


def parser_limits(grammar: str) -> "LLParserLimits":
    """llguidance's own limits, raised with a grammar's length so that the largest schema and `choice` fit.

    A short grammar keeps about the defaults, which end one that expands hugely, such as (a{1000}){1000}, early.
    """
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=2000 + len(grammar),
        step_max_items=50_000 + 8 * len(grammar),
        initial_lexer_fuel=1_000_000 + 32 * len(grammar),
        max_grammar_size=500_000 + 8 * len(grammar),
    )


def describe_end(ended: Ended) -> str:
    """Why a grammar's process died, in words for the grammar's author."""
    return {
        "time": f"it takes over {MAX_GRAMMAR_SECONDS} s to compile, or to find the next tokens: simplify it",
        "memory": f"it takes over {format_size(MAX_GRAMMAR_BYTES)} of memory: simplify it",
        "stack": "its rules or references are chained too deeply: flatten it",
        None: "its process keeps being killed",
    }[ended.limit]


class GrammarProcess:
    """One child of the server, which runs one job at a time. No method blocks, and `close` kills the child."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self._unsent = memoryview(b"")
        self._received = bytearray()

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    @property
    def is_receiving(self) -> bool:
        """Whether the job has ended, and a part of its reply has come."""
        return bool(self._received)

    def start(self, job: Job) -> None:
        self._unsent = memoryview(frame(job))
        self._send()

    def _send(self) -> None:
        try:
            while self._unsent:
                self._unsent = self._unsent[self.connection.send(self._unsent) :]
        except BlockingIOError:
            pass
        except ConnectionError:  # `poll` will find out why
            self._unsent = memoryview(b"")

    def poll(self) -> Reply | Ended | None:
        """Send and receive what the socket allows. Return the job's reply or the child's end, or else None."""
        self._send()
        received = self._received
        try:
            while len(received) < HEADER_BYTES + int.from_bytes(received[:HEADER_BYTES]):
                if not (data := self.connection.recv(_READ_BYTES)):
                    return Ended(None)
                received += data
        except BlockingIOError:
            return None
        except ConnectionError:
            return Ended(None)
        end = HEADER_BYTES + int.from_bytes(received[:HEADER_BYTES])
        message: Reply | Ended = pickle.loads(received[HEADER_BYTES:end])
        del received[:end]
        return message

    def close(self) -> None:
        with self.connection, suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # even if a fork of this process has a copy


def _stop_server(server: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    if server.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class GrammarCompiler:
    """Starts processes that have one model's tokenizer. Their server starts with the first, and again if it dies.

    `modules` hold the functions that their jobs will call.
    """

    def __init__(self, folder: Path, vocab_size: int, eos_ids: Sequence[int], modules: Sequence[str] = ()) -> None:
        self._arguments = [str(folder), vocab_size, list(eos_ids), list(modules)]
        self._control: socket.socket | None = None

    def start_process(self) -> GrammarProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control or self._start_server(), [b"."], [theirs.fileno()])
            except ConnectionError:
                self.close()
                socket.send_fds(self._start_server(), [b"."], [theirs.fileno()])
        return GrammarProcess(ours)

    def _start_server(self) -> socket.socket:
        control, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-c", _SERVER_SCRIPT, json.dumps([[*map(str, sys.path)], *self._arguments])]
        with theirs:
            server = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True)
        self._control, self._stop = control, weakref.finalize(self, _stop_server, server, control)
        return control

    def close(self) -> None:
        """End the server and all its processes. That also happens when this object is collected."""
        if self._control:
            self._control = None
            self._stop()

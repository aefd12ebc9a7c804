"""The fork server behind `GrammarCompiler`, and the loop that each of its children runs.

llguidance cannot be interrupted, and a client's grammar can make it run for minutes, take gigabytes or overflow the
stack. So it runs only in processes that can be killed. Loading the tokenizer takes far longer than most grammars do, so
one server loads it, and forks a child for each socket that it is sent:

    owner --- a socket ---> server --- fork ---> child
    owner <------------ Job, Reply, Job, Reply -> child
    owner <--- Ended ------ server                       if the child dies

The server kills a child when the owner closes its socket, and all of them when the owner is gone.
"""

import gc
import os
import pickle
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import psutil

from shoal.errors import RequestError
from shoal.worker.loading.tokenizer import tokenizer_json

if TYPE_CHECKING:  # llguidance is imported on first use, since a bare GPU host may lack it
    from llguidance import LLMatcher, LLTokenizer

HEADER_BYTES = 8  # a message's length, which precedes its pickle


@dataclass
class ChildState:
    """What a child keeps from one job to the next."""

    tokenizer: "LLTokenizer"
    matchers: dict[int, "LLMatcher"] = field(default_factory=dict)


class Job(NamedTuple):
    """A picklable function for a child to call. The child dies if the call exceeds one of the limits."""

    call: Callable[[ChildState], Any]
    cpu_seconds: float
    memory_bytes: int  # in all, beyond what the child was forked with
    stack_bytes: int


class Reply(NamedTuple):
    """A job's return value or exception, and the processor time that it took."""

    value: Any
    error: Exception | None
    cpu_seconds: float


class Ended(NamedTuple):
    """The news that a child has died."""

    limit: str | None  # "time", "memory" or "stack"; None if something else killed it


_LIMITS = {signal.SIGPROF: "time", signal.SIGABRT: "memory", signal.SIGSEGV: "stack", signal.SIGBUS: "stack"}


def frame(message: Job | Reply | Ended) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(HEADER_BYTES) + data


def load_tokenizer(folder: Path, vocab_size: int, eos_ids: Sequence[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(tokenizer_json(folder), n_vocab=vocab_size, eos_token=list(eos_ids))


def _set_limit(kind: int, value: int) -> None:
    with suppress(ValueError, OSError):  # the process already has a lower limit, or the system has no such limit
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _run_jobs(connection: socket.socket, tokenizer: "LLTokenizer | Exception", forked_bytes: int) -> None:
    """A child's life. If the tokenizer did not load, that error is the reply to every job."""
    state, reader = tokenizer if isinstance(tokenizer, Exception) else ChildState(tokenizer), connection.makefile("rb")
    while header := reader.read(HEADER_BYTES):
        job: Job = pickle.loads(reader.read(int.from_bytes(header)))
        _set_limit(resource.RLIMIT_AS, forked_bytes + job.memory_bytes)
        _set_limit(resource.RLIMIT_STACK, job.stack_bytes)
        signal.setitimer(signal.ITIMER_PROF, job.cpu_seconds)
        began, value, error = time.process_time(), None, None
        try:
            if isinstance(state, Exception):
                raise state
            value = job.call(state)
        except MemoryError:
            os.abort()  # as llguidance does
        except BaseException as raised:  # a panic in llguidance is no Exception, and cannot be pickled
            error = raised if isinstance(raised, Exception) else RequestError(f"llguidance failed: {raised!s:.500}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(frame(Reply(value, error, time.process_time() - began)))


class _Child(NamedTuple):
    pid: int
    connection: socket.socket
    exit_pipe: int  # only the child has its other end, so it closes when the child dies


class _Server:
    """Forks and kills the children. It has one thread, which makes forking safe."""

    def __init__(self, control: socket.socket, load: Callable[[], "LLTokenizer | Exception"]) -> None:
        self._control = control
        self._load = load
        self._tokenizer: LLTokenizer | Exception = RuntimeError("the tokenizer is not loaded")
        self._size = 0
        self._children: dict[int, _Child] = {}  # by both of its file descriptors
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)

    def run(self) -> NoReturn:
        while True:
            ready = [descriptor for descriptor, _ in self._poll.poll()]
            for child in {self._children[each] for each in ready if each in self._children}:
                self._end(child)
            if self._control.fileno() in ready:
                if not (descriptors := socket.recv_fds(self._control, 1, 1)[1]):
                    os.killpg(0, signal.SIGKILL)  # the server leads a process group of its own
                connection = socket.socket(fileno=descriptors[0])
                try:
                    self._fork(connection)
                except OSError:  # out of processes or memory, which the owner will take for a kill
                    connection.close()

    def _fork(self, connection: socket.socket) -> None:
        if isinstance(self._tokenizer, Exception):  # a load that failed is tried again, since its cause may have passed
            self._tokenizer = self._load()
            self._size = psutil.Process().memory_info().vms
            gc.freeze()  # or a child's collections would copy the server's pages
        exit_pipe, held_by_child = os.pipe()
        try:
            pid = os.fork()
        except OSError:
            os.close(exit_pipe)
            os.close(held_by_child)
            raise
        if not pid:
            try:
                for descriptor in (self._control.fileno(), exit_pipe, *self._children):
                    os.close(descriptor)
                os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # to nowhere, since a panic may quote the grammar
                _run_jobs(connection, self._tokenizer, self._size)
            finally:
                os._exit(0)
        os.close(held_by_child)
        for descriptor in (connection.fileno(), exit_pipe):
            self._children[descriptor] = _Child(pid, connection, exit_pipe)
            self._poll.register(descriptor, select.POLLHUP)

    def _end(self, child: _Child) -> None:
        """Kill a child unless it is dead already, and tell the owner why it died, unless the owner has left."""
        os.kill(child.pid, signal.SIGKILL)
        status = os.waitpid(child.pid, 0)[1]
        limit = next((name for number, name in _LIMITS.items() if os.WTERMSIG(status) == number), None)
        for descriptor in (child.connection.fileno(), child.exit_pipe):
            self._poll.unregister(descriptor)
            del self._children[descriptor]
        os.close(child.exit_pipe)
        with child.connection, suppress(OSError):
            child.connection.send(frame(Ended(limit)), socket.MSG_DONTWAIT)


def serve(folder: str, vocab_size: int, eos_ids: list[int], modules: list[str]) -> NoReturn:
    """Run the server, whose standard input is the owner's socket. `modules` are imported once for all the children."""
    _set_limit(resource.RLIMIT_CORE, 0)
    _set_limit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1])  # two for each child
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the owner ignores it, a child's exit status would be lost

    def load() -> "LLTokenizer | Exception":
        try:
            for name in modules:
                import_module(name)
            return load_tokenizer(Path(folder), vocab_size, eos_ids)
        except Exception as error:
            return error

    _Server(socket.socket(fileno=sys.stdin.fileno()), load).run()

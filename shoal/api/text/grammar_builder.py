"""Builds and tries out a request's grammar, in a process that is killed when no request waits for it any more."""

import asyncio
import hashlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer

from shoal.errors import EngineError, RequestError
from shoal.worker.scheduling.grammar_process import (
    MAX_GRAMMAR_BYTES,
    MAX_GRAMMAR_SECONDS,
    MAX_GRAMMAR_STACK_BYTES,
    GrammarCompiler,
    GrammarProcess,
    describe_end,
    parser_limits,
)
from shoal.worker.scheduling.grammar_server import ChildState, Ended, Job, Reply

# Makes a grammar in llguidance's format, or raises RequestError. It must be picklable.
MakeGrammar = Callable[[LLTokenizer], str]

# Each queue's limit on processor time, and how many processes it runs at once. A grammar that runs out of time starts
# again in the next queue, so a quick one never waits for more than the start of a slow one.
_QUEUES = ((0.1, 4), (1.5, 2), (MAX_GRAMMAR_SECONDS, 2))
_MAX_FORCED_TOKENS = 2  # that the trial follows
_MAX_CACHED_CHARACTERS = 16 << 20
_MAX_CACHED = 1024


def _build_and_try(pickled: bytes, state: ChildState) -> str:
    """Make a grammar, and follow its first tokens while it leaves no choice. This runs in the grammar's process."""
    grammar: str = pickle.loads(pickled)(state.tokenizer)
    matcher = LLMatcher(state.tokenizer, grammar, log_level=0, limits=parser_limits(grammar))
    if matcher.is_error():
        raise RequestError(f"the grammar is not valid: {matcher.get_error():.500}")
    for _ in range(_MAX_FORCED_TOKENS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped() or allowed.bit_count() != 1:
            break
        matcher.consume_token(allowed.bit_length() - 1)
    if fault := matcher.get_error().partition("\n")[0]:
        raise RequestError(f"the grammar cannot be followed: {fault:.500}")
    return grammar


async def _run(process: GrammarProcess, job: Job) -> Reply | Ended:
    loop, has_news, descriptor = asyncio.get_running_loop(), asyncio.Event(), process.connection.fileno()
    process.start(job)
    loop.add_reader(descriptor, has_news.set)
    loop.add_writer(descriptor, has_news.set)
    try:
        while (message := process.poll()) is None:
            if not process.is_sending:
                loop.remove_writer(descriptor)
            has_news.clear()
            await has_news.wait()
        return message
    finally:
        loop.remove_reader(descriptor)
        loop.remove_writer(descriptor)


@dataclass(frozen=True)
class _Result:
    text: str  # the grammar, or why there is none
    is_error: bool = False


@dataclass
class _Build:
    task: asyncio.Task[_Result]
    num_waiting: int = 0


class GrammarBuilder:
    """Builds grammars for one event loop. Equal requests share one build, and recent results are kept."""

    def __init__(self, folder: Path, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._compiler = GrammarCompiler(folder, vocab_size, eos_ids, ["shoal.api.text.grammar_makers"])
        self._queues = [(seconds, asyncio.Semaphore(size)) for seconds, size in _QUEUES]
        self._keys = WeakKeyDictionary[MakeGrammar, bytes]()  # the hash of each function's pickle
        self._running: dict[bytes, _Build] = {}  # both by key
        self._results: dict[bytes, _Result] = {}  # from the least recently used
        self._cached_characters = 0

    def close(self) -> None:
        """End its processes. That also happens when this object is collected."""
        self._compiler.close()

    async def build(self, make_grammar: MakeGrammar) -> str:
        """Return the grammar, or raise RequestError if it is not valid or exceeds a limit."""
        if (key := self._keys.get(make_grammar)) is None:
            key = self._keys[make_grammar] = hashlib.sha256(pickle.dumps(make_grammar)).digest()
        if result := self._results.pop(key, None):
            self._results[key] = result
        else:
            result = await self._join(key, make_grammar)
        if result.is_error:
            raise RequestError(result.text)
        return result.text

    async def _join(self, key: bytes, make_grammar: MakeGrammar) -> _Result:
        if key not in self._running:
            self._running[key] = _Build(asyncio.create_task(self._build_and_cache(key, pickle.dumps(make_grammar))))
        build = self._running[key]
        build.num_waiting += 1
        try:
            return await asyncio.shield(build.task)
        finally:
            build.num_waiting -= 1
            if not build.num_waiting:
                self._running.pop(key).task.cancel()

    async def _build_and_cache(self, key: bytes, pickled: bytes) -> _Result:
        result = self._results[key] = await self._build(pickled)
        self._cached_characters += len(result.text)
        while self._cached_characters > _MAX_CACHED_CHARACTERS or len(self._results) > _MAX_CACHED:
            self._cached_characters -= len(self._results.pop(next(iter(self._results))).text)
        return result

    async def _build(self, pickled: bytes) -> _Result:
        for seconds, queue in self._queues:
            async with queue:
                message = await self._run(
                    Job(partial(_build_and_try, pickled), seconds, MAX_GRAMMAR_BYTES, MAX_GRAMMAR_STACK_BYTES)
                )
            if isinstance(message, Reply):
                if message.error and not isinstance(message.error, RequestError):
                    raise message.error
                return _Result(str(message.error or message.value), bool(message.error))
            if (ended := message).limit not in ("time", None):
                break
        if ended.limit is None:
            raise EngineError(f"the grammar could not be compiled: {describe_end(ended)}")
        return _Result(f"the grammar is too complex: {describe_end(ended)}", is_error=True)

    async def _run(self, job: Job) -> Reply | Ended:
        try:
            process = self._compiler.start_process()
        except OSError as error:  # out of open files or processes
            raise EngineError(f"the grammar's process cannot be started: {error}") from None
        try:
            return await _run(process, job)
        finally:
            process.close()

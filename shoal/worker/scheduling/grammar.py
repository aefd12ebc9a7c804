"""Structured outputs, through llguidance: the bitmask of the tokens that a request's grammar allows next.

Each distinct grammar on a worker has a process of its own, which compiles it once for all the requests that have it,
and is killed when the last of them leaves. After a step, the engine thread waits for the new bitmasks, so that such a
request is in every step. It does not wait for a *slow* grammar, whose requests skip steps until their bitmasks come.

A bitmask depends only on the tokens generated so far, so it is rebuilt after a failover by replaying them.
"""

import select
import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from shoal.request import Request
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

# A grammar is slow if one step's bitmasks take this much processor time, or keep the engine thread waiting that long.
_SLOW_CPU_SECONDS = 0.02
_MAX_WAIT_SECONDS = 0.25
_SLOW_FOR = 20  # times as long as they took, so that waiting for a slow grammar costs a twentieth of the time at most
_BATCH_SECONDS = 0.1  # a job ends early after this, so that no bitmask is computed for a request that has long left
_MAX_COMPILING = 64  # grammars at once
_BYTES_PER_MATCHER = 16 << 20
_MAX_KILLS = 3  # of a request's grammar process, by others, before the request fails
_START = -1  # the id of the matcher that has consumed nothing, which the others are copied from


class _Mask(NamedTuple):
    bitmask: bytes
    is_complete: bool
    error: str | None


# These two run in the grammar's process.


def _compile(grammar: str, state: ChildState) -> None:
    from llguidance import LLMatcher

    state.matchers[_START] = LLMatcher(state.tokenizer, grammar, log_level=0, limits=parser_limits(grammar))
    state.matchers[_START].compute_bitmask()  # the first is often the slowest, and the copies inherit its work


def _compute_masks(released: list[int], batch: list[tuple[int, list[int]]], state: ChildState) -> list[_Mask]:
    """Give each matcher its new tokens, and return the masks of as many as there was time for."""
    masks, start, deadline = [], state.matchers[_START], time.process_time() + _BATCH_SECONDS
    for matcher_id in released:
        state.matchers.pop(matcher_id, None)
    for matcher_id, tokens in batch:
        if tokens:
            if matcher_id not in state.matchers:
                state.matchers[matcher_id] = start.deep_copy()
            state.matchers[matcher_id].consume_tokens(tokens)
        matcher = state.matchers.get(matcher_id, start)
        bitmask = matcher.compute_bitmask()
        masks.append(_Mask(bitmask, matcher.is_stopped(), matcher.get_error().partition("\n")[0] or None))
        if time.process_time() > deadline:
            break
    return masks


class GrammarMatcher:
    """One request's position in its grammar. Read its results only while it `is_ready`."""

    def __init__(self, matchers: "GrammarMatchers", request: Request, matcher_id: int) -> None:
        self.is_ready = False
        self.bitmask = b""  # a bit for each token id, least significant first
        self.is_complete = False  # the grammar allows no more text
        self.error: str | None = None
        self.id = matcher_id
        self.tokens = request.generated[:]
        self.num_consumed = self.num_kills = 0  # of `tokens`, by its process; and of that process
        self._matchers = matchers
        self._request = request
        self._grammar: _Grammar | None = None

    @property
    def is_slow(self) -> bool:
        return self._grammar is None or self._grammar.is_slow

    def start(self) -> None:
        """Ask for the first bitmask, unless that is done, or too many grammars are being compiled."""
        if self._grammar is None:
            self._grammar = self._matchers.join(self._request.grammar or "", self)

    def advance(self, tokens: list[int]) -> None:
        """Consume newly generated tokens, and ask for the bitmask of the next."""
        assert self._grammar and self.is_ready
        self.tokens += tokens
        self.is_ready = False
        self._matchers.request_mask(self._grammar, self)

    def release(self) -> None:
        if self._grammar:
            self._matchers.leave(self._grammar, self)

    def set_mask(self, mask: _Mask) -> None:
        self.bitmask, self.is_complete, self.error = mask
        self.is_ready, self.num_consumed = True, len(self.tokens)
        if not self.error and len(self.tokens) < self._request.params.min_tokens:
            allowed = bytearray(self.bitmask)
            for token in self._request.stop_ids:
                allowed[token >> 3] &= ~(1 << (token & 7))
            if allowed.count(0) < len(allowed):  # otherwise the grammar wins over min_tokens
                self.bitmask = bytes(allowed)


class _Grammar:
    """One grammar's process, and the matchers in it."""

    def __init__(self, compiler: GrammarCompiler, text: str) -> None:
        self.text = text
        self.matchers: set[GrammarMatcher] = set()
        self.pending: dict[GrammarMatcher, None] = {}  # those that wait for a bitmask, in order
        self.released: list[int] = []  # the ids that the process has yet to forget
        self.process: GrammarProcess | None = None
        self.is_compiled = False
        self._compiler = compiler
        self._batch: list[GrammarMatcher] | None = None  # of the running job; empty while it compiles
        self._slow_until = 0.0

    @property
    def is_slow(self) -> bool:
        return not self.is_compiled or time.monotonic() < self._slow_until

    @property
    def is_busy(self) -> bool:
        return bool(self.pending) or self._batch is not None

    def note_slowness(self, seconds: float) -> None:
        self._slow_until = max(self._slow_until, time.monotonic() + _SLOW_FOR * seconds)

    @property
    def is_due(self) -> bool:
        """Whether it has work for its process, and no job is running."""
        return bool(self.pending) and self._batch is None

    def poll(self) -> None:
        """Take the running job's reply if it has come, and then start the next job."""
        if self.process and self._batch is not None and (message := self.process.poll()):
            batch, self._batch = self._batch, None
            if isinstance(message, Ended):
                self._lose_process(message, batch)
            else:
                self._take_reply(message, batch)
        if self.is_due:
            self.start_job()

    def start_job(self) -> None:
        memory = MAX_GRAMMAR_BYTES + _BYTES_PER_MATCHER * sum(bool(each.tokens) for each in self.matchers)
        # The front end has compiled it within the limits, but perhaps on another kind of machine.
        seconds, stack = 2 * MAX_GRAMMAR_SECONDS, 2 * MAX_GRAMMAR_STACK_BYTES
        job = partial(Job, cpu_seconds=seconds, memory_bytes=memory, stack_bytes=stack)
        if self.process is None:
            try:
                self.process, self._batch = self._compiler.start_process(), []
            except OSError as error:  # the worker is out of open files or processes
                return self._fail(list(self.pending), f"its process cannot be started: {error}")
            return self.process.start(job(partial(_compile, self.text)))
        self._batch, released, self.released = list(self.pending), self.released, []
        tokens = [(each.id, each.tokens[each.num_consumed :]) for each in self._batch]
        self.process.start(job(partial(_compute_masks, released, tokens)))

    def _take_reply(self, reply: Reply, batch: list[GrammarMatcher]) -> None:
        if reply.error:
            self._fail(batch or list(self.pending), str(reply.error))
            return self.close()
        if batch and reply.cpu_seconds > _SLOW_CPU_SECONDS:
            self.note_slowness(reply.cpu_seconds)
        self.is_compiled = True
        for matcher, mask in zip(batch, reply.value or (), strict=False):
            self.pending.pop(matcher, None)
            matcher.set_mask(mask)

    def _lose_process(self, ended: Ended, batch: list[GrammarMatcher]) -> None:
        """Fail the matchers whose job exceeded a limit. The others replay their tokens in a new process."""
        self.close()
        for matcher in batch or list(self.pending):
            matcher.num_kills += 1
            if ended.limit or matcher.num_kills == _MAX_KILLS:
                self._fail([matcher], describe_end(ended))

    def _fail(self, matchers: list[GrammarMatcher], error: str) -> None:
        for matcher in matchers:
            self.pending.pop(matcher, None)
            matcher.set_mask(_Mask(b"", True, error))

    def close(self) -> None:
        if self.process:
            self.process.close()
        self.process, self.is_compiled, self.released = None, False, []
        for matcher in self.matchers:
            matcher.num_consumed = 0


class GrammarMatchers:
    """All the matchers of one worker. Their bitmasks are requested and received in `poll`."""

    def __init__(self, folder: Path, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._compiler = GrammarCompiler(folder, vocab_size, eos_ids, [__name__])
        self._grammars: dict[str, _Grammar] = {}  # by text
        self._busy: set[_Grammar] = set()
        self._ids = count()

    @property
    def is_in_use(self) -> bool:
        return bool(self._grammars)

    def new_matcher(self, request: Request) -> GrammarMatcher:
        """A matcher that costs nothing until its `start`. It must be released."""
        return GrammarMatcher(self, request, next(self._ids))

    def join(self, text: str, matcher: GrammarMatcher) -> _Grammar | None:
        if (grammar := self._grammars.get(text)) is None:
            if sum(not each.is_compiled for each in self._busy) >= _MAX_COMPILING:
                return None
            grammar = self._grammars[text] = _Grammar(self._compiler, text)
        grammar.matchers.add(matcher)
        self.request_mask(grammar, matcher)
        return grammar

    def request_mask(self, grammar: _Grammar, matcher: GrammarMatcher) -> None:
        grammar.pending[matcher] = None
        self._busy.add(grammar)

    def leave(self, grammar: _Grammar, matcher: GrammarMatcher) -> None:
        grammar.matchers.remove(matcher)
        grammar.pending.pop(matcher, None)
        grammar.released.append(matcher.id)
        if not grammar.matchers:
            grammar.close()
            self._busy.discard(grammar)
            del self._grammars[grammar.text]

    def start_jobs(self) -> None:
        """Ask for the bitmasks that are due, without taking any that have come."""
        for grammar in self._busy:
            if grammar.is_due:
                grammar.start_job()

    def poll(self, *, wait: bool = False) -> None:
        """Take the bitmasks that have come, and ask for those that are due. With `wait`, wait for all but the slow."""
        due, deadline = list(self._busy), time.monotonic() + _MAX_WAIT_SECONDS
        while due:
            for grammar in due:
                grammar.poll()
                if not grammar.is_busy:
                    self._busy.remove(grammar)
            due = self._wait_for_any(deadline, wait)

    def _wait_for_any(self, deadline: float, wait: bool) -> list[_Grammar]:
        """Return the grammars that have news, or none if nothing is worth waiting for. A reply that has begun is."""
        awaited, sockets = {}, select.poll()
        for grammar in self._busy:
            if (process := grammar.process) and (process.is_receiving or (wait and not grammar.is_slow)):
                awaited[process.connection.fileno()] = grammar
                sockets.register(process.connection, select.POLLIN | select.POLLOUT * process.is_sending)
        seconds = deadline - time.monotonic()
        if awaited and seconds > 0 and (events := sockets.poll(1000 * seconds)):
            return [awaited[descriptor] for descriptor, _ in events]
        for grammar in awaited.values():
            grammar.note_slowness(_MAX_WAIT_SECONDS)
        return []

"""A runner with no model. Where a real one writes K and V, it writes identities, and it checks every read.

A position's identity depends on the salt and on every token up to it, so a page that is stale, misplaced,
half copied or another tenant's cannot pass for the right one.
"""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from operator import eq
from typing import NamedTuple
from zlib import crc32

import numpy as np

from shoal.cache.keys import KeyChain, page_key
from shoal.cache.kinds import CrossAttention, Recurrent, SlidingWindow
from shoal.cache.lease import PageCopy
from shoal.cache.pool import DEVICE, HOST
from shoal.request import Logprob, Request
from shoal.worker.step import StepResult

VOCABULARY = 6  # small, so that sequences often agree by chance
GARBAGE = None
NAMESPACE = b"weights"
DECODER_START = 1


def extend(identity, token):
    return hash((identity, token))  # of integers, so the same in every process


def origin(salt):
    return -1 if salt is None else crc32(salt.encode())


def identities(start, tokens):
    return list(accumulate(tokens, extend, initial=start))[1:]


def origins(salt, encoded):
    """Of an encoder's input and of its answer. Both depend on all of the input."""
    return [hash((origin(salt), *encoded, part)) for part in (0, 1)]


def choose(identity, seed):
    return (hash((identity, seed, 0)) >> 8) % VOCABULARY


def score(identity, token):
    """The logprob of the token that follows this position."""
    return Logprob(token, -float(identity % 9973), [])


def undisturbed(request, has_encoder=False):
    """The tokens, their logprobs and the finish reason, worked out with no cache and no scheduler."""
    salt = request.params.cache_salt
    identity = identities(origin(salt), request.prompt)[-1]
    if has_encoder:
        identity = extend(origins(salt, request.prompt)[1], DECODER_START)
    tokens, logprobs = [], []
    while len(tokens) < request.max_tokens:
        tokens.append(token := choose(identity, request.seed))
        logprobs.append(score(identity, token))
        if token in request.stop_ids:
            return tokens, logprobs, "stop"
        identity = extend(identity, token)
    return tokens, logprobs, "length"


def prompt_scores(request):
    return list(map(score, identities(origin(request.params.cache_salt), request.prompt), request.prompt[1:]))


class Approximate(NamedTuple):
    """What is left of an identity that was moved, or computed from one that was."""

    root: bytes
    position: int
    token: int


class Meaning(NamedTuple):
    """Of an identity: how the page that ends with it must be published."""

    parent: bytes
    tokens: bytes
    approximate: Approximate


@dataclass
class Seat:
    request: Request
    tokens: list[int]
    identities: list[int]
    may_approximate: bool
    approximate: bool = False
    encoded: list[int] = field(default_factory=list)  # the identities of its encoder's input
    tables: dict[tuple[int, int], int] = field(default_factory=dict)  # (group, place) -> slot


@dataclass
class Done:
    outcome: StepResult

    def result(self):
        return self.outcome


class FakeRunner:
    """Steps are carried out as they are launched. A transfer ends once `fate(transfer)` gives its success."""

    def __init__(self, plans, tokens_per_block, fate=lambda transfer: True):
        self.fate = fate
        self.size = tokens_per_block
        self.kinds = [plan.kind for plan in plans]
        # memory[group][tier][slot][position in the page]
        self.memory = [[[self._blank() for _ in range(slots)] for slots in plan[1:]] for plan in plans]
        self.computed = Counter()  # positions, by request id
        self.encoded = 0
        self._has_moved = False
        self.approximate = {}  # by request id
        self.meanings = {}
        self.steps = []
        self._seats = {}
        self._transfers = {}
        self._reads = []
        self._pinned = set()  # (group, tier, slot)

    def _blank(self):
        return [GARBAGE] * self.size

    def _writable(self, group, slot):
        assert slot >= 0 and (group, DEVICE, slot) not in self._pinned, "a write to a slot that a transfer uses"
        return self.memory[group][DEVICE][slot]

    def launch(self, step):
        self.steps.append(step)
        for group, slots, pages in step.writes:
            for slot, page in zip(slots, pages, strict=True):
                self._writable(group, slot)[:] = [cell or GARBAGE for cell in page.view(np.int64).tolist()]
        inputs = {each.seat: each.tokens for each in step.inputs}
        for seat, request, tokens in step.joins:
            self._seats[seat] = self._seat(request, tokens, inputs.get(seat))
        for group, seat, place, slot in step.pages:
            self._seats[seat].tables[group, place] = slot
        for copy in step.copies:
            if isinstance(copy, PageCopy):
                self._writable(copy.group, copy.destination)[:] = self.memory[copy.group][DEVICE][copy.source]
            else:
                self._move(*copy)
        for transfer in step.transfers:
            self._start(transfer)
        for read_id, group, places in step.reads:
            pages = [self.memory[group][tier][slot] for tier, slot in places]
            cells = [[cell if isinstance(cell, int) else 0 for cell in page] for page in pages]
            self._reads.append((read_id, np.array(cells, np.int64).view(np.uint8)))
        for seat, tokens, is_cached in step.inputs:
            if not is_cached:
                self.encoded += len(tokens)
                self._store(self._seats[seat], self.kinds.index(CrossAttention()), 0, self._seats[seat].encoded)
        assert len({chunk.seat for chunk in step.chunks}) == len(step.chunks)
        # As in a real batch, all rows are written before any is read.
        for chunk in step.chunks:
            if chunk.draft:
                seat = self._seats[chunk.seat]
                assert chunk.end - len(chunk.draft) == len(seat.tokens) == chunk.start + 1
                self._append(seat, chunk.draft)
            self._write(self._seats[chunk.seat], chunk.start, chunk.end)
        result = StepResult()
        for chunk in step.chunks:
            self._read(self._seats[chunk.seat], chunk.start, chunk.end)
            self._answer(self._seats[chunk.seat], chunk, result)
        return Done(result)

    def _seat(self, request, tokens, encoded):
        salt = request.params.cache_salt
        start, chain, inputs = origin(salt), KeyChain(NAMESPACE, salt, array("i"), self.size), []
        if encoded:
            (before, start), source = origins(salt, encoded), KeyChain.of_input(NAMESPACE, salt, encoded, self.size)
            chain, inputs = source.answer(tokens), self._learn(before, encoded, source.root)
        fresh = len(tokens) == len(request.prompt)
        return Seat(request, list(tokens), self._learn(start, tokens, chain.root), fresh, encoded=inputs)

    def _learn(self, identity, tokens, root=None):
        """The identities of tokens that follow this one, which is an origin if it has a root."""
        if root:
            self.meanings[identity] = Meaning(root, b"", Approximate(root, -1, -1))
        (parent, page, (root, position, _)), following = self.meanings[identity], identities(identity, tokens)
        for identity, token in zip(following, tokens, strict=True):
            if len(page) == 4 * self.size:
                parent, page = page_key(parent, page), b""
            page, position = page + array("i", [token]).tobytes(), position + 1
            self.meanings[identity] = Meaning(parent, page, Approximate(root, position, token))
        return following

    def _move(self, group, sources, destinations, distance):
        self._has_moved = True
        for source, destination in zip(sources, destinations, strict=True):
            cell = self.memory[group][DEVICE][source // self.size][source % self.size]
            cell = cell if isinstance(cell, Approximate) else self.meanings[cell].approximate
            moved = cell._replace(position=cell.position + distance)
            self._writable(group, destination // self.size)[destination % self.size] = moved

    def _store(self, seat, group, start, cells):
        for position, cell in enumerate(cells, start):
            self._writable(group, seat.tables[group, position // self.size])[position % self.size] = cell

    def _cells(self, seat, group, positions):
        pool, size = self.memory[group][DEVICE], self.size
        return [pool[seat.tables[group, position // size]][position % size] for position in positions]

    def _write(self, seat, start, end):
        assert 0 <= start < end <= len(seat.tokens)
        self.computed[seat.request.id] += end - start
        cells = seat.identities[start:end]
        if start and self._has_moved and isinstance(self._cells(seat, 0, [start - 1])[0], Approximate):
            seat.approximate = True
            cells = [self.meanings[cell].approximate for cell in cells]
        self.approximate[seat.request.id] = seat.approximate
        for group, kind in enumerate(self.kinds):
            if isinstance(kind, Recurrent):
                state = self._writable(group, seat.tables[group, 0])
                assert not start or state[0] == seat.identities[start - 1], "a step went on from a wrong state"
                state[0] = cells[-1]
            elif not isinstance(kind, CrossAttention):
                self._store(seat, group, start, cells)

    def _read(self, seat, start, end):
        for group, kind in enumerate(self.kinds):
            known, positions = seat.identities, range(end)
            if isinstance(kind, Recurrent):
                continue
            if isinstance(kind, CrossAttention):
                known, positions = seat.encoded, range(len(seat.encoded))
            elif isinstance(kind, SlidingWindow):
                positions = [p for p in positions if p > start - kind.window_size or p < kind.sink_pages * self.size]
            for position, cell in zip(positions, self._cells(seat, group, positions), strict=True):
                if cell != known[position]:
                    assert seat.may_approximate and seat.approximate, f"a wrong page was read at {position}"
                    assert cell == self.meanings[known[position]].approximate

    def _answer(self, seat, chunk, result):
        if chunk.scored:
            assert chunk.start <= chunk.scored[0] and chunk.scored[-1] < chunk.end
            result.prompt_logprobs[chunk.seat] = [score(seat.identities[i], seat.tokens[i + 1]) for i in chunk.scored]
        if chunk.samples:
            assert chunk.end == len(seat.tokens)
            known = chunk.end - len(chunk.draft)
            lasts = seat.identities[known - 1 :]
            tokens = result.tokens[chunk.seat] = [choose(identity, seat.request.seed) for identity in lasts]
            if seat.request.params.logprobs is not None:
                result.logprobs[chunk.seat] = list(map(score, lasts, tokens))
            right = [*map(eq, tokens, chunk.draft), False].index(False)
            del seat.tokens[known:], seat.identities[known:]
            self._append(seat, tokens[: right + 1])

    def _append(self, seat, tokens):
        seat.tokens += tokens
        seat.identities += self._learn(seat.identities[-1], tokens)

    @staticmethod
    def _ends(transfer):
        slots = {DEVICE: transfer.device_slots, HOST: transfer.host_slots}
        return [(transfer.group, tier, slot) for tier in slots for slot in slots[tier]]

    def _pairs(self, transfer):
        """(source, destination) pages."""
        device, host = self.memory[transfer.group]
        pairs = [(device[d], host[h]) for d, h in zip(transfer.device_slots, transfer.host_slots, strict=True)]
        return pairs if transfer.destination == HOST else [pair[::-1] for pair in pairs]

    def _start(self, transfer):
        for end in self._ends(transfer):
            assert end[2] >= 0 and end not in self._pinned, "two transfers use one slot"
            self._pinned.add(end)
        for _, destination in self._pairs(transfer):
            destination[:] = self._blank()
        self._transfers[transfer.id] = transfer

    def finished_reads(self):
        ended = [read for read in self._reads if self.fate(read) is not None]
        self._reads = [read for read in self._reads if not any(read is each for each in ended)]
        return ended

    def finished_transfers(self):
        ended = []
        for transfer in list(self._transfers.values()):
            if (succeeded := self.fate(transfer)) is not None:
                for source, destination in self._pairs(transfer) if succeeded else ():
                    destination[:] = source
                self._pinned.difference_update(self._ends(transfer))
                ended.append((self._transfers.pop(transfer.id).id, succeeded))
        return ended

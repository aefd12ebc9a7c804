"""A runner with no model. Where a real one writes K and V, it writes identities, and it checks every read.

A position's identity depends on the salt and on every token up to it, so a page that is stale, misplaced,
half copied or another tenant's cannot pass for the right one.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from zlib import crc32

from shoal.cache.pool import DEVICE, HOST
from shoal.request import Logprob, Request
from shoal.worker.step import StepResult

VOCABULARY = 6  # small, so that sequences often agree by chance
GARBAGE = None


def extend(identity, token):
    return hash((identity, token))  # of integers, so the same in every process


def origin(salt):
    return -1 if salt is None else crc32(salt.encode())


def identities(salt, tokens):
    return list(accumulate(tokens, extend, initial=origin(salt)))[1:]


def choose(identity, seed):
    return (hash((identity, seed, 0)) >> 8) % VOCABULARY


def score(identity, token):
    """The logprob of the token that follows this position."""
    return Logprob(token, -float(identity % 9973), [])


def undisturbed(request):
    """The tokens, their logprobs and the finish reason, worked out with no cache and no scheduler."""
    identity = identities(request.params.cache_salt, request.prompt)[-1]
    tokens, logprobs = [], []
    while len(tokens) < request.max_tokens:
        tokens.append(token := choose(identity, request.seed))
        logprobs.append(score(identity, token))
        if token in request.stop_ids:
            return tokens, logprobs, "stop"
        identity = extend(identity, token)
    return tokens, logprobs, "length"


def prompt_scores(request):
    return list(map(score, identities(request.params.cache_salt, request.prompt), request.prompt[1:]))


@dataclass
class Seat:
    request: Request
    tokens: list[int]
    identities: list[int]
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
        self.steps = []
        self._seats = {}
        self._transfers = {}
        self._pinned = set()  # (group, tier, slot)

    def _blank(self):
        return [GARBAGE] * self.size

    def _writable(self, group, slot):
        assert slot >= 0 and (group, DEVICE, slot) not in self._pinned, "a write to a slot that a transfer uses"
        return self.memory[group][DEVICE][slot]

    def launch(self, step):
        self.steps.append(step)
        for seat, request, tokens in step.joins:
            self._seats[seat] = Seat(request, list(tokens), identities(request.params.cache_salt, tokens))
        for group, seat, place, slot in step.pages:
            self._seats[seat].tables[group, place] = slot
        for group, source, destination in step.copies:
            self._writable(group, destination)[:] = self.memory[group][DEVICE][source]
        for transfer in step.transfers:
            self._start(transfer)
        assert len({chunk.seat for chunk in step.chunks}) == len(step.chunks)
        # As in a real batch, all rows are written before any is read.
        for chunk in step.chunks:
            self._write(self._seats[chunk.seat], chunk.start, chunk.end)
        result = StepResult()
        for chunk in step.chunks:
            self._read(self._seats[chunk.seat], chunk.end)
            self._answer(self._seats[chunk.seat], chunk, result)
        return Done(result)

    def _write(self, seat, start, end):
        assert 0 <= start < end <= len(seat.tokens)
        self.computed[seat.request.id] += end - start
        for group in range(len(self.kinds)):
            for position in range(start, end):
                place, offset = divmod(position, self.size)
                self._writable(group, seat.tables[group, place])[offset] = seat.identities[position]

    def _read(self, seat, end):
        for group, kind in enumerate(self.kinds):
            for place in kind.needs(-(-end // self.size)):
                wanted = seat.identities[place * self.size : min(end, (place + 1) * self.size)]
                found = self.memory[group][DEVICE][seat.tables[group, place]][: len(wanted)]
                assert found == wanted, f"request {seat.request.id} read a wrong page at place {place}"

    def _answer(self, seat, chunk, result):
        if chunk.scored:
            assert chunk.start <= chunk.scored[0] and chunk.scored[-1] < chunk.end
            result.prompt_logprobs[chunk.seat] = [score(seat.identities[i], seat.tokens[i + 1]) for i in chunk.scored]
        if chunk.samples:
            assert chunk.end == len(seat.tokens)
            identity = seat.identities[-1]
            token = choose(identity, seat.request.seed)
            seat.tokens.append(token)
            seat.identities.append(extend(identity, token))
            result.tokens[chunk.seat] = [token]
            if seat.request.params.logprobs is not None:
                result.logprobs[chunk.seat] = [score(identity, token)]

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

    def finished_transfers(self):
        ended = []
        for transfer in list(self._transfers.values()):
            if (succeeded := self.fate(transfer)) is not None:
                for source, destination in self._pairs(transfer) if succeeded else ():
                    destination[:] = source
                self._pinned.difference_update(self._ends(transfer))
                ended.append((self._transfers.pop(transfer.id).id, succeeded))
        return ended

"""A runner with no model. Where a real one writes K and V, it writes identities, and it checks every read.

A position's identity depends on the salt and on every token up to it, so a block that is stale, misplaced,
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

from shoal.cache.copies import BlockCopy
from shoal.cache.hashing import HashChain, hash_block
from shoal.cache.pool import DEVICE, HOST
from shoal.cache.specs import CrossAttention, Recurrent, SlidingWindow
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
    """Of an identity: how the block that ends with it must be committed."""

    parent: bytes
    tokens: bytes
    approximate: Approximate


@dataclass
class RequestState:
    request: Request
    tokens: list[int]
    identities: list[int]
    may_approximate: bool
    approximate: bool = False
    encoded: list[int] = field(default_factory=list)  # the identities of its encoder's input
    tables: dict[tuple[int, int], int] = field(default_factory=dict)  # (group, block index) -> block id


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
        self.specs = [plan.spec for plan in plans]
        # memory[group][tier][block_id][position in the block]
        self.memory = [[[self._blank() for _ in range(blocks)] for blocks in plan[1:]] for plan in plans]
        self.computed = Counter()  # positions, by request id
        self.encoded = 0
        self._has_moved = False
        self.approximate = {}  # by request id
        self.meanings = {}
        self.steps = []
        self._requests = {}
        self._transfers = {}
        self._reads = []
        self._pinned = set()  # (group, tier, block_id)

    def _blank(self):
        return [GARBAGE] * self.size

    def _writable(self, group, block_id):
        assert block_id >= 0 and (group, DEVICE, block_id) not in self._pinned, (
            "a write to a block that a transfer uses"
        )
        return self.memory[group][DEVICE][block_id]

    def launch(self, step):
        self.steps.append(step)
        for group, block_ids, blocks in step.writes:
            for block_id, block in zip(block_ids, blocks, strict=True):
                self._writable(group, block_id)[:] = [cell or GARBAGE for cell in block.view(np.int64).tolist()]
        inputs = {each.req_index: each.tokens for each in step.encoder_inputs}
        for req_index, request, tokens, _ in step.new_requests:
            self._requests[req_index] = self._new_request(request, tokens, inputs.get(req_index))
        for group, req_index, index, block_id in step.block_table_updates:
            self._requests[req_index].tables[group, index] = block_id
        for copy in step.copies:
            if isinstance(copy, BlockCopy):
                self._writable(copy.group, copy.destination)[:] = self.memory[copy.group][DEVICE][copy.source]
            else:
                self._move(*copy)
        for transfer in step.transfers:
            self._start(transfer)
        for read_id, group, places in step.reads:
            blocks = [self.memory[group][tier][block_id] for tier, block_id in places]
            cells = [[cell if isinstance(cell, int) else 0 for cell in block] for block in blocks]
            self._reads.append((read_id, np.array(cells, np.int64).view(np.uint8)))
        for req_index, tokens, is_cached in step.encoder_inputs:
            if not is_cached:
                self.encoded += len(tokens)
                self._store(
                    self._requests[req_index], self.specs.index(CrossAttention()), 0, self._requests[req_index].encoded
                )
        assert len({chunk.req_index for chunk in step.scheduled}) == len(step.scheduled)
        # As in a real batch, all rows are written before any is read.
        for chunk in step.scheduled:
            if chunk.draft:
                state = self._requests[chunk.req_index]
                assert chunk.end - len(chunk.draft) == len(state.tokens) == chunk.start + 1
                self._append(state, chunk.draft)
            self._write(self._requests[chunk.req_index], chunk.start, chunk.end)
        result = StepResult()
        for chunk in step.scheduled:
            self._read(self._requests[chunk.req_index], chunk.start, chunk.end)
            self._answer(self._requests[chunk.req_index], chunk, result)
        return Done(result)

    def _new_request(self, request, tokens, encoded):
        salt = request.params.cache_salt
        start, chain, inputs = origin(salt), HashChain(NAMESPACE, salt, array("i"), self.size), []
        if encoded:
            (before, start), source = (
                origins(salt, encoded),
                HashChain.for_encoder_input(NAMESPACE, salt, encoded, self.size),
            )
            chain, inputs = source.for_decoder(tokens), self._learn(before, encoded, source.root_hash)
        fresh = len(tokens) == len(request.prompt)
        return RequestState(request, list(tokens), self._learn(start, tokens, chain.root_hash), fresh, encoded=inputs)

    def _learn(self, identity, tokens, root=None):
        """The identities of tokens that follow this one, which is an origin if it has a root."""
        if root:
            self.meanings[identity] = Meaning(root, b"", Approximate(root, -1, -1))
        (parent, block, (root, position, _)), following = self.meanings[identity], identities(identity, tokens)
        for identity, token in zip(following, tokens, strict=True):
            if len(block) == 4 * self.size:
                parent, block = hash_block(parent, block), b""
            block, position = block + array("i", [token]).tobytes(), position + 1
            self.meanings[identity] = Meaning(parent, block, Approximate(root, position, token))
        return following

    def _move(self, group, sources, destinations, distance):
        self._has_moved = True
        for source, destination in zip(sources, destinations, strict=True):
            cell = self.memory[group][DEVICE][source // self.size][source % self.size]
            cell = cell if isinstance(cell, Approximate) else self.meanings[cell].approximate
            moved = cell._replace(position=cell.position + distance)
            self._writable(group, destination // self.size)[destination % self.size] = moved

    def _store(self, state, group, start, cells):
        for position, cell in enumerate(cells, start):
            self._writable(group, state.tables[group, position // self.size])[position % self.size] = cell

    def _cells(self, state, group, positions):
        pool, size = self.memory[group][DEVICE], self.size
        return [pool[state.tables[group, position // size]][position % size] for position in positions]

    def _write(self, state, start, end):
        assert 0 <= start < end <= len(state.tokens)
        self.computed[state.request.id] += end - start
        cells = state.identities[start:end]
        if start and self._has_moved and isinstance(self._cells(state, 0, [start - 1])[0], Approximate):
            state.approximate = True
            cells = [self.meanings[cell].approximate for cell in cells]
        self.approximate[state.request.id] = state.approximate
        for group, spec in enumerate(self.specs):
            if isinstance(spec, Recurrent):
                recurrent = self._writable(group, state.tables[group, 0])
                assert not start or recurrent[0] == state.identities[start - 1], "a step went on from a wrong state"
                recurrent[0] = cells[-1]
            elif not isinstance(spec, CrossAttention):
                self._store(state, group, start, cells)

    def _read(self, state, start, end):
        for group, spec in enumerate(self.specs):
            known, positions = state.identities, range(end)
            if isinstance(spec, Recurrent):
                continue
            if isinstance(spec, CrossAttention):
                known, positions = state.encoded, range(len(state.encoded))
            elif isinstance(spec, SlidingWindow):
                positions = [p for p in positions if p > start - spec.window_size or p < spec.sink_blocks * self.size]
            for position, cell in zip(positions, self._cells(state, group, positions), strict=True):
                if cell != known[position]:
                    assert state.may_approximate and state.approximate, f"a wrong block was read at {position}"
                    assert cell == self.meanings[known[position]].approximate

    def _answer(self, state, chunk, result):
        if chunk.scored:
            assert chunk.start <= chunk.scored[0] and chunk.scored[-1] < chunk.end
            result.prompt_logprobs[chunk.req_index] = [
                score(state.identities[i], state.tokens[i + 1]) for i in chunk.scored
            ]
        if chunk.samples:
            assert chunk.end == len(state.tokens)
            known = chunk.end - len(chunk.draft)
            lasts = state.identities[known - 1 :]
            tokens = result.tokens[chunk.req_index] = [choose(identity, state.request.seed) for identity in lasts]
            if state.request.params.logprobs is not None:
                result.logprobs[chunk.req_index] = list(map(score, lasts, tokens))
            right = [*map(eq, tokens, chunk.draft), False].index(False)
            del state.tokens[known:], state.identities[known:]
            self._append(state, tokens[: right + 1])

    def _append(self, state, tokens):
        state.tokens += tokens
        state.identities += self._learn(state.identities[-1], tokens)

    @staticmethod
    def _ends(transfer):
        ids = {DEVICE: transfer.device_block_ids, HOST: transfer.host_block_ids}
        return [(transfer.group, tier, block_id) for tier in ids for block_id in ids[tier]]

    def _pairs(self, transfer):
        """(source, destination) blocks."""
        device, host = self.memory[transfer.group]
        pairs = [(device[d], host[h]) for d, h in zip(transfer.device_block_ids, transfer.host_block_ids, strict=True)]
        return pairs if transfer.destination == HOST else [pair[::-1] for pair in pairs]

    def _start(self, transfer):
        for end in self._ends(transfer):
            assert end[2] >= 0 and end not in self._pinned, "two transfers use one block"
            self._pinned.add(end)
        for _, destination in self._pairs(transfer):
            destination[:] = self._blank()
        self._transfers[transfer.id] = transfer

    def _deliver_reads(self):
        ended = [read for read in self._reads if self.fate(read) is not None]
        self._reads = [read for read in self._reads if not any(read is each for each in ended)]
        for read in ended:
            self.on_read(*read)

    def finished_transfers(self):
        ended = []
        for transfer in list(self._transfers.values()):
            if (succeeded := self.fate(transfer)) is not None:
                for source, destination in self._pairs(transfer) if succeeded else ():
                    destination[:] = source
                self._pinned.difference_update(self._ends(transfer))
                ended.append((self._transfers.pop(transfer.id).id, succeeded))
        self._deliver_reads()
        return ended

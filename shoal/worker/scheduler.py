"""Decides what each step computes.

There are no phases. Each request's planned count chases its known tokens under one budget, which covers
prefill in chunks, cache hits and decoding alike:

    0 ........ computed ........ planned ........ expected
      settled, and        in steps that      known, or being sampled
      safe to publish     are in flight      by a step in flight
"""

from array import array
from bisect import insort
from collections import deque
from operator import attrgetter

from shoal.cache.keys import KeyChain
from shoal.cache.kv_cache import KvCache, Lease
from shoal.request import Logprob, Output, Request
from shoal.worker.step import Chunk, Join, Step, StepResult

_RANK = attrgetter("rank")
_NOTHING = range(0)


class _Sequence:
    def __init__(self, request: Request, arrival: int, chain: KeyChain) -> None:
        self.request = request
        self.rank = (request.params.priority, arrival)  # lower goes first
        self.chain = chain
        self.prompt_length = len(request.prompt)
        self.last = self.prompt_length + max(request.max_tokens - 1, 0)  # the final token is never computed
        self.to_score = 0 if request.params.prompt_logprobs is None else self.prompt_length - 1
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens: int | None = None
        self.lease: Lease | None = None
        self.seat = -1
        self.joined = False
        self.computed = self.planned = 0
        self.expected = self.prompt_length

    @property
    def goal(self) -> int:
        return min(self.expected, self.last)

    @property
    def reuse_limit(self) -> int:
        """A position must be computed if its logits are wanted: for the next token, or a prompt logprob."""
        scored = len(self.prompt_logprobs)
        return scored if scored < self.to_score else self.expected - 1


class Scheduler:
    def __init__(self, cache: KvCache, namespace: bytes, max_num_seqs: int, token_budget: int) -> None:
        self.cache = cache
        self.waiting: list[_Sequence] = []  # both in order of rank
        self.running: list[_Sequence] = []
        self.preemptions = 0
        self._namespace = namespace
        self._budget = token_budget
        self._sequences: dict[str, _Sequence] = {}
        self._seats = list(range(max_num_seqs - 1, -1, -1))
        self._arrivals = 0
        self._in_flight: deque[list[tuple[_Sequence, Lease]]] = deque()  # beside each step's chunks

    def add(self, request: Request) -> None:
        """The request must fit the pool alone, and have an id of its own."""
        assert request.id not in self._sequences
        tokens = array("i", request.prompt)
        chain = KeyChain(self._namespace, request.params.cache_salt, tokens, self.cache.config.tokens_per_block)
        self._arrivals += 1
        sequence = self._sequences[request.id] = _Sequence(request, self._arrivals, chain)
        insort(self.waiting, sequence, key=_RANK)

    def abort(self, request_id: str) -> bool:
        """Returns whether the request was still here."""
        sequence = self._sequences.pop(request_id, None)
        if sequence and sequence.lease:
            self._stop(sequence)
        elif sequence:
            self.waiting.remove(sequence)
        return sequence is not None

    def plan(self) -> Step | None:
        """The next step, or None if nothing can be started now. Steps must be settled in order."""
        self.cache.expire()
        for sequence in [s for s in self.running if s.lease and s.lease.lost]:
            self._requeue(sequence)
        self._admit()
        step, owners = Step(), []
        # One token is set aside for each decoding request, so that no prefill can stall a stream.
        budget = self._budget
        spare = max(0, budget - sum(s.goal - s.planned == 1 for s in self.running))
        for sequence in self.running:  # which may lose its tail meanwhile
            wanted = sequence.goal - sequence.planned
            count = min(wanted, budget if wanted == 1 else spare)
            if count and (end := self._make_room(sequence, sequence.planned + count)) > sequence.planned:
                assert sequence.lease
                budget -= end - sequence.planned
                spare -= end - sequence.planned if wanted > 1 else 0
                owners.append((sequence, sequence.lease))
                self._add_chunk(step, sequence, sequence.lease, end)
        step.copies, step.transfers = self.cache.take_moves(headroom=self._budget)
        if not (step.chunks or step.copies or step.transfers):
            return None
        self._in_flight.append(owners)
        return step

    def _admit(self) -> None:
        if not self.waiting:
            return
        at = 0
        prefills = [s for s in self.running if s.expected - s.computed > 2]
        while at < len(self.waiting):
            sequence = self.waiting[at]
            ahead = [s for s in prefills if s.lease and s.rank < sequence.rank]
            if sum(s.goal - s.planned for s in ahead if s.lease and s.lease.arrived) >= self._budget:
                return
            outranks = self.running and self.running[-1].rank[0] > sequence.rank[0]
            if not self._seats and not outranks:
                return
            if any(self._is_computing_for(other, sequence) for other in ahead):
                at += 1
            elif self._seats and self._start(sequence):
                del self.waiting[at]
                prefills.append(sequence)
            elif outranks:
                self._preempt(self.running[-1])
            else:
                return

    def _is_computing_for(self, other: _Sequence, sequence: _Sequence) -> bool:
        """Whether the next page that `other` will publish is one that `sequence` would compute as well."""
        size = self.cache.config.tokens_per_block
        place, theirs = other.computed // size, other.chain.keys()
        if not self.cache.config.enable_block_reuse or place >= min(len(theirs), sequence.reuse_limit // size):
            return False
        return theirs[place] == sequence.chain.keys()[place]

    def _start(self, sequence: _Sequence) -> bool:
        match = self.cache.match(sequence.chain, sequence.reuse_limit)
        if not self.cache.fits(match, sequence.goal, [(s.lease, s.goal) for s in self.running if s.lease]):
            return False
        retention = sequence.request.params.kv_cache_retention
        sequence.lease = self.cache.lease(sequence.chain, match, sequence.prompt_length, retention)
        sequence.computed = sequence.planned = match.tokens
        sequence.seat, sequence.joined = self._seats.pop(), False
        insort(self.running, sequence, key=_RANK)
        return True

    def _make_room(self, sequence: _Sequence, tokens: int) -> int:
        """For how many of so many tokens there is room now. The lowest ranks give way, down to its own."""
        while (lease := sequence.lease) is not None:
            room = self.cache.grow(lease, tokens)
            if room == tokens or lease.lost or self.cache.can_grow(lease, tokens):
                return room
            self._preempt(self.running[-1])
        return 0

    def _add_chunk(self, step: Step, sequence: _Sequence, lease: Lease, end: int) -> None:
        seat, start = sequence.seat, sequence.planned
        if not sequence.joined:
            sequence.joined = True
            step.joins.append(Join(seat, sequence.request, sequence.chain.tokens[:]))
            if sequence.cached_tokens is None:
                sequence.cached_tokens = start
                self.cache.count_hit(start, sequence.prompt_length)
        if lease.changes:
            step.pages += [(group, seat, place, slot) for group, place, slot in lease.changes]
            lease.changes.clear()
        scored = _NOTHING
        if start < sequence.to_score:
            scored = range(max(start, len(sequence.prompt_logprobs)), min(end, sequence.to_score))
        samples = end == sequence.expected and sequence.request.max_tokens > 0
        step.chunks.append(Chunk(seat, start, end, samples, scored))
        sequence.planned = end
        sequence.expected += samples

    def settle(self, step: Step, result: StepResult) -> list[Output]:
        outputs = []
        for chunk, (sequence, lease) in zip(step.chunks, self._in_flight.popleft(), strict=True):
            if sequence.lease is not lease:
                continue  # it has ended or been preempted since
            sequence.computed = chunk.end
            self.cache.publish(lease, chunk.end)
            if chunk.scored:
                sequence.prompt_logprobs += result.prompt_logprobs[chunk.seat]
            if chunk.samples or chunk.end == sequence.last:
                outputs.append(self._emit(sequence, result))
        return outputs

    def _emit(self, sequence: _Sequence, result: StepResult) -> Output:
        request, tokens = sequence.request, sequence.chain.tokens
        output = Output(request.id, len(tokens) - sequence.prompt_length, [], sequence.cached_tokens or 0)
        for token in result.tokens.get(sequence.seat, ()):
            tokens.append(token)
            output.tokens.append(token)
            if token in request.stop_ids:
                output.finish_reason = "stop"
                break
        if request.params.logprobs is not None and output.tokens:
            output.logprobs = result.logprobs[sequence.seat][: len(output.tokens)]
        if not output.offset:
            output.prompt_logprobs = sequence.prompt_logprobs
        if not output.finish_reason and output.offset + len(output.tokens) == request.max_tokens:
            output.finish_reason = "length"
        if output.finish_reason:
            self.abort(request.id)
        return output

    def _preempt(self, sequence: _Sequence) -> None:
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: _Sequence) -> None:
        """It starts again from what is settled. Its pages stay cached for as long as there is room."""
        self._stop(sequence)
        sequence.expected = len(sequence.chain.tokens)
        insort(self.waiting, sequence, key=_RANK)

    def _stop(self, sequence: _Sequence) -> None:
        assert sequence.lease
        self.cache.release(sequence.lease, sequence.computed)
        sequence.lease = None
        self._seats.append(sequence.seat)
        self.running.remove(sequence)

"""Decides what each step computes.

There are no phases. Each request's planned count chases its known tokens under one budget, which covers
prefill in chunks, cache hits and decoding alike.

Each stream gets its token from the budget first. Half of the rest goes to the first prefill in rank, so that
it cannot starve, and half to those with the least left, so that a short prompt need not wait for a long one.

A request with a grammar or a draft never runs ahead of its settled tokens. One that is suspected of a crash gets
steps of its own, in turn with the others, and with no other step in flight.
"""

import time
from array import array
from bisect import insort
from collections import deque
from dataclasses import replace
from operator import attrgetter

from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import Growth, KvCache
from shoal.cache.lease import Lease
from shoal.cache.match import Match
from shoal.request import Output, Request
from shoal.worker.scheduling.grammar import GrammarCompiler, GrammarMatcher
from shoal.worker.scheduling.ngram import NgramProposer
from shoal.worker.scheduling.sequence import Sequence
from shoal.worker.step import EncoderInput, NewRequest, ScheduledRequest, Step, StepResult
from shoal.worker.transfer.kv_transfer import KvTransfer

_RANK = attrgetter("rank")
_NOTHING = range(0)
_Owners = list[tuple[Sequence, Lease]]  # beside a step's chunks


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        kv_transfer: KvTransfer,
        namespace: bytes,
        max_num_seqs: int,
        token_budget: int,
        grammars: GrammarCompiler | None = None,
        decoder_start: int | None = None,
    ) -> None:
        self.cache = cache
        self.waiting: list[Sequence] = []  # both in order of rank
        self.running: list[Sequence] = []
        self.preemptions = self.drafted_tokens = self.accepted_tokens = 0
        self._draft_length = self._drafting_rows = 0
        self.kv_transfer = kv_transfer
        self._namespace = namespace
        self._budget = token_budget
        self._sequences: dict[str, Sequence] = {}
        self._seats = list(range(max_num_seqs - 1, -1, -1))
        self._arrivals = 0
        self._grammars = grammars
        self._decoder_start = decoder_start
        self._refusals: list[Output] = []
        self._turns: deque[Sequence | None] = deque([None])  # the suspects, and None for all the rest
        self._alone_in_flight = False
        self._in_flight: deque[_Owners] = deque()

    def speculate(self, tokens: int, rows: int) -> None:
        """Draft up to so many tokens for a request, in steps of at most so many rows."""
        self._draft_length, self._drafting_rows = tokens, min(rows, self._budget)

    def add(self, request: Request) -> None:
        """The request must fit the pool alone, and have an id of its own."""
        assert request.id not in self._sequences
        salt, size = request.params.cache_salt, self.cache.config.tokens_per_block
        if self._decoder_start is None:
            chain = HashChain(self._namespace, salt, array("i", request.prompt + request.generated), size)
        else:  # the prompt is the encoder's, and the sequence is the answer alone
            source = HashChain.of_input(self._namespace, salt, array("i", request.prompt), size)
            request = replace(request, prompt=[self._decoder_start])
            chain = source.answer(array("i", request.prompt + request.generated))
        self._arrivals += 1
        guide = GrammarMatcher(self._grammars, request) if request.grammar and self._grammars else None
        quoted = chain.input.tokens if chain.input else None
        drafter = NgramProposer(self._draft_length, quoted) if self._draft_length and not guide else None
        sequence = self._sequences[request.id] = Sequence(request, self._arrivals, chain, guide, drafter)
        insort(self.waiting, sequence, key=_RANK)
        if sequence.suspect:
            self._turns.append(sequence)

    def request_ids(self) -> list[str]:
        return list(self._sequences)

    def take_refusals(self) -> list[Output]:
        refusals, self._refusals = self._refusals, []
        return refusals

    def abort(self, request_id: str) -> bool:
        """Returns whether the request was still here."""
        sequence = self._sequences.pop(request_id, None)
        if sequence and sequence.lease:
            self._stop(sequence)
        elif sequence:
            self.waiting.remove(sequence)
            self.kv_transfer.fetches.pop(sequence, None)
        if sequence and sequence.request.quarantined_until and sequence in self._turns:
            self._turns.remove(sequence)
        return sequence is not None

    def plan(self) -> Step | None:
        """The next step, or None if nothing can be started now. Steps must be settled in order."""
        if self._alone_in_flight:
            return None
        self.cache.expire()
        step = Step()
        self.kv_transfer.receive(step)
        for sequence in [s for s in self.running if s.lease and not s.lease.arrived and s.lease.lost]:
            self._requeue(sequence)
        awaited = self._admit()
        alone, entitled = self._whose_turn()
        owners = self._plan_streams(step, entitled) or self._plan_any(step, entitled, awaited)
        step.copies, step.transfers = self.cache.take_copies(headroom=self._budget)
        self.kv_transfer.send(step)
        if not (step.scheduled or step.copies or step.transfers or step.writes or step.reads):
            return None
        if alone:
            step.isolated, self._alone_in_flight = alone.request.id, True
        self._in_flight.append(owners)
        return step

    def _plan_streams(self, step: Step, entitled: list[Sequence]) -> _Owners | None:
        """What `_plan_any` would do, but faster, if each only needs its next token and has room for it."""
        owners = []
        for sequence in entitled:
            lease, end = sequence.lease, sequence.planned + 1
            if end > sequence.goal:
                continue
            if not (lease and sequence.is_streaming and end == sequence.expected) or sequence.draft:
                return None
            if end > lease.room and self.cache.grow(lease, end - 1, end) < end:
                return None
            owners.append((sequence, lease))
        if len(owners) > self._budget:
            return None
        for sequence, lease in owners:
            if lease.changes:
                self._add_blocks(step, sequence.req_index, lease)
            end = sequence.planned = sequence.expected
            sequence.expected = end + 1
            step.scheduled.append(ScheduledRequest(sequence.req_index, end - 1, end, True, _NOTHING, ()))
        return owners

    def _plan_any(self, step: Step, entitled: list[Sequence], awaited: dict[Sequence, int]) -> _Owners:
        ends: dict[Sequence, int] = {}
        budget = self._budget
        for sequence, share in self._claims(entitled, awaited):
            start = ends.get(sequence, sequence.planned)
            # Even with no budget left, this starts to load its blocks.
            end = self._make_room(sequence, min(sequence.goal, start + min(share, budget)))
            if end > start:
                ends[sequence] = end
                budget -= end - start + sequence.to_encode
        # Only now, since making room for one may have preempted another.
        owners = [(s, s.lease) for s in self.running if s in ends and s.lease]
        spare = self._drafting_rows - (self._budget - budget)
        for sequence, lease in owners:
            if sequence.draft:
                sequence.draft = self._fit_draft(sequence, lease, ends[sequence], spare)
                spare -= len(sequence.draft)
            self._add_chunk(step, sequence, lease, ends[sequence] + len(sequence.draft))
        return owners

    def _whose_turn(self) -> tuple[Sequence | None, list[Sequence]]:
        """The suspect that has the next step to itself, if any; and who may take part in that step."""
        if len(self._turns) == 1:
            return None, self.running
        self._turns = deque(turn for turn in self._turns if turn is None or (turn.suspect and not turn.ended))
        while (turn := self._turns[0]) and not turn.lease:
            self._turns.rotate(-1)
        if turn and self._in_flight:
            return None, []
        self._turns.rotate(-1)
        return turn, [turn] if turn else [s for s in self.running if not s.suspect]

    def _claims(self, entitled: list[Sequence], awaited: dict[Sequence, int]) -> list[tuple[Sequence, int]]:
        """Who may take at most how many tokens, in order, for as long as the budget lasts."""
        claims = [(s, 1) for s in entitled if s.goal - s.planned == 1]
        left = {s: s.goal - s.planned for s in entitled if s.goal - s.planned > 1}
        if left:
            first = next(iter(left))
            insort(claims, (first, max(1, (self._budget - len(claims)) // 2)), key=lambda claim: claim[0].rank)
            left[first] //= 2  # to pass it at half speed shortens the mean wait only below half its length
            order = sorted(left, key=lambda s: (s.rank[0], min(left[s], awaited.get(s, left[s]))))
            claims += [(s, self._budget) for s in order]
        return claims

    def _admit(self) -> dict[Sequence, int]:
        """Returns the prefills whose blocks others wait for, each with the least that one of those has left."""
        awaited: dict[Sequence, int] = {}
        prefills = [s for s in self.running if s.expected - s.computed > 2 or not s.computed] if self.waiting else []
        at, fetches = 0, self.kv_transfer.fetches
        while at < len(self.waiting):
            sequence = self.waiting[at]
            outranks = self.running and self.running[-1].rank[0] > sequence.rank[0]
            if not self._seats and not outranks:
                break
            if sequence in fetches or (sequence.guide and not sequence.guide.ready):
                at += 1
            elif sequence.guide and sequence.guide.error:
                self._refusals.append(self._end_badly(sequence))
            elif other := next((s for s in prefills if self._is_computing_for(s, sequence)), None):
                left = sequence.goal - other.computed
                awaited[other] = min(left, awaited.get(other, left))
                at += 1
            elif match := self._find_room(sequence):
                if not self._fetch(sequence, match):
                    self._start(sequence, match)
                    del self.waiting[at]
                    prefills.append(sequence)
            elif outranks and not self._promised():
                self._preempt(self.running[-1])
            else:
                break
        return awaited

    def _is_computing_for(self, other: Sequence, sequence: Sequence) -> bool:
        if not (other.lease and other.rank[0] <= sequence.rank[0]):
            return False
        return self.cache.will_provide(other.lease, other.computed, other.planned, sequence.chain, sequence.reuse_limit)

    def _promised(self) -> list[int]:
        """The tokens of each request that is fetching blocks. Its seat and its room are kept for it."""
        return [fetch.tokens for fetch in self.kv_transfer.fetches.values() if fetch.tokens]

    def _growth(self) -> Growth:
        return [(s.lease, s.goal) for s in self.running if s.lease]

    def _find_room(self, sequence: Sequence) -> Match | None:
        if len(self._seats) <= len(promised := self._promised()):
            return None
        match = self.cache.match(sequence.chain, sequence.reuse_limit)
        return match if self.cache.fits(match, sequence.goal + sum(promised), self._growth()) else None

    def _fetch(self, sequence: Sequence, match: Match) -> bool:
        if sequence.has_looked_outside:
            return False
        sequence.has_looked_outside = True
        return self.kv_transfer.fetch(
            sequence, sequence.chain, match.tokens, sequence.reuse_limit, sequence.request.kv_source
        )

    def _start(self, sequence: Sequence, match: Match) -> None:
        cache, chain, sequence.has_looked_outside = self.cache, sequence.chain, False
        retention = sequence.request.params.kv_cache_retention
        lease = sequence.lease = cache.lease(chain, match, sequence.prompt_length, retention)
        if (
            cache.config.cache_reuse and len(chain.tokens) == sequence.prompt_length
        ):  # later, the usage could no longer say so
            sequence.moved_tokens = cache.borrow_runs(lease, match.tokens, sequence.reuse_limit, self._growth())
        sequence.computed, sequence.planned = match.tokens, lease.skip(match.tokens)
        sequence.to_encode = len(chain.input.tokens) if chain.input and not match.has_input else 0
        sequence.snapshot_missed_tokens = match.parting - match.tokens
        sequence.req_index, sequence.joined = self._seats.pop(), False
        insort(self.running, sequence, key=_RANK)

    def _make_room(self, sequence: Sequence, tokens: int) -> int:
        """For how many of so many tokens there is room now. The lowest ranks give way, down to its own."""
        while (lease := sequence.lease) is not None:
            room = self.cache.grow(lease, sequence.planned, tokens)
            if room == tokens or self.cache.can_grow(lease, tokens):
                return room
            self._preempt(self.running[-1])
        return 0

    def _fit_draft(self, sequence: Sequence, lease: Lease, known: int, spare_rows: int) -> tuple[int, ...]:
        wanted = min(known + min(len(sequence.draft), spare_rows), sequence.last)
        if wanted <= known or not sequence.computed + 1 == known == len(sequence.chain.tokens):
            return ()
        return sequence.draft[: self.cache.grow_for_draft(lease, sequence.planned, known, wanted) - known]

    def _add_chunk(self, step: Step, sequence: Sequence, lease: Lease, end: int) -> None:
        req_index, start = sequence.req_index, sequence.planned
        if not sequence.joined:
            self._join(step, sequence)
        self._add_blocks(step, req_index, lease)
        scored = _NOTHING
        if start < sequence.to_score:
            scored = range(max(start, len(sequence.prompt_logprobs)), min(end, sequence.to_score))
        samples = end - len(sequence.draft) == sequence.expected < sequence.max_length
        step.scheduled.append(ScheduledRequest(req_index, start, end, samples, scored, sequence.draft))
        if samples and sequence.guide:
            step.grammar_bitmasks[req_index] = sequence.guide.mask
        sequence.planned = lease.skip(end) if lease.runs else end
        sequence.expected += samples

    @staticmethod
    def _add_blocks(step: Step, req_index: int, lease: Lease) -> None:
        step.block_table_updates += [(group, req_index, place, slot) for group, place, slot in lease.changes]
        lease.changes.clear()

    def _join(self, step: Step, sequence: Sequence) -> None:
        step.new_requests.append(NewRequest(sequence.req_index, sequence.request, sequence.chain.tokens[:]))
        length, cached = sequence.prompt_length, min(sequence.computed, sequence.prompt_length)
        if source := sequence.chain.input:
            step.encoder_inputs.append(
                EncoderInput(sequence.req_index, source.tokens, is_cached=not sequence.to_encode)
            )
            length, cached = len(source.tokens), len(source.tokens) - sequence.to_encode
        if sequence.cached_tokens is None:
            sequence.queue_seconds, sequence.cached_tokens = time.monotonic() - sequence.arrived, cached
            self.cache.count_hit(cached, length, sequence.snapshot_missed_tokens)
        sequence.joined, sequence.to_encode = True, 0

    def settle(self, step: Step, result: StepResult) -> list[Output]:
        outputs, self._alone_in_flight = [], False
        for chunk, (sequence, lease) in zip(step.scheduled, self._in_flight.popleft(), strict=True):
            if sequence.lease is not lease:
                continue  # it has ended or been preempted since
            if (is_sound := chunk.req_index not in result.not_finite) and not chunk.draft:
                sequence.computed = end = chunk.end
                if end >= lease.due:
                    self.cache.publish(lease, end)
                if sequence.is_streaming and chunk.samples and end < sequence.last and not sequence.drafter:
                    [token], request = result.tokens[chunk.req_index], sequence.request
                    if token not in request.stop_ids:  # the commonest case of `_emit`, written out
                        sequence.chain.tokens.append(token)
                        offset, scores = end - sequence.prompt_length, result.logprobs.get(chunk.req_index) or []
                        outputs.append(Output(request.id, offset, [token], sequence.cached_tokens or 0, scores, []))
                        continue
            if sequence.ended:
                self._stop(sequence)
                continue
            if not is_sound:
                outputs.append(self._end_badly(sequence))
                continue
            if chunk.scored:
                sequence.prompt_logprobs += result.prompt_logprobs[chunk.req_index]
            if chunk.samples or chunk.end == sequence.last:
                outputs.append(self._emit(sequence, lease, chunk, result))
        return outputs

    def _emit(self, sequence: Sequence, lease: Lease, chunk: ScheduledRequest, result: StepResult) -> Output:
        request, tokens = sequence.request, sequence.chain.tokens
        output = Output(request.id, len(tokens) - sequence.prompt_length, [], sequence.cached_tokens or 0)
        for token, guess in zip(result.tokens.get(sequence.req_index, ()), (*chunk.draft, None), strict=False):
            output.tokens.append(token)
            if token != guess or token in request.stop_ids:
                break
        tokens.extend(output.tokens)
        if chunk.draft:
            self._settle_draft(sequence, lease, chunk, len(output.tokens) - 1)
        if request.params.logprobs is not None and output.tokens:
            output.logprobs = result.logprobs[sequence.req_index][: len(output.tokens)]
        if not output.offset:
            output.prompt_logprobs, output.queue_seconds = sequence.prompt_logprobs, sequence.queue_seconds
            output.moved_tokens = sequence.moved_tokens
        stopped = sequence.stopped
        if (guide := sequence.guide) and output.tokens and not stopped:
            guide.advance(output.tokens)
            if guide.error:
                return self._end_badly(sequence)
            stopped = guide.complete
        if stopped or len(tokens) >= sequence.max_length:
            output.finish_reason = "stop" if stopped else "length"
            self._finish(sequence)
            return output
        sequence.is_streaming = not guide
        if sequence.drafter:
            sequence.draft = sequence.drafter.propose(tokens) if len(self.running) < self._drafting_rows else ()
        return output

    def _settle_draft(self, sequence: Sequence, lease: Lease, chunk: ScheduledRequest, accepted: int) -> None:
        assert sequence.drafter
        sequence.drafter.learn(len(chunk.draft), accepted)
        self.drafted_tokens += len(chunk.draft)
        self.accepted_tokens += accepted
        sequence.expected = len(sequence.chain.tokens)
        stands = self.cache.settle_draft(lease, is_kept=accepted == len(chunk.draft))
        sequence.computed = sequence.planned = sequence.expected - 1 if stands else chunk.start
        self.cache.publish(lease, sequence.computed)

    def _finish(self, sequence: Sequence) -> None:
        """A step in flight takes its state past what is settled. That is worth a wait: the next turn starts there."""
        if self.cache.takes_snapshots and sequence.computed < sequence.planned <= len(sequence.chain.tokens):
            del self._sequences[sequence.request.id]
            sequence.ended, sequence.is_streaming, sequence.last = True, False, sequence.planned
        else:
            self.abort(sequence.request.id)

    def _end_badly(self, sequence: Sequence) -> Output:
        if sequence.guide and sequence.guide.error:
            reason, error = "refused", f"the grammar cannot be followed: {sequence.guide.error}"
        else:
            reason, error = "failed", "the model gave NaN or infinity. With float16, try dtype bfloat16"
        self.abort(sequence.request.id)
        return Output(sequence.request.id, -1, [], 0, finish_reason=reason, error=error)

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.ended:
            self._stop(sequence)
        else:
            self.preemptions += 1
            self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        """It starts again from what is settled. Its blocks stay cached for as long as there is room."""
        self._stop(sequence)
        sequence.expected, sequence.draft = len(sequence.chain.tokens), ()
        insort(self.waiting, sequence, key=_RANK)

    def _stop(self, sequence: Sequence) -> None:
        assert sequence.lease
        self.cache.release(sequence.lease, sequence.computed, sequence.planned)
        self.kv_transfer.note_use(sequence.chain, sequence.computed)
        sequence.lease, sequence.is_streaming = None, False
        self._seats.append(sequence.req_index)
        self.running.remove(sequence)

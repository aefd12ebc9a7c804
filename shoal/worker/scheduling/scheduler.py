"""The continuous-batching scheduler: `schedule` builds the next step, and `update` takes that step's result.

There is no prefill or decode phase. Each request's `num_scheduled_tokens` catches up with its `num_tokens` under one
token budget, which covers chunked prefill, prefix-cache hits and decoding alike. The next step can be scheduled while
the last still runs, since that needs only the number of tokens being sampled, and not their ids.
"""

import time
from array import array
from collections import deque
from dataclasses import dataclass, replace
from itertools import count

from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.lease import Lease
from shoal.request import Output, Request
from shoal.worker.scheduling.draft_scheduler import DraftScheduler
from shoal.worker.scheduling.fair_share import FairShare
from shoal.worker.scheduling.grammar import GrammarMatchers
from shoal.worker.scheduling.lora_slots import LoraSlots
from shoal.worker.scheduling.ngram import NgramProposer
from shoal.worker.scheduling.outputs import append_tokens, apply_grammar, grammar_error, not_finite_error, verify_draft
from shoal.worker.scheduling.quarantine import Quarantine
from shoal.worker.scheduling.queues import RequestQueues
from shoal.worker.scheduling.sequence import Sequence, SequenceStatus
from shoal.worker.scheduling.token_budget import token_limits
from shoal.worker.step import EncoderInput, NewRequest, ScheduledRequest, Step, StepResult
from shoal.worker.transfer.kv_transfer import KvTransfer

_NO_POSITIONS = range(0)
# Reading an enum's member from its class is slow, and these are compared for every request in every step.
_ADMITTED, _FINISHING = SequenceStatus.ADMITTED, SequenceStatus.FINISHING


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """A scheduler's limits, and the little that it knows about the model."""

    namespace: bytes  # the root of every block hash
    max_num_seqs: int
    max_num_batched_tokens: int
    num_speculative_tokens: int = 0  # the longest draft
    max_tokens_with_drafts: int = 0  # drafts fill a step only up to this size, at most max_num_batched_tokens
    decoder_start_token_id: int | None = None  # set for an encoder-decoder model
    is_encoder_only: bool = False  # attention is bidirectional, so a prompt cannot be cut into chunks


class Scheduler:
    """Decides which tokens of which requests each step computes, and turns the step's result into outputs."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: KvCache,
        kv_transfer: KvTransfer,
        grammars: GrammarMatchers | None = None,
        loras: LoraSlots | None = None,
        drafter: DraftScheduler | None = None,
    ) -> None:
        self.config = config
        self.cache = cache
        self.kv_transfer = kv_transfer
        self.loras = loras or LoraSlots()
        self.drafter = drafter  # without one, drafts are n-grams
        self.queues = RequestQueues(cache, kv_transfer, config.max_num_seqs, self.loras)
        self.num_draft_tokens = self.num_accepted_tokens = 0
        self._grammars = grammars
        self._sequences: dict[str, Sequence] = {}  # by request id: all that have not had their last output
        self._arrival_order = count()
        self._quarantine = Quarantine()
        self._fair_share = FairShare(config.max_num_seqs)
        self._outputs: list[Output] = []  # for `take_outputs`
        self._held_for_grammar: dict[Sequence, Output] = {}  # only the grammar knows whether each is the last
        # For each step in flight, the request and lease behind each of its `scheduled` entries.
        self._in_flight: deque[list[tuple[Sequence, Lease]]] = deque()
        self._isolated_step_in_flight = False

    def add(self, request: Request) -> None:
        """Queue a request. It must have an id of its own, and fit the KV cache when it is alone."""
        assert request.id not in self._sequences
        if (lora := request.lora) and lora.key not in self.loras.loaded:  # its abort is on its way
            error = f"the adapter {lora.name!r} is not loaded"
            return self._outputs.append(Output(request.id, -1, [], 0, finish_reason="refused", error=error))
        config, salt, block_size = self.config, request.params.cache_salt, self.cache.config.tokens_per_block
        if config.decoder_start_token_id is None:
            encoder_input = None
            chain = HashChain(config.namespace, salt, array("i", request.prompt + request.generated), block_size, lora)
        else:  # the prompt goes to the encoder, and the sequence is the decoder's tokens alone
            encoder_input = array("i", request.prompt)
            request = replace(request, prompt=[config.decoder_start_token_id])
            encoder_chain = HashChain.for_encoder_input(config.namespace, salt, encoder_input, block_size, lora)
            chain = encoder_chain.for_decoder(array("i", request.prompt + request.generated))
        grammar = self._grammars.new_matcher(request) if request.grammar and self._grammars else None
        speculates = config.num_speculative_tokens and not grammar and not self.drafter
        proposer = NgramProposer(config.num_speculative_tokens, encoder_input) if speculates else None
        sequence = Sequence(request, next(self._arrival_order), chain, grammar, proposer)
        self._sequences[request.id] = sequence
        if self._fair_share.add(sequence):
            sequence.set_order(next(self._arrival_order), is_extra=True)
        self.queues.add(sequence)
        if sequence.is_quarantined:
            self._quarantine.add(sequence)

    def abort(self, request_id: str) -> bool:
        """Drop a request, whatever its status. Return whether it was still here."""
        if (sequence := self._sequences.get(request_id)) is None:
            return False
        self._forget(sequence)
        self.queues.remove(sequence)
        return True

    def _forget(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        self._quarantine.discard(sequence)
        if sequence.grammar:
            sequence.grammar.release()
            self._held_for_grammar.pop(sequence, None)
        if promoted := self._fair_share.remove(sequence):
            self.queues.promote(promoted, next(self._arrival_order))

    def request_ids(self) -> list[str]:
        return list(self._sequences)

    def uses_lora(self, key: bytes) -> bool:
        return any(each.request.lora and each.request.lora.key == key for each in self._sequences.values())

    def take_outputs(self) -> list[Output]:
        """Return the outputs that `add` and `schedule` have made: refusals, and those that a slow grammar held up."""
        outputs, self._outputs = self._outputs, []
        return outputs

    def schedule(self) -> Step | None:
        """Return the next step, or None if nothing can start now. Pass the steps to `update` in the same order."""
        if self._in_flight and self._must_wait_for_results():
            return None
        self.cache.expire_priorities()
        step = Step(writes=self.kv_transfer.take_writes())
        self._outputs += self._poll_grammars(wait=False)
        awaited = self._admit()
        isolated, candidates = self._quarantine.next_turn(self.queues.running, bool(self._in_flight))
        if self._grammars and self._grammars.is_in_use:
            self._grammars.start_jobs()
            candidates = [sequence for sequence in candidates if not sequence.waits_for_grammar]
        ends, num_tokens = self._assign_tokens(candidates, awaited)
        # Only now is the batch known, since allocating for one request may have preempted another.
        batch = [(sequence, sequence.lease) for sequence in self.queues.running if sequence in ends and sequence.lease]
        draft_budget = self.config.max_tokens_with_drafts - num_tokens
        if self.drafter and batch:
            self.drafter.propose(batch, ends, draft_budget)
        for sequence, lease in batch:
            if sequence.draft:
                sequence.draft = self._fit_draft(sequence, lease, ends[sequence], draft_budget)
                draft_budget -= len(sequence.draft)
            self._add_to_step(step, sequence, lease, ends[sequence])
        if self.drafter and batch:
            self.drafter.add_to_step(step, batch)
        step.copies, step.transfers = self.cache.take_copies(headroom_tokens=self.config.max_num_batched_tokens)
        step.reads = self.kv_transfer.take_reads()
        if step.is_empty:
            return None
        if isolated:
            step.isolated, self._isolated_step_in_flight = isolated.request.id, True
        self._in_flight.append(batch)
        return step

    def _must_wait_for_results(self) -> bool:
        """Return whether the next step can be scheduled only after the steps in flight have ended.

        A draft must follow its request's latest token, and that request's next position depends on how much of it is
        accepted. Scheduling the others ahead would leave it out of every second step.
        """
        if self._isolated_step_in_flight:
            return True
        return bool(self.config.num_speculative_tokens) and any(sequence.draft for sequence in self.queues.running)

    def deferred_grammar_bitmasks(self) -> dict[int, bytes]:
        """Return the bitmasks for the latest step, which deferred its sampling. All earlier steps must be updated.

        A request whose bitmask is late goes back to wait, so that the token which this step samples for it is dropped.
        """
        [batch], bitmasks = self._in_flight, {}
        for sequence, lease in batch:
            if sequence.grammar and sequence.lease is lease and sequence.status is not _FINISHING:
                if sequence.grammar.is_ready:
                    bitmasks[sequence.req_index] = sequence.grammar.bitmask
                else:
                    self.queues.requeue(sequence)
        return bitmasks

    def _poll_grammars(self, *, wait: bool) -> list[Output]:
        """Return the held outputs whose grammars have consumed them, and finish the requests that they end."""
        if not (self._grammars and self._grammars.is_in_use):
            return []
        self._grammars.poll(wait=wait)
        outputs = []
        for sequence in [each for each in self._held_for_grammar if each.grammar and each.grammar.is_ready]:
            outputs.append(apply_grammar(sequence, self._held_for_grammar.pop(sequence)))
            if outputs[-1].finish_reason:
                self._finish(sequence)
        return outputs

    def _admit(self) -> dict[Sequence, int]:
        """Admit what fits. Return the running prefills that others wait for, as `token_limits` takes them."""
        queues = self.queues
        for sequence in [s for s in queues.running if s.status is _ADMITTED and s.lease and s.lease.onboarding_failed]:
            queues.requeue(sequence)
        awaited, refused = queues.admit()
        for sequence in refused:
            self._forget(sequence)
            self._outputs.append(grammar_error(sequence))
        return awaited

    def _assign_tokens(
        self, candidates: list[Sequence], awaited: dict[Sequence, int]
    ) -> tuple[dict[Sequence, int], int]:
        """Divide the token budget, and allocate blocks. Return each request's end position, and the tokens spent."""
        if self.config.is_encoder_only:
            return self._assign_whole_prompts(candidates)
        ends: dict[Sequence, int] = {}
        budget = total = self.config.max_num_batched_tokens
        for sequence, limit in token_limits(candidates, total, awaited):
            start = ends.get(sequence) or sequence.num_scheduled_tokens
            end = start + (limit if limit < budget else budget)
            if limit > 1:
                end = min(end, sequence.num_schedulable_tokens)
            if not sequence.lease or end > sequence.lease.num_allocated_tokens:
                end = self._allocate(sequence, end)  # even with no budget left, this starts to onboard its blocks
            if end > start:
                ends[sequence] = end
                budget -= end - start + sequence.num_encoder_tokens
        return ends, total - budget

    def _assign_whole_prompts(self, candidates: list[Sequence]) -> tuple[dict[Sequence, int], int]:
        """Take the first unscheduled prompt, even if it exceeds the token budget, and any later ones that still fit."""
        ends: dict[Sequence, int] = {}
        spent = 0
        for sequence in list(candidates):
            length = sequence.num_tokens
            fits = not spent or spent + length <= self.config.max_num_batched_tokens
            if fits and not sequence.num_scheduled_tokens and self._allocate(sequence, length) == length:
                ends[sequence] = length
                spent += length
        return ends, spent

    def _allocate(self, sequence: Sequence, num_tokens: int) -> int:
        """Allocate blocks for a request's first `num_tokens`, and return the position that it can compute to now.

        If the pool is too small, running requests are preempted from the last in order, down to this one itself.
        """
        while (lease := sequence.lease) is not None:
            end = self.cache.allocate(lease, sequence.num_scheduled_tokens, num_tokens)
            if end == num_tokens or self.cache.can_allocate(lease, num_tokens):
                return end
            self.queues.preempt_last()
        return 0

    def _fit_draft(self, sequence: Sequence, lease: Lease, draft_start: int, budget: int) -> tuple[int, ...]:
        """Return as much of a request's draft as the step and the pool have room for, if the step is a plain decode."""
        draft_end = min(draft_start + min(len(sequence.draft), budget), sequence.max_computed_tokens)
        if draft_end <= draft_start or not sequence.num_scheduled_tokens + 1 == draft_start == sequence.num_tokens:
            return ()
        draft_end = self.cache.allocate_draft(lease, sequence.num_scheduled_tokens, draft_start, draft_end)
        return sequence.draft[: draft_end - draft_start]

    def _add_to_step(self, step: Step, sequence: Sequence, lease: Lease, end: int) -> None:
        """Schedule a request's known tokens up to `end`, and then its draft."""
        req_index, start, draft = sequence.req_index, sequence.num_scheduled_tokens, sequence.draft
        if sequence.status is _ADMITTED:
            self._add_new_request(step, sequence)
        if lease.table_updates:
            step.block_table_updates += [(group, req_index, index, id_) for group, index, id_ in lease.table_updates]
            lease.table_updates.clear()
        samples = end == sequence.num_tokens < sequence.max_length
        if draft:
            end += len(draft)
        scored = _NO_POSITIONS
        if start < sequence.num_prompt_logprobs:
            scored = range(max(start, len(sequence.prompt_logprobs)), min(end, sequence.num_prompt_logprobs))
        step.scheduled.append(ScheduledRequest(req_index, start, end, samples, scored, draft))
        if samples:
            if sequence.grammar:
                step.grammar_bitmasks[req_index] = sequence.grammar.bitmask
                step.defers_sampling |= sequence.num_tokens > len(sequence.tokens)  # its latest token is in flight
            sequence.num_tokens += 1
        elif sequence.pooled and (positions := sequence.pooled.positions_in(start, end)):
            step.pooled.append((req_index, positions))
        sequence.num_scheduled_tokens = lease.skip_moved_runs(end) if lease.moved_runs else end

    def _add_new_request(self, step: Step, sequence: Sequence) -> None:
        """Introduce an admitted request to the runner. The first time, record its queueing time and its cache hit."""
        step.new_requests.append(
            NewRequest(sequence.req_index, sequence.request, sequence.tokens[:], sequence.lora_slot)
        )
        num_prompt_tokens = sequence.num_prompt_tokens
        num_cached = min(sequence.num_computed_tokens, num_prompt_tokens)
        if encoder_input := sequence.chain.encoder_input:
            is_cached = not sequence.num_encoder_tokens
            step.encoder_inputs.append(EncoderInput(sequence.req_index, encoder_input.tokens, is_cached))
            num_prompt_tokens = len(encoder_input.tokens)
            num_cached = num_prompt_tokens - sequence.num_encoder_tokens
        elif self.config.is_encoder_only:
            step.encoder_inputs.append(EncoderInput(sequence.req_index, sequence.tokens, is_cached=True))
        if sequence.num_cached_tokens is None:
            sequence.queue_seconds, sequence.num_cached_tokens = time.monotonic() - sequence.arrival_time, num_cached
            self.cache.record_lookup(num_cached, num_prompt_tokens, sequence.snapshot_missed_tokens)
        sequence.status, sequence.num_encoder_tokens = SequenceStatus.RUNNING, 0

    def update(self, step: Step, result: StepResult) -> list[Output]:
        """Take the result of the oldest step in flight: commit its blocks, and return its requests' outputs."""
        outputs, self._isolated_step_in_flight = [], False
        if self.drafter and step.scheduled:
            self.drafter.update(step, result)
        for scheduled, (sequence, lease) in zip(step.scheduled, self._in_flight.popleft(), strict=True):
            if sequence.lease is not lease:
                continue  # it has been aborted, finished or preempted since
            req_index, _, end, samples, scored, draft = scheduled
            is_finite = req_index not in result.not_finite
            if is_finite and not draft:
                sequence.num_computed_tokens = end
                if end >= lease.next_commit_at:
                    self.cache.commit(lease, end)
            if sequence.status is _FINISHING:
                self.queues.remove(sequence)
            elif not is_finite:
                self.abort(sequence.request.id)
                outputs.append(not_finite_error(sequence))
            else:
                if scored:
                    sequence.prompt_logprobs += result.prompt_logprobs[req_index]
                if sequence.pooled and req_index in result.pooled:
                    sequence.pooled.add(result.pooled[req_index], end)
                has_output = samples or end == sequence.max_computed_tokens
                if has_output and (output := self._output(sequence, lease, scheduled, result)):
                    outputs.append(output)
        return outputs + self._poll_grammars(wait=True) if self._held_for_grammar else outputs

    def _output(
        self, sequence: Sequence, lease: Lease, scheduled: ScheduledRequest, result: StepResult
    ) -> Output | None:
        """Return a request's output unless it is held, and then finish the request or propose its next draft."""
        tokens = result.tokens.get(sequence.req_index) or []
        if scheduled.draft:
            draft = result.drafts.get(sequence.req_index, scheduled.draft)
            tokens = verify_draft(draft, tokens, sequence.request.stop_ids)
        output = append_tokens(sequence, tokens, result)
        if sequence.grammar and tokens and output.finish_reason != "stop":
            sequence.grammar.advance(tokens)
            self._held_for_grammar[sequence] = output
            return None
        if scheduled.draft:
            self._resolve_draft(sequence, lease, scheduled, num_accepted=len(tokens) - 1)
        if output.finish_reason:
            self._finish(sequence)
        elif sequence.proposer:
            is_cheap = len(self.queues.running) < self.config.max_tokens_with_drafts
            sequence.draft = sequence.proposer.propose(sequence.tokens) if is_cheap else ()
        return output

    def _resolve_draft(self, sequence: Sequence, lease: Lease, scheduled: ScheduledRequest, num_accepted: int) -> None:
        """Take a request's progress back to the end of its accepted draft tokens, and commit up to there."""
        num_drafted, sequence.draft = len(scheduled.draft), ()
        if sequence.proposer:
            sequence.proposer.record_acceptance(num_drafted, num_accepted)
        self.num_draft_tokens += num_drafted
        self.num_accepted_tokens += num_accepted
        sequence.num_tokens = len(sequence.tokens)
        is_kept = self.cache.resolve_draft(lease, all_accepted=num_accepted == num_drafted)
        num_computed = sequence.num_tokens - 1 if is_kept else scheduled.start
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = num_computed
        self.cache.commit(lease, num_computed)

    def _finish(self, sequence: Sequence) -> None:
        """End a request that has had its last output.

        If a step in flight is advancing its recurrent state, it keeps its lease until that step ends. The state can
        then be committed as a snapshot, from which the conversation's next turn will start.
        """
        self._forget(sequence)
        is_in_flight = sequence.num_computed_tokens < sequence.num_scheduled_tokens <= len(sequence.tokens)
        if self.cache.takes_snapshots and is_in_flight and sequence.lease:
            sequence.status, sequence.max_computed_tokens = _FINISHING, sequence.num_scheduled_tokens
        else:
            self.queues.remove(sequence)

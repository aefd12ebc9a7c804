"""The scheduler's waiting and running queues, and the moves between them: admission, preemption and release."""

from bisect import insort
from operator import attrgetter

from shoal.cache.kv_cache import Demand, KvCache
from shoal.cache.match import PrefixMatch
from shoal.request import LoraRef
from shoal.worker.scheduling.lora_slots import LoraSlots
from shoal.worker.scheduling.sequence import Sequence, SequenceStatus
from shoal.worker.transfer.kv_transfer import KvTransfer

_SORT_KEY = attrgetter("sort_key")


class RequestQueues:
    """The requests on one worker. A running request owns a lease on the KV cache and a row of the request table."""

    def __init__(self, cache: KvCache, kv_transfer: KvTransfer, max_num_seqs: int, loras: LoraSlots) -> None:
        self.waiting: list[Sequence] = []  # both in `sort_key` order
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self._cache = cache
        self._loras = loras
        self._kv_transfer = kv_transfer
        self._free_req_indices = list(range(max_num_seqs - 1, -1, -1))

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_SORT_KEY)

    def promote(self, sequence: Sequence, arrival_order: int) -> None:
        """Make an extra request an ordinary one. If it is waiting, it queues as if it had just arrived."""
        if sequence.status is SequenceStatus.FINISHED:  # `admit` has refused it too
            return
        queue = self.running if sequence.lease else self.waiting
        queue.remove(sequence)
        sequence.set_order(sequence.sort_key[1] if sequence.lease else arrival_order)
        insort(queue, sequence, key=_SORT_KEY)

    def remove(self, sequence: Sequence) -> None:
        """Take a request out of whichever queue it is in, for good."""
        if sequence.lease:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
            self._kv_transfer.fetcher.cancel(sequence)
        sequence.status = SequenceStatus.FINISHED

    def admit(self) -> tuple[dict[Sequence, int], list[Sequence]]:
        """Admit waiting requests in order while there is room, preempting only those of a strictly worse priority.

        A request is passed over while its grammar compiles, while its prefix is being fetched, while its adapter can
        get no slot, and while a running prefill is computing its prefix.

        Return (awaited, refused). `awaited` maps each running prefill that others wait for to the fewest tokens that
        any of them has left. `refused` lists the requests that were removed because their grammar failed to compile.
        """
        awaited: dict[Sequence, int] = {}
        refused: list[Sequence] = []
        # With two steps in flight, a decoding request is up to two tokens ahead of what it has computed.
        candidates = self.running if self.waiting else []
        prefills = [s for s in candidates if s.num_tokens - s.num_computed_tokens > 2 or not s.num_computed_tokens]
        self._loras.start_admission()
        index = 0
        while index < len(self.waiting):
            sequence = self.waiting[index]
            may_preempt = self.running and self.running[-1].priority > sequence.priority
            if not self._free_req_indices and not may_preempt:
                break
            if not self._is_ready(sequence):
                index += 1
            elif sequence.grammar and sequence.grammar.error:
                self.remove(sequence)
                refused.append(sequence)
            elif sequence.request.lora and not self._make_room_for(sequence.request.lora, sequence.priority):
                index += 1
            elif prefill := next((each for each in prefills if self._should_wait_for(each, sequence)), None):
                remaining = sequence.num_schedulable_tokens - prefill.num_computed_tokens
                awaited[prefill] = min(remaining, awaited.get(prefill, remaining))
                index += 1
            elif match := self._match_if_it_fits(sequence):
                if not self._start_fetch(sequence, match):
                    del self.waiting[index]
                    self._admit(sequence, match)
                    prefills.append(sequence)
            elif may_preempt and not self._kv_transfer.fetcher.reserved_tokens():
                self.preempt_last()
            else:
                break
        return awaited, refused

    def _is_ready(self, sequence: Sequence) -> bool:
        """Return whether a waiting request has its grammar's bitmask, and no fetch of its prefix is in progress."""
        if sequence.grammar and not sequence.grammar.is_ready:
            sequence.grammar.start()  # only now, so that a long queue does not hold a process for each grammar
            return False
        if sequence.status is SequenceStatus.WAITING_FOR_GRAMMAR:
            sequence.status = SequenceStatus.WAITING
        return not self._kv_transfer.fetcher.is_fetching(sequence)

    def _make_room_for(self, lora: LoraRef, priority: int) -> bool:
        """Return whether a request with this adapter can have a slot, if need be by preempting the slot's users."""
        for sequence in self._loras.to_preempt(lora, priority):
            self._preempt(sequence)
        return self._loras.may_admit(lora)

    def _should_wait_for(self, prefill: Sequence, sequence: Sequence) -> bool:
        """Return whether a running prefill of no worse priority is about to cache more of this request's prefix."""
        if not (prefill.lease and prefill.priority <= sequence.priority):
            return False
        progress = (prefill.num_computed_tokens, prefill.num_scheduled_tokens)
        return self._cache.arrange_prefix_sharing(prefill.lease, *progress, sequence.chain, sequence.max_cached_tokens)

    def _demand(self) -> Demand:
        return [(s.lease, s.num_schedulable_tokens) for s in self.running if s.lease]

    def _match_if_it_fits(self, sequence: Sequence) -> PrefixMatch | None:
        """Return a request's prefix match, or None if it does not fit beside the running and the fetching requests."""
        reserved = self._kv_transfer.fetcher.reserved_tokens()
        if len(self._free_req_indices) <= len(reserved):
            return None
        match = self._cache.match_prefix(sequence.chain, sequence.max_cached_tokens)
        fits = self._cache.can_admit(match, sequence.num_schedulable_tokens + sum(reserved), self._demand())
        return match if fits else None

    def _start_fetch(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Look for a longer prefix in a peer or the store, once for each admission. Return whether it must wait."""
        if sequence.status is SequenceStatus.WAITING_FOR_KV:
            return False
        sequence.status = SequenceStatus.WAITING_FOR_KV
        return self._kv_transfer.fetcher.fetch_prefix(
            sequence, sequence.chain, match.num_tokens, sequence.max_cached_tokens, sequence.request.kv_source
        )

    def _admit(self, sequence: Sequence, match: PrefixMatch) -> None:
        cache, chain = self._cache, sequence.chain
        retention, hint = sequence.request.params.kv_cache_retention, sequence.request.eviction_hint
        lease = sequence.lease = cache.acquire(chain, match, sequence.num_prompt_tokens, retention, hint)
        # Only the first output reports moved tokens, so a request that has generated any gets no more.
        if cache.config.cache_reuse and len(sequence.tokens) == sequence.num_prompt_tokens:
            span = (match.num_tokens, sequence.max_cached_tokens)
            sequence.num_moved_tokens = cache.reuse_moved_runs(lease, *span, self._demand())
        sequence.num_computed_tokens = match.num_tokens
        sequence.num_scheduled_tokens = lease.skip_moved_runs(match.num_tokens)
        to_encode = None if match.has_encoder_input else chain.encoder_input
        sequence.num_encoder_tokens = len(to_encode.tokens) if to_encode else 0
        sequence.snapshot_missed_tokens = match.num_attention_tokens - match.num_tokens
        sequence.req_index, sequence.status = self._free_req_indices.pop(), SequenceStatus.ADMITTED
        self._loras.acquire(sequence)
        insort(self.running, sequence, key=_SORT_KEY)

    def preempt_last(self) -> None:
        """Free the blocks of the running request with the worst priority, and of those the newest."""
        self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.status is SequenceStatus.FINISHING:
            self.remove(sequence)
        else:
            self.num_preemptions += 1
            self.requeue(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Send a running request back to wait. It will recompute whichever of its blocks are evicted meanwhile."""
        self._release(sequence)
        sequence.num_tokens, sequence.draft, sequence.status = len(sequence.tokens), (), SequenceStatus.WAITING
        self.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.lease
        self._cache.release(sequence.lease, sequence.num_computed_tokens, sequence.num_scheduled_tokens)
        self._kv_transfer.note_use(sequence.chain, sequence.num_computed_tokens)
        sequence.lease = None
        self._free_req_indices.append(sequence.req_index)
        self._loras.release(sequence)
        self.running.remove(sequence)

"""A request's state inside one worker's scheduler.

0 ......... num_computed_tokens ......... num_scheduled_tokens ......... num_tokens
  KV is known to be            being computed by              known, or being sampled
  good, and is committed       steps in flight                by a step in flight
"""

import time
from enum import Enum, auto

from shoal.cache.hashing import HashChain
from shoal.cache.lease import Lease
from shoal.request import Logprob, Request
from shoal.worker.scheduling.grammar import GrammarMatcher
from shoal.worker.scheduling.ngram import NgramProposer
from shoal.worker.scheduling.pooling import PooledMean


class SequenceStatus(Enum):
    """Where a request is in its life on a worker. A preemption takes it from ADMITTED or RUNNING back to WAITING.

    [WAITING_FOR_GRAMMAR] -> WAITING -> [WAITING_FOR_KV] -> ADMITTED -> RUNNING -> [FINISHING] -> FINISHED
    """

    WAITING_FOR_GRAMMAR = auto()  # its grammar is being compiled
    WAITING = auto()
    WAITING_FOR_KV = auto()  # its prefix is being fetched from a peer or the store, or that fetch has just ended
    ADMITTED = auto()  # it has a lease and a `req_index`, but has been in no step, so the runner does not know it yet
    RUNNING = auto()
    FINISHING = auto()  # it has had its last output, and keeps its lease until a step in flight ends
    FINISHED = auto()


class Sequence:
    """A request with its tokens, its progress and its hold on the KV cache."""

    def __init__(
        self,
        request: Request,
        arrival_order: int,
        chain: HashChain,
        grammar: GrammarMatcher | None,
        proposer: NgramProposer | None,
    ) -> None:
        self.request = request
        self.chain = chain
        self.tokens = chain.tokens  # the prompt, then every generated token that the scheduler has seen
        self.grammar = grammar
        self.proposer = proposer
        self.status = SequenceStatus.WAITING_FOR_GRAMMAR if grammar else SequenceStatus.WAITING
        self.set_order(arrival_order)

        self.num_prompt_tokens = len(request.prompt)
        self.num_tokens = len(self.tokens)
        self.num_computed_tokens = self.num_scheduled_tokens = 0
        # A request that resumes with its whole answer samples nothing, as if its max_tokens were 0.
        self.max_length = self.num_tokens if self.ends_in_stop_token else self.num_prompt_tokens + request.max_tokens
        self.max_computed_tokens = max(self.max_length - 1, self.num_tokens)  # the last sampled token is never computed
        self.draft: tuple[int, ...] = ()  # draft tokens that follow `tokens`, or placeholders for a draft model's

        wants_prompt_logprobs = request.params.prompt_logprobs is not None and request.scores_prompt
        self.num_prompt_logprobs = self.num_prompt_tokens - 1 if wants_prompt_logprobs and not request.generated else 0
        self.prompt_logprobs: list[Logprob] = []
        self.pooled = PooledMean(*request.pooled) if request.pooled else None

        # These are reported with its first output.
        self.arrival_time = time.monotonic()
        self.queue_seconds = 0.0
        self.num_cached_tokens: int | None = None  # its prefix-cache hit when it first ran
        self.num_moved_tokens = 0

        # These are set each time that it is admitted.
        self.lease: Lease | None = None
        self.req_index = self.lora_slot = -1
        self.num_encoder_tokens = 0  # that its first step must encode
        self.snapshot_missed_tokens = 0  # that attention had cached, but that lay past the last state snapshot

    def set_order(self, arrival_order: int, *, is_extra: bool = False) -> None:
        """Set the request's place in the queues. See `FairShare` for `is_extra`, which costs half a priority."""
        self.priority = 2 * self.request.params.priority + is_extra
        self.sort_key = (self.priority, arrival_order)  # lower is served first, and preempted last

    @property
    def waits_for_grammar(self) -> bool:
        """Whether the bitmask for its next token would be late: it has not come, or cannot be asked for yet."""
        grammar = self.grammar
        return grammar is not None and (
            not grammar.is_ready or (self.num_tokens > len(self.tokens) and grammar.is_slow)
        )

    @property
    def ends_in_stop_token(self) -> bool:
        return len(self.tokens) > self.num_prompt_tokens and self.tokens[-1] in self.request.stop_ids

    @property
    def is_quarantined(self) -> bool:
        """Whether the request is suspected of crashing a worker, and so may share no step with another request."""
        return len(self.tokens) - self.num_prompt_tokens < self.request.quarantined_until

    @property
    def num_schedulable_tokens(self) -> int:
        """The position up to which the request can be scheduled now."""
        known, limit = self.num_tokens, self.max_computed_tokens
        return known if known < limit else limit  # faster than `min`, and this runs for every request in every step

    @property
    def max_cached_tokens(self) -> int:
        """The longest prefix hit that the request can use. A position that is scored or pooled must be computed."""
        if self.pooled and self.pooled.remaining:
            return self.pooled.remaining.start
        num_scored = len(self.prompt_logprobs)
        return num_scored if num_scored < self.num_prompt_logprobs else self.num_tokens - 1

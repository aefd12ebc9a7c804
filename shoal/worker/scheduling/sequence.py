"""A request's progress on one worker.

0 ........ computed ........ planned ........ expected
  settled, and        in steps that      known, or being sampled
  safe to publish     are in flight      by a step in flight
"""

import time

from shoal.cache.hashing import HashChain
from shoal.cache.lease import Lease
from shoal.request import Logprob, Request
from shoal.worker.scheduling.grammar import GrammarMatcher
from shoal.worker.scheduling.ngram import NgramProposer


class Sequence:
    def __init__(
        self,
        request: Request,
        arrival: int,
        chain: HashChain,
        guide: GrammarMatcher | None,
        drafter: NgramProposer | None,
    ) -> None:
        self.request = request
        self.guide = guide
        self.drafter = drafter
        self.draft: tuple[int, ...] = ()  # follows its settled tokens, so it waits for those in flight
        self.arrived = time.monotonic()
        self.queue_seconds = 0.0
        self.rank = (request.params.priority, arrival)  # lower goes first
        self.chain = chain
        self.prompt_length = len(request.prompt)
        self.expected = len(chain.tokens)
        # A request that resumes with its whole answer samples nothing, as if its max_tokens were 0.
        self.max_length = self.expected if self.stopped else self.prompt_length + request.max_tokens
        self.last = max(self.max_length - 1, self.expected)  # the final token is never computed
        scores = request.params.prompt_logprobs is not None and not request.generated
        self.to_score = self.prompt_length - 1 if scores else 0
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens: int | None = None
        self.moved_tokens = 0
        self.ended = False  # it has had its last output, and only waits for a step in flight
        self.has_looked_outside = False  # since it last ran
        self.computed = self.planned = 0
        # These are set each time that it starts to run.
        self.lease: Lease | None = None
        self.req_index = -1
        self.joined = False
        self.is_streaming = False  # it has given a token, and has no grammar
        self.to_encode = 0  # tokens of the encoder's input that its first step must compute
        self.snapshot_missed_tokens = 0

    @property
    def stopped(self) -> bool:
        tokens = self.chain.tokens
        return len(tokens) > self.prompt_length and tokens[-1] in self.request.stop_ids

    @property
    def suspect(self) -> bool:
        return len(self.chain.tokens) - self.prompt_length < self.request.quarantined_until

    @property
    def goal(self) -> int:
        known = len(self.chain.tokens) if self.guide or self.draft else self.expected
        return known if known < self.last else self.last  # not `min`: this runs for every stream in every step

    @property
    def reuse_limit(self) -> int:
        """A position must be computed if its logits are wanted: for the next token, or a prompt logprob."""
        scored = len(self.prompt_logprobs)
        return scored if scored < self.to_score else self.expected - 1

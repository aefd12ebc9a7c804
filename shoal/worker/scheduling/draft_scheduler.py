"""Schedules a draft model's work, which runs at the start of a step, before the model verifies its drafts.

The draft model has a KV cache of its own, on the device only. Nothing in it is ever offloaded, stored or sent, and a
request has a lease on it only once it is drafted for. Whatever the draft model lacks of a request, after a prefill, a
hit in any tier, a preemption or a time without drafts, it catches up on in the same way:

    tokens    | has the KV of these | catches up on these | drafts these, one forward pass each
              0                   start                  end

Only the KV of tokens that the model has sampled or verified counts as computed, so a rejection undoes nothing.

MTP heads take the model's hidden states as their input, which last for one step. So they catch up in every step, on
the rows of the step before. After a gap they start afresh, and attend to nothing before that position, their `offset`.
"""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple
from weakref import WeakSet

from shoal.cache.group import GroupPlan
from shoal.cache.kv_cache import KvCache
from shoal.cache.lease import Lease
from shoal.config import KvCacheConfig
from shoal.worker.scheduling.draft_policy import DraftPolicy, StepReport
from shoal.worker.scheduling.outputs import verify_draft
from shoal.worker.scheduling.sequence import Sequence
from shoal.worker.step import DraftRequest, DraftStep, Step, StepResult

_MIN_TOKENS_LEFT = 2  # that a request must have, for each step's time that catching up on it would take


@dataclass(frozen=True, kw_only=True)
class DraftConfig:
    """A draft scheduler's limits, and the little that it knows about the draft model."""

    max_draft_tokens: int
    max_tokens_with_drafts: int
    max_num_batched_tokens: int
    tokens_per_block: int
    pool: GroupPlan  # its `window_size` is the longest sequence that the draft model takes
    relative_size: float  # the draft model's weights over the model's
    is_mtp: bool


@dataclass(slots=True)
class _Progress:
    """How far the draft model has followed a running request."""

    model_lease: Lease  # the request's lease on the model's cache. With another one, it has another `req_index`
    lease: Lease
    offset: int  # the position in the request of the draft model's position 0
    computed: int  # a position in the request


class _HiddenRows(NamedTuple):
    """Where the last step left a request's hidden states: those of the positions from `start` up to `end`."""

    model_lease: Lease
    first_row: int
    start: int
    end: int


class DraftScheduler:
    """Call `propose` and then `add_to_step` for each step that runs the model, and `update` with its result."""

    def __init__(self, config: DraftConfig) -> None:
        self.config = config
        self.policy = DraftPolicy(max_small_batch=max(config.max_tokens_with_drafts // 8, 1))
        cache_config = KvCacheConfig(
            tokens_per_block=config.tokens_per_block,
            enable_block_reuse=not config.is_mtp,  # an MTP head's KV depends on where it started
            enable_partial_reuse=False,
            event_buffer_max_size=0,  # nothing reads them
        )
        self.cache = KvCache(cache_config, [config.pool])
        self._max_len = min(config.pool.spec.window_size, config.pool.num_device_blocks * config.tokens_per_block)
        self._progress: dict[Sequence, _Progress] = {}
        self._declined: WeakSet[Sequence] = WeakSet()  # not worth catching up on, or the pool had no room
        self._catching_up: Sequence | None = None  # the request whose long pass may go on in the next step
        self._turns = count()  # the requests that would need one are considered in turn
        self._hidden_rows: dict[Sequence, _HiddenRows] = {}
        self._ends: dict[Sequence, int] = {}  # the position to which each request catches up in this step
        self._proposed_at = self._last_step_end = 0.0
        self._length: int | None = None  # the policy's choice for this step
        self._in_flight: deque[tuple[float, int | None]] = deque()  # each step's `_proposed_at` and `_length`

    def reset(self) -> None:
        """Empty the draft model's KV cache. No request may be running."""
        for sequence in list(self._progress):
            self._release(sequence)
        self._hidden_rows.clear()
        self.cache.reset()

    def propose(self, batch: list[tuple[Sequence, Lease]], ends: Mapping[Sequence, int], budget: int) -> None:
        """Choose the draft model's work, and give each request that it drafts for a draft of placeholders.

        The model computes each request up to its entry in `ends`, and has room for `budget` draft tokens.
        """
        self._proposed_at = time.perf_counter()
        self._catching_up = self._catching_up if self._catching_up in self._ends else None
        self._ends = {}
        for sequence in [each for each, progress in self._progress.items() if each.lease is not progress.model_lease]:
            self._release(sequence)
        self._length = self._choose_length(len(batch), len(batch))  # the best case, which is quick to rule out
        if self._length is None:
            return
        candidates = self._candidates(batch)
        if not candidates or (length := self._choose_length(len(batch), len(candidates))) is None:
            return
        self._length = length = max(min(length, budget // len(candidates)), 0)
        token_budget = self.config.max_num_batched_tokens
        for sequence in candidates:
            is_decode = sequence.num_scheduled_tokens + 1 == ends[sequence] == sequence.num_tokens
            is_decode &= sequence.num_tokens > sequence.num_prompt_tokens  # a first token waits for no draft
            own_length = min(length, sequence.max_computed_tokens - sequence.num_tokens) if is_decode else 0
            if own_length or self.config.is_mtp:
                token_budget -= self._catch_up(sequence, own_length, token_budget)

    def _choose_length(self, batch_size: int, num_drafting: int) -> int | None:
        """`DraftPolicy.choose`; or None if a step has no room for a draft token for each of its requests."""
        if (room := self.config.max_tokens_with_drafts - batch_size) < batch_size:
            return None
        return self.policy.choose(batch_size, num_drafting, min(self.config.max_draft_tokens, room // num_drafting))

    def _candidates(self, batch: list[tuple[Sequence, Lease]]) -> list[Sequence]:
        """The requests that the draft model has nearly caught up on, and at most one that it is far behind."""
        eligible = [sequence for sequence, _ in batch if self._may_draft_for(sequence)]
        if self.config.is_mtp:
            return eligible
        near, far = list[Sequence](), list[Sequence]()
        for sequence in eligible:  # up to this many tokens cost about as much as one
            (near if self._lag(sequence) <= self.config.max_tokens_with_drafts else far).append(sequence)
        if not (far and self.policy.may_explore(len(batch))):
            return near
        if self._catching_up not in far:
            sequence = far[next(self._turns) % len(far)]
            self._catching_up = sequence if self._is_worth_catching_up(sequence, len(batch)) else None
        return [*near, self._catching_up] if self._catching_up else near

    def _may_draft_for(self, sequence: Sequence) -> bool:
        """Whether a request has no grammar, has tokens left to draft, and fits the draft model."""
        if sequence.grammar or sequence.num_tokens >= sequence.max_computed_tokens or sequence in self._declined:
            return False
        return self.config.is_mtp or sequence.num_tokens + self.config.max_draft_tokens <= self._max_len

    def _lag(self, sequence: Sequence) -> int:
        progress = self._progress.get(sequence)
        return sequence.num_tokens - (progress.computed if progress else 0)

    def _is_worth_catching_up(self, sequence: Sequence, batch_size: int) -> bool:
        """Whether a request has enough tokens left to repay a long pass of the draft model, and the policy has time."""
        lag = self._lag(sequence)
        if sequence not in self._progress:
            lag -= self.cache.match_prefix(sequence.chain, len(sequence.tokens) - 1).num_tokens
        # In the time of a decode step, the model prefills about half as many tokens as a step with drafts may have.
        num_steps = self.config.relative_size * lag / (self.config.max_tokens_with_drafts / 2)
        if _MIN_TOKENS_LEFT * num_steps >= sequence.max_computed_tokens - sequence.num_tokens:
            self._declined.add(sequence)
            return False
        return self.policy.can_afford(batch_size, num_steps)

    def _catch_up(self, sequence: Sequence, length: int, token_budget: int) -> int:
        """Plan a request's catching up, and a draft of this length if that reaches its end. Return the tokens spent."""
        progress, end = self._progress.get(sequence), sequence.num_tokens
        if self.config.is_mtp:
            rows = self._hidden_rows.get(sequence)
            if not rows or rows.model_lease is not sequence.lease:
                return 0
            end = min(end, rows.end + 1)  # a token's input is the hidden state of the one before it
            if not progress or progress.computed <= rows.start or end + length - progress.offset > self._max_len:
                progress = self._acquire(sequence, offset=max(rows.start + 1, end - self._max_len // 2))
        elif not progress:
            progress = self._acquire(sequence, offset=0)
        if not progress or (end := min(end, progress.computed + token_budget)) <= progress.computed:
            return 0
        length *= end == sequence.num_tokens
        num_slots = end + max(length - 1, 0) - progress.offset
        if num_slots > self._max_len or self.cache.allocate(progress.lease, 0, num_slots) < num_slots:
            self._release(sequence)
            return 0
        self._ends[sequence], sequence.draft = end, (0,) * length
        return end - progress.computed

    def _acquire(self, sequence: Sequence, offset: int) -> _Progress | None:
        """Give a request a new lease, unless the pool has no room for it beside those that are drafted for."""
        assert sequence.lease
        self._release(sequence)
        match, spare = self.cache.match_prefix(sequence.chain, len(sequence.tokens) - 1), self.config.max_draft_tokens
        running = [(each.lease, other.num_tokens + spare - each.offset) for other, each in self._progress.items()]
        if not self.cache.can_admit(match, min(sequence.num_tokens + spare - offset, self._max_len), running):
            self._declined.add(sequence)
            return None
        lease = self.cache.acquire(sequence.chain, match, sequence.num_prompt_tokens, retention=None)
        self._progress[sequence] = _Progress(sequence.lease, lease, offset, offset + match.num_tokens)
        return self._progress[sequence]

    def _release(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            self.cache.release(progress.lease, 0, 0)

    def add_to_step(self, step: Step, batch: list[tuple[Sequence, Lease]]) -> None:
        """Add the planned work to a step, for as much of each draft as the step has kept."""
        self._in_flight.append((self._proposed_at, self._length))
        if self._ends:
            step.draft_step = DraftStep([], [])
            for sequence, end in self._ends.items():
                self._add_request(step.draft_step, sequence, end)
        self._hidden_rows, row = {}, 0
        if self.config.is_mtp and self._length is not None:
            for (sequence, lease), scheduled in zip(batch, step.scheduled, strict=True):
                self._hidden_rows[sequence] = _HiddenRows(lease, row, scheduled.start, scheduled.end)
                row += scheduled.end - scheduled.start

    def _add_request(self, draft_step: DraftStep, sequence: Sequence, end: int) -> None:
        progress, req_index, rows = self._progress[sequence], sequence.req_index, self._hidden_rows.get(sequence)
        start, lease = progress.computed, progress.lease
        hidden_row = rows.first_row + start - 1 - rows.start if rows else 0
        draft_step.scheduled.append(
            DraftRequest(req_index, start, end, len(sequence.draft), progress.offset, hidden_row)
        )
        draft_step.block_table_updates.extend((req_index, index, id_) for _, index, id_ in lease.table_updates)
        lease.table_updates.clear()
        progress.computed = end
        self.cache.commit(lease, min(end, len(sequence.tokens)))  # steps run in order, so none can read it too early

    def update(self, step: Step, result: StepResult) -> None:
        """Tell the policy about the oldest step in flight, which has just ended."""
        proposed_at, length = self._in_flight.popleft()
        began, self._last_step_end = max(proposed_at, self._last_step_end), time.perf_counter()
        catch_ups = [each.end - each.start for each in step.draft_step.scheduled] if step.draft_step else []
        accepted = [(len(verify_draft(each, result.tokens[i], [])) - 1, len(each)) for i, each in result.drafts.items()]
        report = StepReport(
            seconds=self._last_step_end - began,
            batch_size=len(step.scheduled),
            draft_length=max(map(len, result.drafts.values()), default=0),
            is_decode=all(each.end - each.start - len(each.draft) == 1 for each in step.scheduled),
            is_catching_up=max(catch_ups, default=0) > self.config.max_tokens_with_drafts,
            has_draft_work=bool(length and catch_ups),
            num_accepted=sum(right for right, _ in accepted),
            num_rejected=sum(right < drafted for right, drafted in accepted),
        )
        self.policy.record(report)

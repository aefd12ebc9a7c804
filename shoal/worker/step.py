"""The interface between the scheduler and a model runner: a `Step` goes in, and a `StepResult` comes back.

Both are plain data, so a step can be sent to tensor-parallel shards, and the scheduler tested without a model.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from shoal.cache.copies import BlockCopy, TierTransfer, TokenMove
from shoal.request import Logprob, Request

T = TypeVar("T")

# Hidden states are pooled in fixed point, as multiples of 1 / POOLING_SCALE. Integer addition is associative, so an
# embedding has the same bits however its input was cut into chunks, and in whichever order a GPU adds.
POOLING_SCALE = 2**28

# One block's content, or [blocks, block_bytes]. Under tensor parallelism a block is its shards' parts, in order.
BlockBytes = npt.NDArray[np.uint8]
ReadReceiver = Callable[[int, BlockBytes], object]  # takes the id of a `BlockRead`, and its blocks


class BlockWrite(NamedTuple):
    """An order to write blocks from a peer or a store into the device pool."""

    group: int
    block_ids: list[int]
    blocks: BlockBytes


class BlockRead(NamedTuple):
    """An order to copy blocks out for a peer or a store. Whatever is launched after it may overwrite them at once."""

    id: int
    group: int
    locations: list[tuple[int, int]]  # (tier, block id)


class NewRequest(NamedTuple):
    """A request that enters the runner's request table, where row `req_index` is its own until it stops running."""

    req_index: int
    request: Request
    tokens: "array[int]"  # the prompt, and whatever it generated before a preemption or a failover
    lora_slot: int = -1  # for its adapter, which the runner copies there unless the slot has it


class EncoderInput(NamedTuple):
    """The prompt of a new request to an encoder-decoder model. The encoder runs on it unless its KV `is_cached`.

    An encoder-only model runs as the step's `scheduled` work, so it only takes the prompt's length from this.
    """

    req_index: int
    tokens: "array[int]"
    is_cached: bool


class ScheduledRequest(NamedTuple):
    """The positions, from `start` up to `end`, that a step computes for one request: a prefill chunk or a decode.

    It carries no token ids. The runner has them on the device, including one that the previous step is still sampling.
    """

    req_index: int
    start: int
    end: int
    samples: bool  # whether to sample the token at position `end`
    scored: range  # the positions whose logits give a prompt logprob
    draft: tuple[int, ...] = ()  # draft tokens for its last positions. A token is also sampled in place of each


class DraftRequest(NamedTuple):
    """The positions, from `start` up to `end`, that the draft model computes for one request before it drafts."""

    req_index: int
    start: int
    end: int
    num_draft_tokens: int
    offset: int = 0  # the position that is the draft model's position 0
    hidden_row: int = 0  # for an MTP head: the row of the last forward pass that had position `start - 1`


class DraftStep(NamedTuple):
    """The draft model's part of a step. Its drafts take the place of the placeholders in `ScheduledRequest.draft`."""

    block_table_updates: list[tuple[int, int, int]]  # (req_index, block index, block id) in its own KV cache
    scheduled: list[DraftRequest]


@dataclass(slots=True, kw_only=True)
class Step:
    """Everything that the runner does in one engine step. It executes the lists in the order of these fields."""

    writes: list[BlockWrite] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    # (cache group, req_index, block index, block id)
    block_table_updates: list[tuple[int, int, int, int]] = field(default_factory=list)
    copies: list[BlockCopy | TokenMove] = field(default_factory=list)
    transfers: list[TierTransfer] = field(default_factory=list)
    reads: list[BlockRead] = field(default_factory=list)
    draft_step: DraftStep | None = None
    encoder_inputs: list[EncoderInput] = field(default_factory=list)
    scheduled: list[ScheduledRequest] = field(default_factory=list)
    pooled: list[tuple[int, range]] = field(default_factory=list)  # (req_index, positions whose hidden states to sum)
    grammar_bitmasks: dict[int, bytes] = field(default_factory=dict)  # by req_index: a bit for each allowed token
    defers_sampling: bool = False  # a bitmask depends on the step in flight, so `Runner.sample` brings them all
    isolated: str | None = None  # the quarantined request that has this step to itself, and is to blame for a crash
    is_dummy_batch: bool = False  # nothing is scheduled, but other expert-parallel workers need this one's experts

    @property
    def is_empty(self) -> bool:
        return not (self.scheduled or self.copies or self.transfers or self.writes or self.reads)


@dataclass(slots=True)
class StepResult:
    """What a step sampled and scored. Every field is keyed by `req_index`."""

    tokens: dict[int, list[int]] = field(default_factory=dict)  # one, and one more for each draft token
    drafts: dict[int, list[int]] = field(default_factory=dict)  # the draft model's tokens
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    pooled: dict[int, npt.NDArray[np.int64]] = field(default_factory=dict)  # [hidden_size]: see POOLING_SCALE
    not_finite: set[int] = field(default_factory=set)  # the requests for which the model gave NaN or infinity


class PendingStep(Protocol):
    """A step that has been launched, and may still be running on the device."""

    def result(self) -> StepResult:
        """Wait for the step to end, and return its result."""


class Runner(Protocol):
    """Executes steps in the order in which they are launched."""

    # Set by its owner, and called on any thread as soon as a read has ended. So a peer waits for no further step.
    on_read: ReadReceiver

    def launch(self, step: Step) -> PendingStep:
        """Start a step. On a GPU this returns without waiting for the device.

        If the step `defers_sampling`, the return value is not used, and the next work to be launched is `sample`.
        """

    def sample(self, grammar_bitmasks: dict[int, bytes]) -> PendingStep:
        """Start the sampling that the last step deferred, and return that whole step."""

    def finished_transfers(self) -> list[tuple[int, bool]]:
        """Return the id and success of each tier transfer that has ended since the last call.

        Call it between steps while any read is unfinished, too. It raises if one has failed.
        """

    def run_on_shards(self, call: Callable[[Any], T]) -> list[T]:
        """Call a picklable function with each shard's `ModelRunner`, in step order, and return the results by shard.

        If it raises a `ShoalError` on any shard, that is raised here, once all shards have returned.
        """

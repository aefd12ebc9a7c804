"""What passes between the scheduler and a runner. It is all plain data."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from shoal.cache.kv_cache import Transfer
from shoal.cache.lease import BlockCopy, TokenMove
from shoal.request import Logprob, Request

BlockBytes = npt.NDArray[
    np.uint8
]  # a block, or [blocks, block_bytes]. Where a rank is sharded, a block is its shards in order


class BlockWrite(NamedTuple):
    """Blocks from outside, for these device slots."""

    group: int
    block_ids: list[int]
    blocks: BlockBytes


class BlockRead(NamedTuple):
    """Blocks that are wanted outside, each by (tier, slot). What is launched later may overwrite them at once."""

    id: int
    group: int
    locations: list[tuple[int, int]]


class NewRequest(NamedTuple):
    """A request takes a seat: the row, in the runner's tables, that is its own until it leaves."""

    req_index: int
    request: Request
    tokens: "array[int]"  # the prompt, and what it generated before a preemption


class EncoderInput(NamedTuple):
    """What the request that joins in this seat gives to an encoder."""

    req_index: int
    tokens: "array[int]"
    is_cached: bool


class ScheduledRequest(NamedTuple):
    """Positions to compute. The runner has their tokens, even those that the scheduler has not yet seen."""

    req_index: int
    start: int
    end: int
    samples: bool  # choose the token at `end`
    scored: range  # positions whose logits give a prompt logprob
    draft: tuple[int, ...] = ()  # guesses at its last tokens. A token is chosen in the place of each, as well


@dataclass(slots=True, kw_only=True)
class Step:
    """Carried out in the order of its fields."""

    writes: list[BlockWrite] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    block_table_updates: list[tuple[int, int, int, int]] = field(default_factory=list)  # (group, seat, place, slot)
    copies: list[BlockCopy | TokenMove] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    reads: list[BlockRead] = field(default_factory=list)
    encoder_inputs: list[EncoderInput] = field(default_factory=list)
    scheduled: list[ScheduledRequest] = field(default_factory=list)
    grammar_bitmasks: dict[int, bytes] = field(
        default_factory=dict
    )  # by seat: a bit for each token that may be sampled
    isolated: str | None = None  # the request that has this step to itself, and so is to blame for a crash
    is_dummy_batch: bool = False  # it has no chunks, but other ranks need this one's experts


@dataclass(slots=True)
class StepResult:
    """By seat."""

    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    not_finite: set[int] = field(default_factory=set)


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Wait for the step."""


class Runner(Protocol):
    def launch(self, step: Step) -> PendingStep: ...

    def finished_transfers(self) -> list[tuple[int, bool]]:
        """The id and success of each transfer that has ended since the last call."""

    def finished_reads(self) -> list[tuple[int, BlockBytes]]: ...

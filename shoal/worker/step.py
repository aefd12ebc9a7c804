"""What passes between the scheduler and a runner. It is all plain data."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from shoal.cache.kv_cache import Transfer
from shoal.cache.lease import PageCopy, TokenMove
from shoal.request import Logprob, Request

Bytes = npt.NDArray[np.uint8]  # a page, or [pages, page_bytes]. Where a rank is sharded, a page is its shards in order


class Write(NamedTuple):
    """Pages from outside, for these device slots."""

    group: int
    slots: list[int]
    pages: Bytes


class Read(NamedTuple):
    """Pages that are wanted outside, each by (tier, slot). What is launched later may overwrite them at once."""

    id: int
    group: int
    places: list[tuple[int, int]]


class Join(NamedTuple):
    """A request takes a seat: the row, in the runner's tables, that is its own until it leaves."""

    seat: int
    request: Request
    tokens: "array[int]"  # the prompt, and what it generated before a preemption


class Input(NamedTuple):
    """What the request that joins in this seat gives to an encoder."""

    seat: int
    tokens: "array[int]"
    is_cached: bool


class Chunk(NamedTuple):
    """Positions to compute. The runner has their tokens, even those that the scheduler has not yet seen."""

    seat: int
    start: int
    end: int
    samples: bool  # choose the token at `end`
    scored: range  # positions whose logits give a prompt logprob
    draft: tuple[int, ...] = ()  # guesses at its last tokens. A token is chosen in the place of each, as well


@dataclass(slots=True, kw_only=True)
class Step:
    """Carried out in the order of its fields."""

    writes: list[Write] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    pages: list[tuple[int, int, int, int]] = field(default_factory=list)  # (group, seat, place, slot)
    copies: list[PageCopy | TokenMove] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)  # by seat: a bit for each token that may be sampled
    alone: str | None = None  # the request that has this step to itself, and so is to blame for a crash
    stands_by: bool = False  # it has no chunks, but other ranks need this one's experts


@dataclass(slots=True)
class StepResult:
    """By seat."""

    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    not_finite: set[int] = field(default_factory=set)


class Pending(Protocol):
    def result(self) -> StepResult:
        """Wait for the step."""


class Runner(Protocol):
    def launch(self, step: Step) -> Pending: ...

    def finished_transfers(self) -> list[tuple[int, bool]]:
        """The id and success of each transfer that has ended since the last call."""

    def finished_reads(self) -> list[tuple[int, Bytes]]: ...

"""What the processes say to each other. Batches cross Ray as msgpack: a call costs far more than a byte."""

import asyncio
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

from shoal.cache.events import EventBatch
from shoal.cache.specs import CacheSpec, CrossAttention
from shoal.request import Output, Request

T = TypeVar("T")

encode = msgspec.msgpack.encode


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


def decode(data: bytes, kind: type[T]) -> T:
    decoded: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    return decoded


Command = Request | str  # start a request, or abort the one with this id

# The door acknowledges outputs so many at a time. Once it is twice that behind, a worker holds them back.
ACKNOWLEDGED_OUTPUTS = 1024


def merged(outputs: list[Output]) -> list[Output]:
    """One for each request, and then its error. Most of what the door spends is for each output, not each token."""
    firsts: dict[tuple[str, bool], Output] = {}
    for output in outputs:
        if (first := firsts.setdefault((output.request_id, bool(output.error)), output)) is not output:
            first.tokens += output.tokens
            first.logprobs += output.logprobs
            first.finish_reason = output.finish_reason
    return list(firsts.values())


@dataclass(slots=True)
class Route:
    """What the controller needs in order to choose a request's worker."""

    id: str
    tokens: list[int]
    salt: str | None
    has_kv_source: bool = False  # it has left a worker from which it will pull its blocks

    @classmethod
    def of(cls, attempt: str, request: Request, has_encoder: bool, has_kv_source: bool) -> "Route":
        tokens = request.prompt if has_encoder else request.prompt + request.generated
        return cls(attempt, tokens, request.params.cache_salt, has_kv_source)


Choice = tuple[int, int | None]  # a request's rank, and another whose blocks are worth pulling


@dataclass(frozen=True)
class Heartbeat:
    """How a worker's stepping thread is getting on."""

    turns: int | None  # it turns over even when idle, unless it is a shard that follows another
    busy_seconds: float  # of processor time, which shows that a long step is still being computed
    alone: str | None


@dataclass(slots=True)
class Report:
    """Worker to controller. The events go with the progress, so that a booking ends as its blocks appear."""

    events: EventBatch
    prefilled: list[tuple[str, int]] = field(default_factory=list)  # (request, its cached tokens)
    ended: list[str] = field(default_factory=list)
    age_seconds: float = 0.0  # of the oldest thing in it
    pull_cost: float | None = None  # the time to pull a token, over the time to compute it


@dataclass(slots=True)
class Gathered:
    """One rank's events, as the controller took them in."""

    batch: int  # the number of the gather
    rank: int
    epoch: int
    events: EventBatch


@dataclass(slots=True)
class EventPage:
    entries: list[Gathered]
    cursor: int  # to ask with next
    skipped: bool  # the reader is new, or fell behind what is kept
    batch: int = 0  # the number of the latest gather


@dataclass(frozen=True)
class NodeInfo:
    id: str
    address: str
    cores: int
    free_memory: int


@dataclass(frozen=True)
class WorkerInfo:
    weights: bytes
    namespace: bytes
    kinds: list[CacheSpec]  # of its cache's groups
    kernels: str
    exact: bool
    max_model_len: int
    max_num_seqs: int
    vocabulary: int
    eos_ids: list[int]
    plan: str
    crash_record: str
    status: dict[str, Any]

    @property
    def has_encoder(self) -> bool:
        return CrossAttention() in self.kinds


class Mailbox(Generic[T]):
    """What is put in while the last batch is being sent becomes the next batch. One event loop only."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._filled = asyncio.Event()

    def put(self, *items: T) -> None:
        self._items += items
        self._filled.set()

    async def take(self) -> list[T]:
        await self._filled.wait()
        self._filled.clear()
        items, self._items = self._items, []
        return items

"""The messages between the front end, the controller and the workers.

A batch of them is sent as one msgpack string, because a call costs far more than a byte.
"""

import asyncio
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from shoal._fields import Default
from shoal.cache.events import EventBatch
from shoal.cache.specs import CacheSpec, CrossAttention
from shoal.config import EngineConfig
from shoal.request import EvictionHint, LoraRef, Output, Request
from shoal.worker.transfer.store_log import StoreUpdate

T = TypeVar("T")


def _plain_number(value: Any) -> Any:
    if not isinstance(value, Default):
        raise NotImplementedError(f"a message cannot hold a {type(value).__name__}")
    return value + 0  # type: ignore[operator]


encode = partial(msgspec.msgpack.encode, enc_hook=_plain_number)


@cache
def _decoder(message_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(message_type)


def decode(data: bytes | bytearray, message_type: type[T]) -> T:
    """The inverse of `encode`. The type is not in the data, so the caller names it."""
    decoded: T = _decoder(message_type).decode(data)  # type: ignore[arg-type]
    return decoded


Command = Request | str  # front end to worker: start this request, or abort the one with this id


def merge_outputs(outputs: list[Output]) -> list[Output]:
    """Merge each request's outputs into its first one, in place. An error stays a separate output, after the tokens.

    Most of the front end's cost is per output, not per token.
    """
    firsts: dict[tuple[str, bool, str], Output] = {}
    for output in outputs:
        key = output.request_id, bool(output.error), output.weight_version
        if (first := firsts.setdefault(key, output)) is not output:
            first.tokens += output.tokens
            first.logprobs += output.logprobs
            first.finish_reason = output.finish_reason
    return list(firsts.values())


@dataclass(slots=True)
class RoutingRequest:
    """Front end to controller: the parts of a request that decide which worker should run it."""

    id: str  # the attempt id
    tokens: bytes  # of array("i"): the tokens whose blocks a worker may have cached
    salt: str | None
    has_kv_source: bool = False  # the request is leaving a live worker, and will pull its blocks from there
    lora: LoraRef | None = None
    deployment: int = 0  # the number of the deployment whose workers may run it


@dataclass(frozen=True)
class RoutedDeployment:
    """Supervisor to controller: one deployment's ready workers, and what its router must know of them."""

    number: int
    config: EngineConfig
    workers: list[tuple[int, int, bool, Any]]  # each as (rank, epoch, prefill-only, actor)
    namespace: bytes
    specs: list[CacheSpec]
    reuses_blocks: bool = True  # False for a model that has no prefix cache, whatever the settings say


# Controller to front end: (the rank to run a request on, the rank to pull its prefix from, a hint for eviction).
RoutingDecision = tuple[int, int | None, EvictionHint | None]


@dataclass(frozen=True)
class Heartbeat:
    """Shard to supervisor: the progress of the shard's engine thread."""

    iterations: int | None  # iterations of the engine loop, which also runs when idle; None on a follower shard
    cpu_seconds: float  # the thread's CPU time, which tells a long step from a hung one; on a GPU, a `HostWorkClock`
    isolated_id: str | None  # the id of the request that is isolated in the current step, if any
    max_gpu_seconds: float | None = None  # that the steps in flight may take on a healthy GPU; None on a CPU


@dataclass(frozen=True)
class Failure:
    """Why a worker group stopped, and whether a request may have caused it."""

    reason: str
    crashed: bool = False  # it failed by itself, and was not killed or cut off; only then can a request be the cause
    isolated_id: str | None = None  # the id of the request that was isolated in the fatal step, if any
    gpu_hung: bool = False  # a crash whose likeliest cause is the hardware, unless it happens to a request twice
    froze: bool = False  # it stopped answering, which counts as a crash only if it happens to a request twice


class Measurements(NamedTuple):
    """Worker to controller: how fast it computes KV, and how fast it has pulled KV since its previous report."""

    prefill_tokens_per_second: float = 0.0  # 0 before its first prefill
    kv_bytes_per_token: float = 0.0
    pulled: tuple[int, float] = (0, 0.0)  # the bytes, and the seconds that they took


@dataclass(slots=True)
class Report:
    """Worker to controller: the KV events and the requests' progress since the previous report.

    They share a message so that the router drops a request's pending blocks just as the real ones are indexed.
    """

    events: EventBatch
    prefilled: list[tuple[str, int]] = field(default_factory=list)  # (request id, its cached tokens)
    ended: list[str] = field(default_factory=list)  # the ids of finished and aborted requests
    age_seconds: float = 0.0  # how long the oldest item in the report has waited
    measured: Measurements = field(default_factory=Measurements)
    loras: list[bytes] = field(default_factory=list)  # the keys of the adapters in its slots
    store: StoreUpdate | None = None


@dataclass(slots=True)
class GatheredEvents:
    """The KV events that the controller took from one worker in one gather period."""

    batch: int  # the number of the gather
    rank: int
    epoch: int  # the worker's
    events: EventBatch


@dataclass(slots=True)
class EventSlice:
    """Controller to event reader: the entries of the event buffer that follow the reader's cursor."""

    entries: list[GatheredEvents]
    cursor: int  # to pass to the next read
    skipped: bool  # entries were missed: the reader is new, or fell behind the oldest entry that is kept
    batch: int = 0  # the number of the latest gather


@dataclass(frozen=True)
class NodeInfo:
    """Shard to supervisor: the Ray node on which the shard was placed."""

    id: str
    address: str
    cores: int
    free_memory: int  # bytes of host memory


@dataclass(frozen=True)
class WorkerInfo:
    """Shard to supervisor: the model that the shard has loaded, and its limits."""

    weights: bytes  # a hash of the checkpoint
    namespace: bytes  # the root of its block hashes; workers can share blocks only if theirs are equal
    cache_specs: list[CacheSpec]  # one for each cache group
    kernels: str  # the name of the kernel backend
    exact: bool
    max_model_len: int  # the longest request that it holds
    promised_model_len: int  # the longest that a replacement can be relied on to hold
    margin_warning: str | None  # why a replacement may not start at all
    max_num_seqs: int
    vocab_size: int  # the vocabulary's size
    eos_ids: list[int]
    plan: str  # the memory plan, as text for the log
    crash_record_path: str  # the path of its crash record, on its own node
    status: dict[str, Any]  # its status just after loading
    is_encoder_only: bool = False  # it caches no blocks
    has_logits: bool = True  # False for an embedding model without an LM head, which cannot generate
    hidden_size: int = 0  # the length of its embeddings
    checkpoint_dtypes: dict[str, str] = field(default_factory=dict)  # by tensor name, if weights may be updated

    @property
    def has_encoder(self) -> bool:
        return CrossAttention() in self.cache_specs


class Mailbox(Generic[T]):
    """A queue that is read in batches: `take` waits for a `put`, and returns all items. For one event loop only."""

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

"""The workload of `shoal bench`: which requests to send, and when."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from shoal.bench.config import BenchConfig
from shoal.cluster.simulation.trace import TOKENS_PER_HASH, TracedRequest
from shoal.errors import ConfigError

_DEFAULT_PROMPTS = 64
_DEFAULT_CONCURRENCY = 8
_LOWEST_TOKEN_ID = 32  # many vocabularies begin with their special tokens


@dataclass(frozen=True, slots=True)
class BenchRequest:
    """One request to send. Its prompt is kept as numbered segments, so that a long trace takes little memory."""

    # (segment id, length) pairs. An id always stands for the same tokens, after the same earlier segments.
    segments: tuple[tuple[int, int], ...]
    output_len: int

    @property
    def prompt_len(self) -> int:
        return sum(length for _, length in self.segments)

    def prompt(self, seed: int, vocab_size: int) -> list[int]:
        """The prompt's token ids: pseudo-random, and determined by the seed and the segments."""
        # SHAKE's output is extendable, so a segment that is cut short is a prefix of the whole one.
        noise = b"".join(
            hashlib.shake_128(b"%d:%d" % (seed, segment_id)).digest(4 * size) for segment_id, size in self.segments
        )
        tokens: list[int] = (np.frombuffer(noise, "<u4") % (vocab_size - _LOWEST_TOKEN_ID) + _LOWEST_TOKEN_ID).tolist()
        return tokens


@dataclass(frozen=True, slots=True)
class Conversation:
    """A series of requests from one simulated client."""

    requests: list[BenchRequest]  # each is sent when the one before has ended
    start: float | None = None  # seconds into the run; None is as soon as the concurrency limit allows


@dataclass(frozen=True)
class Workload:
    """All the requests of a run."""

    conversations: list[Conversation]  # in order of their starts
    concurrency: int | None  # the most conversations in flight; None is no limit
    too_long: int  # requests of the trace that were left out, as longer than max_model_len

    @property
    def num_requests(self) -> int:
        return sum(len(conversation.requests) for conversation in self.conversations)


def warm_up_request(number: int) -> BenchRequest:
    """A short request that shares no prefix with any workload."""
    return BenchRequest(((-1 - number, 8),), 2)


def shared_tokens(requests: Iterable[BenchRequest]) -> int:
    """The prompt tokens that an unbounded prefix cache would hit, if these requests ran in order."""
    longest: dict[int, int] = {}
    total = 0
    for request in requests:
        shared = 0
        for segment_id, length in request.segments:
            shared += min(length, longest.get(segment_id, 0))
            longest[segment_id] = max(length, longest.get(segment_id, 0))
        total += min(shared, request.prompt_len - 1)  # the last token is always computed
    return total


def _shared_prefix_conversations(config: BenchConfig, rng: random.Random) -> list[Conversation]:
    def varied(length: int) -> int:
        return max(1, round(length * (1 + rng.uniform(-1, 1) * config.length_spread)))

    total, segment_ids = config.num_prompts or _DEFAULT_PROMPTS, count(config.num_prefixes)
    first_turns = range(0, total, config.turns)
    # Each prefix is used equally often, in a random order: a cyclic one would favour a round-robin router.
    prefixes = [number % config.num_prefixes for number in range(len(first_turns))]
    rng.shuffle(prefixes)
    conversations = []
    for first, prefix in zip(first_turns, prefixes, strict=True):
        segments, requests = [(prefix, config.prefix_len)], []
        for _ in range(min(config.turns, total - first)):
            segments.append((next(segment_ids), varied(config.suffix_len)))
            requests.append(BenchRequest(tuple(segments), varied(config.output_len)))
        conversations.append(Conversation(requests))
    return conversations


def _trace_conversations(config: BenchConfig, trace: list[TracedRequest]) -> Iterator[Conversation]:
    segment_ids: dict[tuple[int | None, int], int] = {}  # by (previous segment id, hash id)
    size = TOKENS_PER_HASH // config.shrink
    for traced in trace[: config.num_prompts]:
        length, segment_id, segments = -(-traced.input_length // config.shrink), None, []
        for position, hash_id in enumerate(traced.hash_ids):
            segment_id = segment_ids.setdefault((segment_id, hash_id), len(segment_ids))
            segments.append((segment_id, min(size, length - position * size)))
        request = BenchRequest(tuple(segments), max(1, -(-traced.output_length // config.shrink)))
        yield Conversation([request], (traced.timestamp - trace[0].timestamp) / 1000 / (config.speedup or 1))


def _context_needed(conversation: Conversation) -> int:
    """The most prompt and output tokens in any of the conversation's requests."""
    return max(request.prompt_len + request.output_len for request in conversation.requests)


def make_workload(
    config: BenchConfig, trace: list[TracedRequest] | None, seed: int, max_model_len: int | None
) -> Workload:
    """Build the workload from the trace, or from synthetic shared prefixes if there is none.

    Conversations start at Poisson times with --request-rate. Otherwise a trace keeps its own times, unless
    --max-concurrency is given without --speedup. In all other cases they start as the concurrency limit allows.
    """
    rng = random.Random(seed)
    candidates = list(_trace_conversations(config, trace)) if trace else _shared_prefix_conversations(config, rng)
    conversations = [each for each in candidates if max_model_len is None or _context_needed(each) <= max_model_len]
    if not trace and len(conversations) < len(candidates):
        raise ConfigError(
            f"the longest prompt and its output have {max(map(_context_needed, candidates))} tokens, but the server "
            f"allows {max_model_len}: lower --prefix-len, --suffix-len, --output-len or --turns"
        )
    if not conversations:
        raise ConfigError(
            f"the trace's shortest request has {min(map(_context_needed, candidates))} tokens, but the server allows "
            f"{max_model_len}: raise --shrink"
        )

    concurrency = config.max_concurrency
    if config.request_rate:
        start = 0.0
        for index, conversation in enumerate(conversations):
            conversations[index] = replace(conversation, start=start)
            start += rng.expovariate(config.request_rate / config.turns)
    elif not trace or (concurrency and not config.speedup):
        concurrency = concurrency or _DEFAULT_CONCURRENCY
        conversations = [replace(conversation, start=None) for conversation in conversations]
    return Workload(conversations, concurrency, len(candidates) - len(conversations))

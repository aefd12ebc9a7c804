"""What to send, and when. A prompt is kept as numbered segments until it is sent, so a long trace takes little room."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from shoal.bench.config import BenchConfig
from shoal.cluster.simulation.trace import TOKENS_PER_HASH, TracedRequest
from shoal.errors import ConfigError

_DEFAULT_PROMPTS = 64
_DEFAULT_CONCURRENCY = 8
_LOWEST_ID = 32  # many vocabularies begin with their special tokens


@dataclass(frozen=True, slots=True)
class Job:
    # Each is a number and a length. A number always stands for the same tokens, after the same segments.
    segments: tuple[tuple[int, int], ...]
    output_len: int

    @property
    def prompt_len(self) -> int:
        return sum(length for _, length in self.segments)

    def prompt(self, seed: int, vocab_size: int) -> list[int]:
        """An extendable hash, so a segment that is cut short begins as the whole one does."""
        noise = b"".join(hashlib.shake_128(b"%d:%d" % (seed, name)).digest(4 * size) for name, size in self.segments)
        tokens: list[int] = (np.frombuffer(noise, "<u4") % (vocab_size - _LOWEST_ID) + _LOWEST_ID).tolist()
        return tokens


@dataclass(slots=True)
class Conversation:
    jobs: list[Job]  # each is sent when the one before has ended
    start: float | None = None  # seconds into the run; None is whenever there is room


@dataclass(frozen=True)
class Workload:
    conversations: list[Conversation]  # in order of their starts
    concurrency: int | None
    too_long: int  # requests of the trace that were left out

    @property
    def size(self) -> int:
        return sum(len(conversation.jobs) for conversation in self.conversations)


def warm_up_job(number: int) -> Job:
    """It shares nothing with any workload."""
    return Job(((-1 - number, 8),), 2)


def shared_tokens(jobs: Iterable[Job]) -> int:
    """Prompt tokens that an earlier job had too: what a cache without limits would find."""
    longest: dict[int, int] = {}
    total = 0
    for job in jobs:
        shared = 0
        for name, length in job.segments:
            shared += min(length, longest.get(name, 0))
            longest[name] = max(length, longest.get(name, 0))
        total += min(shared, job.prompt_len - 1)  # the last token is always computed
    return total


def _shared_prefixes(config: BenchConfig, rng: random.Random) -> list[Conversation]:
    def varied(length: int) -> int:
        return max(1, round(length * (1 + rng.uniform(-1, 1) * config.length_spread)))

    total, names = config.num_prompts or _DEFAULT_PROMPTS, count(config.num_prefixes)
    firsts = range(0, total, config.turns)
    # Equal shares in a random order. In turn, they would flatter a round-robin router.
    prefixes = [number % config.num_prefixes for number in range(len(firsts))]
    rng.shuffle(prefixes)
    conversations = []
    for first, prefix in zip(firsts, prefixes, strict=True):
        segments, jobs = [(prefix, config.prefix_len)], []
        for _ in range(min(config.turns, total - first)):
            segments.append((next(names), varied(config.suffix_len)))
            jobs.append(Job(tuple(segments), varied(config.output_len)))
        conversations.append(Conversation(jobs))
    return conversations


def _traced(config: BenchConfig, trace: list[TracedRequest]) -> Iterator[Conversation]:
    names: dict[tuple[int | None, int], int] = {}  # an id means the same tokens only after the same ids
    size = TOKENS_PER_HASH // config.shrink
    for request in trace[: config.num_prompts]:
        length, name, segments = -(-request.input_length // config.shrink), None, []
        for position, hash_id in enumerate(request.hash_ids):
            name = names.setdefault((name, hash_id), len(names))
            segments.append((name, min(size, length - position * size)))
        job = Job(tuple(segments), max(1, -(-request.output_length // config.shrink)))
        yield Conversation([job], (request.timestamp - trace[0].timestamp) / 1000 / (config.speedup or 1))


def _needs(conversation: Conversation) -> int:
    return max(job.prompt_len + job.output_len for job in conversation.jobs)


def make_workload(
    config: BenchConfig, trace: list[TracedRequest] | None, seed: int, max_model_len: int | None
) -> Workload:
    rng = random.Random(seed)
    wanted = list(_traced(config, trace)) if trace else _shared_prefixes(config, rng)
    conversations = [each for each in wanted if max_model_len is None or _needs(each) <= max_model_len]
    if not trace and len(conversations) < len(wanted):
        raise ConfigError(
            f"the longest prompt and its answer have {max(map(_needs, wanted))} tokens, but the server allows "
            f"{max_model_len}: lower --prefix-len, --suffix-len, --output-len or --turns"
        )
    if not conversations:
        raise ConfigError(
            f"the trace's shortest request has {min(map(_needs, wanted))} tokens, but the server allows "
            f"{max_model_len}: raise --shrink"
        )

    concurrency = config.max_concurrency
    if config.request_rate:
        start = 0.0
        for conversation in conversations:
            conversation.start = start
            start += rng.expovariate(config.request_rate / config.turns)
    elif not trace or (concurrency and not config.speedup):
        concurrency = concurrency or _DEFAULT_CONCURRENCY
        for conversation in conversations:
            conversation.start = None
    return Workload(conversations, concurrency, len(wanted) - len(conversations))

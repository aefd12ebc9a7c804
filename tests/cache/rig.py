"""The real scheduler, cache and loop on the fake runner and a fake clock, audited at every turn."""

from array import array
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace

from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import GroupPlan, KvCache
from shoal.cache.specs import CrossAttention, FullAttention
from shoal.config import KvCacheConfig
from shoal.request import KvCacheRetention, Request, SamplingParams, TokenRange
from shoal.worker.core import EngineCore
from shoal.worker.scheduling.scheduler import Scheduler
from shoal.worker.transfer.kv_transfer import KvTransfer
from tests.cache.audit import audit_contents, audit_slots
from tests.cache.fake_runner import DECODER_START, NAMESPACE, FakeRunner, prompt_scores, undisturbed

WINDOW = 16_384


def span(start, count):
    return list(range(start, start + count))


def keep(priority, duration_ms=None):
    """Request parameters that give the whole prompt a retention priority."""
    whole = TokenRange(priority=priority, duration_ms=duration_ms)
    return {"kv_cache_retention": KvCacheRetention(token_range_retention_configs=(whole,))}


@dataclass
class Answer:
    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached: int | None = None
    moved: int = 0
    finish_reason: str | None = None
    turns: list[int] = field(default_factory=list)  # at which each output came


class Threads(Executor):
    """Its jobs run between turns, when `is_due` says so."""

    def __init__(self):
        self.is_due = lambda: True
        self._jobs = []

    def submit(self, function, *arguments):
        self._jobs.append((Future(), function, arguments))
        return self._jobs[-1][0]

    def run(self):
        for job in [job for job in self._jobs if self.is_due()]:
            self._jobs = [other for other in self._jobs if other is not job]
            if job[0].set_running_or_notify_cancel():
                job[0].set_result(job[1](*job[2]))


class Rig:
    def __init__(self, slots=16, host=0, *, size=4, seats=8, budget=64, depth=1, plans=None, store=None, **config):
        self.now = 0.0
        self.turns = 0
        self.open = {}
        self.budget = budget
        plans = plans or [GroupPlan(FullAttention(WINDOW), slots, host)]
        self.has_encoder = any(plan.spec == CrossAttention() for plan in plans)
        self.cache = KvCache(KvCacheConfig(tokens_per_block=size, **config), plans, lambda: self.now)
        self.threads, self.holder = Threads(), None
        self.kv_transfer = KvTransfer(self.cache, [8 * size] * len(plans), store, self.threads)
        self.kv_transfer.clock = lambda: self.now
        self.scheduler = Scheduler(
            self.cache, self.kv_transfer, NAMESPACE, seats, budget, None, DECODER_START if self.has_encoder else None
        )
        self.runner = FakeRunner(plans, size)
        self.loop = EngineCore(self.scheduler, self.runner, depth)
        self._submitted = 0

    def add(self, prompt, max_tokens=1, stop_ids=(), seed=0, **params):
        self._submitted += 1
        request = Request(str(self._submitted), prompt, SamplingParams(**params), max_tokens, list(stop_ids), seed)
        request.kv_source = self.holder
        self.scheduler.add(request)
        self.open[request.id] = Answer(request)
        return self.open[request.id]

    def abort(self, answer):
        assert self.scheduler.abort(answer.request.id)
        del self.open[answer.request.id]

    def resume(self, answer):
        """Submit it again, under the same id, with the tokens that it has."""
        answer.request = replace(answer.request, generated=answer.tokens[:])
        answer.cached = answer.finish_reason = None
        self.open[answer.request.id] = answer
        self.scheduler.add(answer.request)

    def turn(self, count=1):
        for _ in range(count):
            self.turns += 1
            self.threads.run()
            launched = len(self.runner.steps)
            for output in self.loop.step():
                self._receive(output)
            for step in self.runner.steps[launched:]:
                assert sum(chunk.end - chunk.start for chunk in step.scheduled) <= self.budget
            audit_slots(self.scheduler)
            is_copying = self.cache.transferring or self.kv_transfer.busy
            assert not self.loop.stalled or self.loop.idle or is_copying, "nothing can wake it"

    def _receive(self, output):
        answer = self.open[output.request_id]
        request = answer.request
        assert output.offset == len(answer.tokens) and (output.tokens or output.finish_reason)
        assert answer.cached in (None, output.cached_tokens)
        assert output.cached_tokens <= len(request.prompt) - (not request.generated and not self.has_encoder)
        if not output.offset:
            answer.moved = output.moved_tokens
            assert self.runner.approximate[request.id] == bool(answer.moved)
        answer.tokens += output.tokens
        answer.logprobs += output.logprobs
        answer.prompt_logprobs += output.prompt_logprobs
        answer.cached, answer.finish_reason = output.cached_tokens, output.finish_reason
        answer.turns.append(self.turns)
        if output.finish_reason:
            tokens, logprobs, reason = undisturbed(request, self.has_encoder)
            assert (answer.tokens, answer.finish_reason) == (tokens, reason)
            assert answer.logprobs == ([] if request.params.logprobs is None else logprobs)
            assert answer.prompt_logprobs == ([] if request.params.prompt_logprobs is None else prompt_scores(request))
            del self.open[request.id]

    def drain(self, limit=5000):
        """Run until idle. By then every request has had its undisturbed answer, and no block is held."""
        for _ in range(limit):
            self.turn()
            if self.loop.idle:
                break
        assert self.loop.idle, "livelock"
        assert not self.open and self.stat("used_num_blocks") == 0
        audit_contents(self.cache, self.runner)

    def run(self, prompt, max_tokens=1, **params):
        answer = self.add(prompt, max_tokens, **params)
        self.drain()
        return answer

    def stat(self, name):
        return self.cache.stats()[name]

    def blocks(self, tokens, salt=None):
        """The full blocks of this sequence that are published. Looking is no use of them."""
        keys = HashChain(NAMESPACE, salt, array("i", tokens), self.cache.config.tokens_per_block).hashes()
        index = self.cache.groups[0].index.blocks
        return [index[key] for key in keys if key in index]

    def tiers(self, tokens):
        """Such as "DDH": two blocks on the device, and a third on the host alone."""
        return "".join("D" if block.on_device else "H" for block in self.blocks(tokens))

    def priorities(self, tokens):
        return [block.priority for block in self.blocks(tokens)]

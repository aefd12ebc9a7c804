"""The real scheduler, cache and engine core on the fake runner and a fake clock, audited after every step."""

from array import array
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from shoal.cache.group import GroupPlan
from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.specs import CrossAttention, FullAttention
from shoal.config import KvCacheConfig
from shoal.request import KvCacheRetention, Request, SamplingParams, TokenRange
from shoal.worker.core import EngineCore
from shoal.worker.scheduling.scheduler import Scheduler, SchedulerConfig
from shoal.worker.transfer.kv_transfer import KvTransfer
from shoal.worker.transfer.store import Store
from tests.cache.audit import audit_block_ids, audit_contents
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
    steps: list[int] = field(default_factory=list)  # at which each output came


class Threads(Executor):
    """Its jobs run between steps, when `is_due` says so."""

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
    """`blocks` and `host` are the pools' sizes, `size` is a block's tokens, and `budget` a step's."""

    def __init__(
        self,
        blocks=16,
        host=0,
        *,
        size=4,
        max_num_seqs=8,
        budget=64,
        steps_in_flight=1,
        plans=None,
        drafts=0,
        connector=None,
        connect_peer=None,
        new_threads=None,
        **config,
    ):
        self.now = 0.0
        self.steps = 0
        self.open = {}
        self.isolations = []
        self.budget = budget
        plans = plans or [GroupPlan(FullAttention(WINDOW), blocks, host)]
        self.has_encoder = any(plan.spec == CrossAttention() for plan in plans)
        self.threads, self.kv_source, self.eviction_hint = Threads(), None, None
        config = KvCacheConfig(tokens_per_block=size, **config)
        self.cache = KvCache(config, plans, lambda: self.now, exports_blocks=bool(connector or connect_peer))
        # Entries are read in this thread, so that a seed decides everything.
        store = connector and Store(connector, b"", writer=self.threads, readers=SimpleNamespace(map=map))
        self.kv_transfer = KvTransfer(
            self.cache,
            [8 * size] * len(plans),
            new_threads or (lambda: self.threads),
            store=store,
            connect_peer=connect_peer,
            clock=lambda: self.now,
        )
        limits = SchedulerConfig(
            namespace=NAMESPACE,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=budget,
            num_speculative_tokens=drafts,
            max_tokens_with_drafts=min(16, budget),
            decoder_start_token_id=DECODER_START if self.has_encoder else None,
        )
        self.scheduler = Scheduler(limits, self.cache, self.kv_transfer)
        self.runner = FakeRunner(plans, size)
        self.core = EngineCore(self.scheduler, self.runner, steps_in_flight, on_isolated=self.isolations.append)
        self._submitted = 0

    def add(self, prompt, max_tokens=1, stop_ids=(), seed=0, **params):
        self._submitted += 1
        request = Request(str(self._submitted), prompt, SamplingParams(**params), max_tokens, list(stop_ids), seed)
        request.kv_source, request.eviction_hint = self.kv_source, self.eviction_hint
        self.core.add(request)
        self.open[request.id] = Answer(request)
        return self.open[request.id]

    def abort(self, answer):
        assert self.core.abort(answer.request.id)
        del self.open[answer.request.id]

    def resume(self, answer):
        """Submit it again, under the same id, with the tokens that it has."""
        answer.request = replace(answer.request, generated=answer.tokens[:])
        answer.cached = answer.finish_reason = None
        self.open[answer.request.id] = answer
        self.core.add(answer.request)

    def step(self, count=1):
        for _ in range(count):
            self.steps += 1
            self.threads.run()
            launched = len(self.runner.steps)
            for output in self.core.step():
                self._receive(output)
            for step in self.runner.steps[launched:]:
                assert sum(chunk.end - chunk.start for chunk in step.scheduled) <= self.budget
            audit_block_ids(self.scheduler)
            is_copying = self.cache.is_transferring or self.kv_transfer.is_busy
            assert not self.core.is_stalled or self.core.is_idle or is_copying, "nothing can wake it"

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
        answer.steps.append(self.steps)
        if output.finish_reason:
            tokens, logprobs, reason = undisturbed(request, self.has_encoder)
            assert (answer.tokens, answer.finish_reason) == (tokens, reason)
            assert answer.logprobs == ([] if request.params.logprobs is None else logprobs)
            assert answer.prompt_logprobs == ([] if request.params.prompt_logprobs is None else prompt_scores(request))
            del self.open[request.id]

    def drain(self, limit=5000):
        """Run until idle. By then every request has had its undisturbed answer, and no block is held."""
        for _ in range(limit):
            self.step()
            if self.core.is_idle:
                break
        assert self.core.is_idle, "livelock"
        assert not self.open and self.stat("used_num_blocks") == 0
        audit_contents(self.cache, self.runner)

    def run(self, prompt, max_tokens=1, **params):
        answer = self.add(prompt, max_tokens, **params)
        self.drain()
        return answer

    def stat(self, name):
        return self.cache.stats()[name]

    def blocks(self, tokens, salt=None):
        """The full blocks of this sequence that are committed. Looking is no use of them."""
        keys = HashChain(NAMESPACE, salt, array("i", tokens), self.cache.config.tokens_per_block).hashes()
        index = self.cache.groups[0].tree.blocks
        return [index[key] for key in keys if key in index]

    def tiers(self, tokens):
        """Such as "DDH": two blocks on the device, and a third on the host alone."""
        return "".join("D" if block.on_device else "H" for block in self.blocks(tokens))

    def priorities(self, tokens):
        return [block.priority for block in self.blocks(tokens)]

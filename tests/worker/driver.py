"""Runs a worker in this process, without Ray."""

import random
from dataclasses import dataclass, field
from itertools import count

import torch

from shoal.config import EngineConfig
from shoal.kernels.device import GpuRuntime
from shoal.request import Request, SamplingParams
from shoal.worker.build import NO_HOOKS, build_worker
from shoal.worker.distributed.groups import NO_GROUPS
from shoal.worker.loading.checkpoint import Checkpoint

_ids = count()


def random_tokens(length, seed=0, vocabulary=256):
    return random.Random(seed).choices(range(vocabulary), k=length)


def request(prompt, max_tokens=8, *, stop_ids=(), **params):
    params = SamplingParams(**{"temperature": 0, "logprobs": 3} | params)
    return Request(str(next(_ids)), list(prompt), params, max_tokens, list(stop_ids), params.seed or 0)


@dataclass
class Answer:
    """Two are equal when their tokens are, and their logprobs bit for bit."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    cached_tokens: int = field(default=0, compare=False)
    embedding: bytes = b""

    def add(self, output):
        self.tokens += output.tokens
        self.logprobs += output.logprobs
        self.embedding += output.embedding
        self.prompt_logprobs += output.prompt_logprobs
        self.finish_reason, self.cached_tokens = output.finish_reason, output.cached_tokens


class Driver:
    """A worker on the CPU. If its `ops` have a GPU's runtime, it gets a GPU's limits and memory plan."""

    def __init__(self, model, *, ops=None, threads=2, groups=NO_GROUPS, hooks=NO_HOOKS, **settings):
        config = EngineConfig.from_dict({"model": str(model), "kv_max_tokens": 8192} | settings)
        device = torch.device("cuda" if ops and isinstance(ops.runtime, GpuRuntime) else "cpu")
        checkpoint = Checkpoint.pin(config.model, None)
        self.worker = build_worker(config, checkpoint, device, threads, ops=ops, groups=groups, hooks=hooks)
        self.core = self.worker.core
        self.scheduler = self.core.scheduler

    @property
    def stats(self):
        return self.scheduler.cache.stats()

    def run(self, *requests, later=None):
        """`later` is a number of steps, and a request that arrives after them."""
        answers = {each.id: Answer() for each in requests}
        for each in requests:
            self.core.add(each)
        while not self.core.is_idle:
            if later and self.core.num_steps == later[0]:
                answers[later[1].id] = Answer()
                self.core.add(later[1])
            for output in self.core.step():
                answers[output.request_id].add(output)
        assert self.stats["used_num_blocks"] == 0
        return list(answers.values())

    def ask(self, prompt, max_tokens=8, **params):
        return self.run(request(prompt, max_tokens, **params))[0]

"""Seeded random workloads against the real scheduler, cache and engine core.

For a wider search: python -m tests.cache.test_property FIRST_SEED COUNT
"""

import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from shoal.cache.group import GroupPlan
from shoal.cache.specs import CrossAttention, FullAttention, Recurrent, SlidingWindow
from shoal.request import DEFAULT_RETENTION, EvictionHint, KvCacheRetention, TokenRange
from tests.cache.audit import SALTS, Mirror
from tests.cache.fake_runner import VOCABULARY, undisturbed
from tests.cache.rig import WINDOW, Rig

EVENTS = (
    *("hit", "partial hit", "block copy", "take-over", "preemption", "eviction", "offload", "onboard"),
    *("failed copy", "slow copy", "lost batch", "overflow", "gap and snapshot", "expiry", "abort", "resume"),
    *("resume with tokens", "stop", "no tokens", "prompt logprobs", "whole pool", "draft accepted", "draft rejected"),
)
# Each is the kinds of layer in a model, and the events that are their own.
MODELS = {
    "full": ((), ()),
    "windows": (("window",), ("hit past the window",)),
    "mixed": (
        ("window", "state"),
        ("hit past the window", "snapshot hit", "snapshot from the host", "snapshot missed"),
    ),
    "all kinds": (("window", "state", "input"), ("input found", "input from the host")),
    "moved runs": ((), ("run moved", "run from the host", "run moved again")),
}


class World:
    def __init__(self, seed, model, connector=None, connect_peer=None):
        self.random = random = Random(seed)
        pick = random.choice
        self.seen = Counter()
        self.hints = Random(seed) if seed % 3 else None
        self.size, blocks, reuse = pick((2, 4, 4, 8)), pick((1, 2, 3, 5, 8, 12, 16, 24)), random.random() < 0.92
        if model in ("mixed", "moved runs"):
            blocks = pick((blocks, 24, 40))  # long enough for snapshots on the way, and room for a run and its copy
        self.room, self.window = blocks * self.size, pick((1, 2, 5, 9, 16))
        max_num_seqs, budget, steps_in_flight = pick((1, 2, 4, 8)), pick((1, 3, 8, 16, 64)), pick((1, 2))
        specs = self.specs(MODELS[model][0], blocks, max_num_seqs, steps_in_flight * budget)
        self.rig = Rig(
            plans=[
                GroupPlan(
                    spec,
                    n,
                    pick((0, 0, 1, 3, n, 3 * n) if spec.needs_ancestors else (0, 1, 8 * n, 8 * n)) if reuse else 0,
                )
                for spec, n in specs
            ],
            size=self.size,
            max_num_seqs=max_num_seqs,
            budget=budget,
            steps_in_flight=steps_in_flight,
            connector=connector if reuse else None,
            connect_peer=connect_peer,
            drafts=seed % 2 * pick((1, 4, 20)),
            cache_reuse=pick((1, 3, 8)) if reuse and model == "moved runs" else 0,
            enable_block_reuse=reuse,
            enable_partial_reuse=random.random() < 0.8,
            copy_on_partial_reuse=random.random() < 0.6,
            secondary_offload_min_priority=pick((0, 30, 30, 50)),
            event_buffer_max_size=pick((1, 4, 10_000)),
        )
        self.speed, self.failures = pick((1, 0.5, 0.1)), pick((0, 0.05, 0.4))
        self.priorities, self.salts = pick(((0,), (-1, 0, 0, 1))), pick(((None,), SALTS))
        self.rig.runner.fate = self.fate
        self.mirror = Mirror(self.rig.cache)
        self.answers, self.aborted = [], []
        for group in self.rig.cache.groups:
            self.count_calls(group, "take_over", "take-over")
            self.count_calls(group, "_evict", "eviction")
            loaded = {Recurrent: "snapshot", CrossAttention: "input"}.get(type(group.spec), "block")
            self.count_calls(group, "onboard", f"{loaded} from the host")
        if runs := self.rig.cache._run_finder:
            find = runs.find
            runs.find = lambda *arguments: self.count_runs(find(*arguments))

    def specs(self, names, blocks, max_num_seqs, tokens_in_flight):
        """Each cache spec with its number of blocks, down to the fewest that a plan would give it."""
        pick = self.random.choice
        specs = [(FullAttention(WINDOW), blocks)] if names != ("window",) or pick((True, False)) else []
        if "window" in names:
            spec = SlidingWindow.of(self.window, pick((0, 0, 3, 9)), self.size, tokens_in_flight)
            specs.append((spec, spec.min_blocks + pick((0, 1, blocks, 3 * blocks))))
        if "state" in names:
            specs.append((Recurrent(), max_num_seqs + pick((2, 2, 8))))
        if "input" in names:
            specs.append((CrossAttention(), blocks * pick((1, 2))))
        return specs

    def count_runs(self, runs):
        blocks = [block for run in runs for block in run.blocks]
        self.seen["run from the host"] += not all(block.on_device for block in blocks)
        self.seen["run moved again"] += any(block.approximate for block in blocks)
        return runs

    def count_calls(self, owner, method, event):
        call = getattr(owner, method)
        setattr(owner, method, lambda block: (self.seen.update([event]), call(block))[1])

    def fate(self, transfer):
        if self.random.random() >= self.speed:
            self.seen["slow copy"] += 1
            return None
        return self.random.random() >= self.failures

    def prompt(self):
        """New, or an earlier one again, or a part of it, or its next turn."""
        random, start, salt = self.random, [], self.random.choice(self.salts)
        if self.answers and random.random() < 0.75:
            earlier = random.choice(self.answers[-random.choice((1, 4, 100)) :])
            whole = earlier.request.prompt + earlier.tokens
            start = random.choice((whole, earlier.request.prompt, whole[: random.randint(0, len(whole))]))
            if self.rig.cache.config.cache_reuse and random.random() < 0.6:  # cut a piece out, or put one in
                cut = random.randint(0, len(start))
                start = start[:cut] + [0] * random.randint(0, 2) + start[cut + random.randint(0, 8) :]
            salt = earlier.request.params.cache_salt if random.random() < 0.8 else salt
        fresh = random.randint(not start, random.choice((1, self.size, self.room // 2, self.room)))
        return (start + random.choices(range(VOCABULARY), k=fresh))[: self.room], salt

    def retention(self, length):
        random = self.random
        if random.random() < 0.5:
            return None
        priorities, durations = (0, 29, 30, 35, 60, 100), (None, 5, 100)
        cuts = sorted(random.sample(range(length + 2), 3))
        ranges = [
            TokenRange(token_start=a, token_end=b, priority=random.choice(priorities), duration_ms=duration)
            for a, b, duration in zip(cuts, [*cuts[1:], None], random.choices(durations, k=3), strict=True)
            if random.random() < 0.7
        ]
        return KvCacheRetention(
            token_range_retention_configs=ranges,
            decode_retention_priority=random.choice(priorities),
            decode_duration_ms=random.choice(durations),
        )

    def submit(self):
        pick = self.random.choice
        prompt, salt = self.prompt()
        max_tokens = min(pick((0, 1, 2, 5, 12, 30)), self.room - len(prompt))
        if self.hints and self.hints.random() < 0.3:
            ends = sorted(self.hints.choices(range(len(prompt) + 1), k=3), reverse=True)
            self.rig.eviction_hint = self.hints.choice((None, EvictionHint(tuple(ends), (1, 2, 8, 1000))))
        answer = self.rig.add(
            prompt,
            max_tokens,
            stop_ids=pick(((), (), (0,))),
            seed=pick((0, 0, 1)),
            cache_salt=salt,
            priority=pick(self.priorities),
            logprobs=pick((None, 0)),
            prompt_logprobs=None if self.rig.has_encoder else pick((None, None, None, None, 0)),
            kv_cache_retention=self.retention(len(prompt)),
        )
        self.answers.append(answer)
        if proposer := self.rig.scheduler._sequences[answer.request.id].proposer:
            proposer.propose = partial(self.draft, answer.request, proposer.max_draft_tokens)

    def draft(self, request, most, tokens):
        """Mostly right, which repeats in random text are not."""
        made = len(tokens) - (1 if self.rig.has_encoder else len(request.prompt))
        future = undisturbed(replace(request, stop_ids=[]), self.rig.has_encoder)[0] + [0, 0]
        draft = future[made:][: self.random.randint(0, most)]
        return tuple(token if self.random.random() < 0.8 else (token + 1) % VOCABULARY for token in draft)

    def disturb(self):
        rig, random = self.rig, self.random
        if rig.open and random.random() < 0.06:
            self.aborted.append(random.choice(list(rig.open.values())))
            rig.abort(self.aborted[-1])
            self.seen["abort"] += 1
        if self.aborted and random.random() < 0.4:
            answer = self.aborted.pop()
            if random.random() < 0.6:
                rig.resume(answer)
                self.seen["resume with tokens" if answer.tokens else "resume"] += 1
        if random.random() < 0.1:
            self.pass_time(random.choice((0.001, 0.01, 0.2)))
        if random.random() < 0.3:
            batch = rig.cache.log.take()
            self.seen["overflow"] += len(batch.events) < batch.next_id - batch.first_id
            if random.random() < 0.1:
                self.seen["lost batch"] += bool(batch.events)
            else:
                self.mirror.receive(batch)
        if random.random() < 0.02:  # as a late reader would, between two batches
            self.mirror.receive(rig.cache.event_snapshot())

    def pass_time(self, seconds):
        rig = self.rig
        rig.now += seconds
        blocks = (block for group in rig.cache.groups for block in group.tree.blocks.values())
        due = [block for block in blocks if block.expires_at and block.expires_at <= rig.now]
        self.seen["expiry"] += any(block.priority != DEFAULT_RETENTION for block in due)
        rig.cache.expire_priorities()
        assert all(block.priority == DEFAULT_RETENTION for block in due)

    def play(self):
        rig, random = self.rig, self.random
        for _ in range(3):
            rate = random.choice((0.1, 0.3, 0.8))
            for _ in range(30):
                while len(rig.open) < 10 and random.random() < rate:
                    self.submit()
                self.disturb()
                rig.step()
                if rig.core.is_idle:
                    self.mirror.check()
            rig.drain(limit=20_000)
            self.mirror.check()
        self.tally()
        # Nothing that was set aside or pinned is left stuck: one request can still have the whole pool.
        rig.run([VOCABULARY] * self.room, 0)
        self.mirror.check()
        return +(self.seen + self.mirror.seen)

    def tally(self):
        rig, seen = self.rig, self.seen
        for answer in self.answers:
            if answer.finish_reason:
                seen["hit"] += answer.cached >= self.size
                seen["partial hit"] += answer.cached % self.size > 0 and not answer.request.generated
                seen["hit past the window"] += answer.cached > self.window + self.size
                seen["snapshot hit"] += answer.cached > 0
                seen["input found"] += answer.cached == len(answer.request.prompt)
                seen["run moved"] += answer.moved > 0
                seen["stop"] += answer.finish_reason == "stop"
                seen["no tokens"] += not answer.tokens
                seen["prompt logprobs"] += bool(answer.prompt_logprobs)
                seen["whole pool"] += len(answer.request.prompt) + len(answer.tokens) == self.room
                assert rig.cache.config.enable_block_reuse or not answer.cached
        seen["block copy"] += sum(len(step.copies) for step in rig.runner.steps)
        seen["snapshot missed"] += rig.stat("snapshot_missed_tokens")
        seen["preemption"] += rig.scheduler.queues.num_preemptions
        seen["draft accepted"] += rig.scheduler.num_accepted_tokens
        seen["draft rejected"] += rig.scheduler.num_draft_tokens - rig.scheduler.num_accepted_tokens
        seen["offload"] += rig.stat("offloaded_blocks")
        seen["onboard"] += rig.stat("onboarded_blocks")
        seen["failed copy"] += rig.stat("failed_transfers")


def explore(seeds, model):
    """In how many of the seeds each event happened."""
    seen = Counter()
    for seed in seeds:
        try:
            seen.update(World(seed, model).play().keys())
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (100, 200))])
def test_any_workload_gets_undisturbed_answers_and_leaks_nothing(first):
    seen = explore(range(first, first + 100), "full")
    assert [event for event in EVENTS if seen[event] < 10] == []


@pytest.mark.slow
@pytest.mark.parametrize("model", list(MODELS)[1:])
def test_the_same_holds_for_every_kind_of_layer(model):
    seen = explore(range(60), model)
    expected = (*MODELS[model][1], "hit", "preemption", "eviction", "offload", "onboard", "failed copy", "abort")
    expected += ("draft accepted", "draft rejected")
    assert [event for event in expected if seen[event] < 5] == []


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for name in MODELS:
        print(name, dict(explore(range(first, first + count), name)))

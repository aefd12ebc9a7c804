"""The random workloads of test_property, on two workers that share a store and pull from each other.

For a wider search: python -m tests.worker.transfer.test_kv_transfer FIRST_SEED COUNT
"""

import sys
from collections import Counter
from concurrent.futures import Future
from random import Random
from types import SimpleNamespace

import pytest

from shoal.cache import Connector
from shoal.cache import transfer as travel
from shoal.worker.transfer.kv_transfer import PATIENCE_SECONDS
from shoal.worker.transfer.store import Store
from tests.cache.rig import Rig, keep, span
from tests.cache.test_property import MODELS, World

IN_TURN = SimpleNamespace(map=map)  # in place of threads, so that a seed decides everything


class FickleConnector(Connector):
    """It raises, forgets, tears entries and mixes them up."""

    def __init__(self, random, faults):
        self.entries = {}
        self._random, self._faults = random, faults

    def _fails(self):
        return self._random.random() < self._faults

    def contains(self, keys):
        if self._fails():
            raise ConnectionError
        return [key in self.entries for key in keys]

    def load(self, key):
        if self._fails():
            return self._random.choice([None, self.entries[key][:-1], self._random.choice([*self.entries.values()])])
        return self.entries[key]

    def save(self, key, entry):
        if self._fails():
            raise OSError
        self.entries[key] = entry


def as_peer(rig, fails=lambda: False):
    def load(names):
        if fails():
            raise ConnectionError
        rig.kv_transfer.export(names, blocks := Future())
        is_due, rig.threads.is_due = rig.threads.is_due, lambda: False  # or it might ask back, in the same thread
        while not blocks.done():
            rig.turn()
        rig.threads.is_due = is_due
        return blocks.result()

    return SimpleNamespace(holds=rig.kv_transfer.holds, load=load)


def play(seed, model):
    random = Random(-seed)
    faults, speed = random.choice((0, 0.02, 0.2)), random.choice((1, 0.3))
    connector = random.choice((None, FickleConnector(random, faults)))
    stores = [connector and Store(connector, b"") for _ in range(2)]
    first, second = worlds = [World(seed, model, store) for store in stores]
    second.random.seed(seed + 0.5)
    second.answers, second.rig.runner.meanings = first.answers, first.rig.runner.meanings
    for world, other, store in zip(worlds, worlds[::-1], stores, strict=True):
        rig = world.rig
        rig.cache.sends_blocks, rig.threads.is_due = True, lambda: random.random() < speed
        rig.kv_transfer.find_peer = lambda _, other=other: as_peer(other.rig, lambda: random.random() < faults)
        if store:
            store._writer, store._readers = rig.threads, IN_TURN
    for _ in range(150):
        world, other = random.sample(worlds, 2)
        rig = world.rig
        while len(rig.open) < 6 and random.random() < 0.3:
            rig.holder = random.choice((None, "peer", "peer")) if rig.cache.config.enable_block_reuse else None
            world.submit()
        if random.random() < 0.02:
            rig.kv_transfer.import_blocks("peer", travel.hottest(other.rig.cache.groups, 0.5))
        if random.random() < 0.01:
            world.pass_time(PATIENCE_SECONDS + 1)
        world.disturb()
        rig.turn()
    for world in worlds:
        world.rig.drain(limit=20_000)
    for world in worlds:
        world.mirror.check()
        world.rig.run([6] * world.room, 0)
    return sum((Counter(world.rig.kv_transfer.stats()) for world in worlds), Counter())


def explore(seeds, model):
    seen = Counter()
    for seed in seeds:
        try:
            seen.update(play(seed, model).keys())
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


@pytest.mark.parametrize("model", MODELS)
def test_whatever_happens_to_blocks_on_their_way_answers_stay_and_nothing_leaks(model):
    seen = explore(range(30), model)
    assert [name for name in Rig().kv_transfer.stats() if seen[name] < 2] == []


def pair(**settings):
    holder, puller = Rig(**settings), Rig(**settings)
    puller.runner.meanings, puller.holder = holder.runner.meanings, "holder"
    puller.kv_transfer.find_peer = lambda _: as_peer(holder)
    return holder, puller


def test_requests_that_arrive_together_pull_their_prefix_once():
    holder, puller = pair(slots=64)
    holder.run(span(0, 41))
    answers = [puller.add([*span(0, 40), ending]) for ending in range(4)]
    puller.drain()
    assert [answer.cached for answer in answers] == [40] * 4
    assert sum(len(step.reads) for step in holder.runner.steps) == 1


def test_blocks_on_a_holders_host_are_pulled_from_there():
    holder, puller = pair(slots=12, host=32)
    for start in (0, 100):
        holder.run(span(start, 41))
    tiers = holder.tiers(span(0, 40))
    assert "H" in tiers and puller.run(span(0, 41)).cached == 40
    assert holder.tiers(span(0, 40)) == tiers


def test_a_holder_that_never_answers_stalls_no_other_request_and_is_given_up():
    holder, puller = pair(slots=64)
    holder.run(span(0, 41))
    puller.threads.is_due = lambda: False
    waiting, puller.holder = puller.add(span(0, 41)), None
    beside = puller.add(span(100, 9), 5)
    puller.turn(10)
    assert beside.finish_reason and not waiting.tokens
    puller.now += PATIENCE_SECONDS + 1
    puller.drain()
    assert (waiting.cached, puller.kv_transfer.stats()["failed_loads"]) == (0, 1)


def test_requests_queued_behind_a_stalled_load_wait_no_longer_than_it_does():
    holder, puller = pair(slots=256, seats=16)
    prompts = [span(100 * i, 9) for i in range(12)]
    for prompt in prompts:
        holder.run(prompt)
    answers = [puller.add(prompt) for prompt in prompts]
    puller.turn(2)
    puller.threads.is_due = lambda: False
    puller.turn(5)
    assert not any(answer.tokens for answer in answers)
    puller.now += PATIENCE_SECONDS + 1
    puller.turn(5)
    assert all(answer.finish_reason for answer in answers)


def test_a_store_that_hangs_costs_one_wait_and_is_then_left_alone_for_a_while():
    rig = Rig(store=(store := Store(FickleConnector(Random(0), 0), b"")))
    store._writer, store._readers = rig.threads, IN_TURN
    first = rig.add(span(0, 9))
    rig.turn()
    rig.threads._jobs.pop()[0].set_running_or_notify_cancel()
    rig.now += PATIENCE_SECONDS + 1
    rig.drain()
    assert first.finish_reason and rig.kv_transfer.stats()["failed_loads"] == 1
    for seconds, is_asked in ((0, False), (61, True)):
        rig.now += seconds
        rig.add(span(100 + seconds, 9))
        rig.turn()
        assert bool(rig.scheduler.waiting) == is_asked
        rig.drain()


def test_an_heir_gets_the_blocks_of_highest_priority_and_then_those_with_most_hits():
    holder, heir = pair(slots=64)
    holder.run(span(0, 17), **keep(90))
    for start in (100, 100, 100, 200, 300):
        holder.run(span(start, 17))
    heir.kv_transfer.import_blocks("holder", travel.hottest(holder.cache.groups, 9 / 64))
    heir.drain()
    assert [len(heir.blocks(span(start, 16))) for start in (0, 100, 200, 300)] == [4, 4, 0, 0]


if __name__ == "__main__":
    start, count = map(int, sys.argv[1:])
    for name in MODELS:
        print(name, dict(explore(range(start, start + count), name)))

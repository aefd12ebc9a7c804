"""The random workloads of test_property, on two workers that share a store and pull from each other.

For a wider search: python -m tests.worker.transfer.test_kv_transfer FIRST_SEED COUNT
"""

import sys
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from shoal.cache import Connector
from shoal.cache.group import Retention
from shoal.cache.transfer import hot_blocks
from shoal.worker.build import WorkerHooks
from shoal.worker.transfer import kv_transfer
from shoal.worker.transfer.prefetch import POLL_SECONDS
from shoal.worker.transfer.source import FETCH_TIMEOUT_SECONDS, MAX_CONCURRENT_LOADS, LoadResult
from tests.cache.rig import Rig, keep, span
from tests.cache.test_property import MODELS, World


class FaultyConnector(Connector):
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


def deliver(exported, out):
    """What a peer's `load` does with the blocks that it gets."""
    for row, block in zip(out, exported.blocks, strict=False):
        row[:] = block
    return LoadResult(exported.retentions)


def as_peer(rig, fails=lambda: False):
    def load(names, out):
        if fails():
            raise ConnectionError
        rig.core.export_blocks(names, blocks := Future())
        is_due, rig.threads.is_due = rig.threads.is_due, lambda: False  # or it might ask back, in the same thread
        while not blocks.done():
            rig.step()
        rig.threads.is_due = is_due
        return deliver(blocks.result(), out)

    return SimpleNamespace(contains=rig.core.contains_blocks, load=load)


def pulling_from(driver):
    """The hooks of a worker whose one peer is that real worker, which takes a step only when it is asked for blocks."""
    stepping = threading.Lock()

    def load(refs, out):
        with stepping:
            driver.core.export_blocks(refs, blocks := Future())
            driver.core.step()
        return deliver(blocks.result(60), out)

    peer = SimpleNamespace(contains=driver.core.contains_blocks, load=load)
    return WorkerHooks(connect_peer=lambda name, hardware: peer)


def play(seed, model):
    random = Random(-seed)
    faults, speed = random.choice((0, 0.02, 0.2)), random.choice((1, 0.3))
    connector = random.choice((None, FaultyConnector(random, faults)))

    def peer(index):
        return lambda name: as_peer(worlds[index].rig, lambda: random.random() < faults)

    with patch.object(kv_transfer, "_BATCH_BYTES", random.choice((1, 100, 1 << 20))):
        first, second = worlds = [World(seed, model, connector, peer(1 - index)) for index in range(2)]
    second.random.seed(seed + 0.5)
    second.answers, second.rig.runner.meanings = first.answers, first.rig.runner.meanings
    for world in worlds:
        world.rig.threads.is_due = lambda: random.random() < speed
    for _ in range(150):
        world, other = random.sample(worlds, 2)
        rig = world.rig
        while len(rig.open) < 6 and random.random() < 0.3:
            rig.kv_source = random.choice((None, "peer", "peer")) if rig.cache.config.enable_block_reuse else None
            world.submit()
            if rig.kv_source and not rig.has_encoder and random.random() < 0.3:
                other.rig.core.add(
                    replace(world.answers[-1].request, id=f"early {len(world.answers)}", is_prefetch=True)
                )
        rig.now += POLL_SECONDS
        if (prefetches := rig.kv_transfer.prefetcher.request_ids()) and random.random() < 0.1:
            assert rig.core.abort(random.choice(prefetches))
        if random.random() < 0.02:
            rig.core.import_blocks("peer", hot_blocks(other.rig.cache.groups, 0.5))
        if random.random() < 0.01:
            world.pass_time(FETCH_TIMEOUT_SECONDS + 1)
        world.disturb()
        rig.step()
    for world in worlds:
        for request_id in world.rig.kv_transfer.prefetcher.request_ids():
            world.rig.core.abort(request_id)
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


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_whatever_happens_to_blocks_on_their_way_answers_stay_and_nothing_leaks(model):
    seen = explore(range(30), model)
    assert [name for name in Rig().kv_transfer.stats() if seen[name] < 2] == []


def pair(**settings):
    source = Rig(**settings)
    puller = Rig(**settings, connect_peer=lambda name: as_peer(source))
    puller.runner.meanings, puller.kv_source = source.runner.meanings, "source"
    return source, puller


def test_requests_that_arrive_together_pull_their_prefix_once():
    source, puller = pair(blocks=64)
    source.run(span(0, 41))
    answers = [puller.add([*span(0, 40), ending]) for ending in range(4)]
    puller.drain()
    assert [answer.cached for answer in answers] == [40] * 4
    assert sum(len(step.reads) for step in source.runner.steps) == 1


def test_blocks_on_a_peers_host_are_pulled_from_there():
    source, puller = pair(blocks=12, host=32)
    for start in (0, 100):
        source.run(span(start, 41))
    tiers = source.tiers(span(0, 40))
    assert "H" in tiers and puller.run(span(0, 41)).cached == 40
    assert source.tiers(span(0, 40)) == tiers


def test_a_peer_that_never_answers_stalls_no_other_request_and_is_given_up():
    source, puller = pair(blocks=64)
    source.run(span(0, 41))
    puller.threads.is_due = lambda: False
    waiting, puller.kv_source = puller.add(span(0, 41)), None
    beside = puller.add(span(100, 9), 5)
    puller.step(10)
    assert beside.finish_reason and not waiting.tokens
    puller.now += FETCH_TIMEOUT_SECONDS + 1
    puller.drain()
    assert (waiting.cached, puller.kv_transfer.stats()["failed_loads"]) == (0, 1)


def test_requests_queued_behind_a_stalled_load_wait_no_longer_than_it_does():
    source, puller = pair(blocks=256, max_num_seqs=16)
    prompts = [span(100 * i, 9) for i in range(12)]
    for prompt in prompts:
        source.run(prompt)
    answers = [puller.add(prompt) for prompt in prompts]
    puller.step(2)
    puller.threads.is_due = lambda: False
    puller.step(5)
    assert not any(answer.tokens for answer in answers)
    puller.now += FETCH_TIMEOUT_SECONDS + 1
    puller.step(5)
    assert all(answer.finish_reason for answer in answers)


def test_a_store_that_hangs_costs_one_wait_and_is_then_left_alone_for_a_while():
    rig = Rig(connector=FaultyConnector(Random(0), 0))
    first = rig.add(span(0, 9))
    rig.step()
    rig.threads._jobs.pop()[0].set_running_or_notify_cancel()
    rig.now += FETCH_TIMEOUT_SECONDS + 1
    rig.drain()
    assert first.finish_reason and rig.kv_transfer.stats()["failed_loads"] == 1
    for seconds, is_asked in ((0, False), (61, True)):
        rig.now += seconds
        rig.add(span(100 + seconds, 9))
        rig.step()
        assert bool(rig.scheduler.queues.waiting) == is_asked
        rig.drain()


def test_a_draining_workers_successor_gets_the_blocks_of_highest_priority_and_then_those_with_most_hits():
    source, receiver = pair(blocks=64)
    source.run(span(0, 17), **keep(90))
    for start in (100, 100, 100, 200, 300):
        source.run(span(start, 17))
    receiver.core.import_blocks("source", hot_blocks(source.cache.groups, 9 / 64))
    receiver.drain()
    assert [len(receiver.blocks(span(start, 16))) for start in (0, 100, 200, 300)] == [4, 4, 0, 0]
    assert [receiver.priorities(span(start, 16)) for start in (0, 100)] == [[90] * 4, [35] * 4]


@pytest.fixture
def small_batches(monkeypatch):
    """Two blocks each."""
    monkeypatch.setattr(kv_transfer, "_BATCH_BYTES", 64)


def test_handed_over_blocks_keep_their_priority_for_the_rest_of_its_duration(small_batches):
    source, receiver = pair(blocks=64)
    source.run(span(0, 25), **keep(90, 10_000))
    source.now, receiver.now = 7, 1000
    receiver.core.import_blocks("source", hot_blocks(source.cache.groups, 6 / 64))
    receiver.drain()
    for receiver.now, priority in ((1002.9, 90), (1003.1, 35)):
        receiver.step()
        assert receiver.priorities(span(0, 24)) == [priority] * 6


def test_pulled_blocks_keep_their_priority_and_their_use_renews_its_duration():
    source, puller = pair(blocks=64)
    source.run(span(0, 17), **keep(90, 10_000))
    source.now = 7
    assert puller.run(span(0, 21)).cached == 16
    for puller.now, priority in ((9.9, 90), (10.1, 35)):
        puller.step()
        assert puller.priorities(span(0, 20)) == [priority] * 4 + [35]


def test_a_fetch_loads_several_batches_at_once_and_leaves_another_its_share(small_batches):
    source, puller = pair(blocks=128)
    for start in (0, 1000):
        source.run(span(start, 81))
    answers = [puller.add(span(start, 81)) for start in (0, 1000)]
    puller.step(2)
    assert [len(fetch.batches) for fetch in puller.kv_transfer.fetcher._fetches.values()] == [2, 2]
    puller.drain()
    assert [answer.cached for answer in answers] == [80, 80]


def test_a_peer_that_dies_half_way_costs_only_the_blocks_that_had_not_arrived(small_batches):
    source, loads = Rig(blocks=64), count()
    puller = Rig(blocks=64, connect_peer=lambda name: as_peer(source, lambda: next(loads) >= 5))
    puller.runner.meanings, puller.kv_source = source.runner.meanings, "source"
    source.run(span(0, 81))
    assert puller.run(span(0, 81), 5).cached == 40 and puller.kv_transfer.stats()["failed_loads"] == 1


@pytest.mark.parametrize(
    ("wait_seconds", "seconds", "max_loads"),
    [(0.3, 0.4, MAX_CONCURRENT_LOADS), (0.1, 0.4, 4), (3, 4, 4), (None, 0.4, 4)],
    ids=["long steps", "slow link", "near the time limit", "idle peer"],
)
def test_more_batches_are_asked_for_at_once_only_while_the_peers_steps_hold_them_up(wait_seconds, seconds, max_loads):
    def load(refs, out):
        rig.now += seconds
        return LoadResult([Retention()], wait_seconds)

    rig = Rig(connect_peer=lambda name: SimpleNamespace(load=load))
    peer = rig.kv_transfer.fetcher.peer("source")
    for _ in range(40):
        peer.load([(0, b"")], lambda: np.empty((1, 32), np.uint8))
        rig.threads.run()
    assert peer.max_loads == max_loads and rig.core.take_pulled() == (40 * 32, pytest.approx(40 * seconds))


def test_the_time_of_a_load_counts_in_full_when_a_later_one_ends_before_it():
    def load(refs, out):
        if refs == [(0, b"slow")]:
            rig.now += 8
            peer.load([(0, b"fast")], new_buffer)
            rig.threads.run()
        rig.now += 1
        return LoadResult([Retention()])

    def new_buffer():
        return np.empty((1, 32), np.uint8)

    rig = Rig(connect_peer=lambda name: SimpleNamespace(load=load))
    peer = rig.kv_transfer.fetcher.peer("source")
    for _ in range(2):
        rig.now += 100
        peer.load([(0, b"slow")], new_buffer)
        rig.threads.run()
    assert rig.core.take_pulled() == (4 * 32, 20)


@pytest.mark.parametrize("end", ["abort", "reset"])
def test_a_cancelled_fetch_loads_none_of_the_batches_that_were_waiting_for_a_thread(small_batches, end):
    source, puller = pair(blocks=64)
    source.run(span(0, 81))
    answer = puller.add(span(0, 81))
    puller.step(2)
    [fetch] = puller.kv_transfer.fetcher._fetches.values()
    assert len(fetch.batches) == 4
    if end == "abort":
        puller.abort(answer)
    else:
        puller.core.reset_prefix_cache()
    puller.threads.run()
    assert not any(step.reads for step in source.runner.steps)


if __name__ == "__main__":
    start, number = map(int, sys.argv[1:])
    for name in MODELS:
        print(name, dict(explore(range(start, start + number), name)))

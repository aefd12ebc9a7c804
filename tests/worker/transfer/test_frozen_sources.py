"""A source of blocks that hangs takes no other source with it. The threads are real, and the clock is not."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import pytest

from shoal.cache.group import Retention
from shoal.worker.transfer.export import ExportedBlocks
from shoal.worker.transfer.source import FETCH_TIMEOUT_SECONDS
from tests.cache.rig import Rig, span
from tests.processes import wait_for
from tests.worker.transfer.test_kv_transfer import FaultyConnector, deliver

NUM_THREADS = 5  # for each source
PROMPTS = [span(100 * number, 9) for number in range(12)]


@pytest.fixture
def world():
    """A worker with a store and two peers, which all have every prompt. Calls that are named in `frozen` hang."""
    store, thawed = FaultyConnector(Random(0), 0), threading.Event()
    holder, contents = Rig(blocks=256, connector=store), {}
    for prompt in PROMPTS:
        holder.run(prompt)
        refs = [(0, block.hash) for block in holder.blocks(prompt)]
        holder.core.export_blocks(refs, blocks := Future())
        holder.drain()
        contents.update(zip(refs, blocks.result().blocks, strict=True))
    world = SimpleNamespace(frozen=set(), hung=[], thaw=thawed.set)

    def freezable(name, function):
        def call(*arguments):
            if name in world.frozen:
                world.hung.append(name)
                thawed.wait()
            return function(*arguments)

        return call

    def load(refs, out):
        return deliver(ExportedBlocks([contents[ref] for ref in refs], [Retention()] * len(refs)), out)

    def connect_peer(name):
        return SimpleNamespace(
            contains=freezable(f"{name}.contains", holder.core.contains_blocks),
            load=freezable(f"{name}.load", load),
        )

    def new_threads():
        return ThreadPoolExecutor(NUM_THREADS)

    store.load = freezable("store.load", store.load)
    world.rig = Rig(256, max_num_seqs=16, connector=store, connect_peer=connect_peer, new_threads=new_threads)
    world.rig.runner.meanings = holder.runner.meanings
    yield world
    thawed.set()


def add(rig, prompt, peer):
    rig.kv_source = peer
    return rig.add(prompt)


def step_until(rig, condition):
    wait_for(lambda: rig.step() or condition())


def cached_tokens(rig, *answers):
    step_until(rig, lambda: all(answer.finish_reason for answer in answers))
    return [answer.cached for answer in answers]


def fetched(rig):
    stats = rig.kv_transfer.stats()
    return stats["pulled_blocks"], stats["restored_blocks"]


@pytest.mark.parametrize(("call", "num_hung"), [("contains", NUM_THREADS), ("load", 4)])
def test_a_frozen_peer_turns_off_neither_the_store_nor_another_peer(world, call, num_hung):
    rig = world.rig
    world.frozen.add(f"frozen.{call}")
    stuck = [add(rig, prompt, "frozen") for prompt in PROMPTS[:8]]
    step_until(rig, lambda: len(world.hung) == num_hung)
    beside = [add(rig, PROMPTS[8], None), add(rig, PROMPTS[9], "healthy")]
    assert cached_tokens(rig, *beside) == [8, 8] and fetched(rig) == (2, 2)
    assert not any(answer.tokens for answer in stuck)

    rig.now += FETCH_TIMEOUT_SECONDS + 1
    assert cached_tokens(rig, *stuck) == [8] * 8 and fetched(rig) == (2, 2 + 16)
    assert cached_tokens(rig, add(rig, PROMPTS[10], "frozen")) == [8]  # without a wait: the clock stands still
    assert len(world.hung) == num_hung and fetched(rig) == (2, 2 + 16 + 2)

    world.thaw()
    rig.now += 11
    wait_for(lambda: rig.kv_transfer.fetcher.peer("frozen").is_available)
    assert cached_tokens(rig, add(rig, PROMPTS[11], "frozen")) == [8] and fetched(rig) == (4, 20)


def test_a_store_that_hangs_for_good_stops_no_peer_and_in_the_end_costs_no_wait(world):
    rig = world.rig
    world.frozen.add("store.load")
    for count, prompt in enumerate(PROMPTS[:NUM_THREADS], 1):
        stuck = add(rig, prompt, None)
        step_until(rig, lambda count=count: len(world.hung) == count)
        rig.now += FETCH_TIMEOUT_SECONDS + 1
        assert cached_tokens(rig, stuck) == [0]
        rig.now += 61
        wait_for(lambda count=count: count == NUM_THREADS or rig.kv_transfer.fetcher._store.is_available)
    assert cached_tokens(rig, add(rig, PROMPTS[-1], None), add(rig, PROMPTS[-2], "healthy")) == [0, 8]
    assert len(world.hung) == NUM_THREADS

"""Routing by what the disk tier or a connector holds."""

import random
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from shoal.cluster.messages import Report, decode
from shoal.cluster.routing import store_index
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.rates import Rates
from shoal.cluster.routing.router import Router
from shoal.cluster.worker_actor.reporter import ControllerReporter
from shoal.config import EngineConfig, KvCacheConfig
from shoal.worker.transfer import store_log
from shoal.worker.transfer.source import SourceClient, StoreSource
from shoal.worker.transfer.store import Store, entry_key
from shoal.worker.transfer.store_log import StoreLog, StoreUpdate
from tests.cluster.routing.test_rates import GPU
from tests.cluster.routing.test_router import FULL, report, stored
from tests.models import save_model
from tests.processes import wait_for
from tests.worker.driver import Driver, random_tokens
from tests.worker.transfer.test_disk import DictConnector

PROMPT = random_tokens(290)
LONG = random_tokens(4100)
KV_RATE = GPU.prefill_tokens_per_second * GPU.kv_bytes_per_token


class Nodes:
    """A router with two ranks on each of three nodes, whose reports the test makes up."""

    def __init__(self, nodes="aabbcc", pull_cost=None, **settings):
        rates = Rates(int(KV_RATE / pull_cost) if pull_cost else 0)
        rates.record(GPU)
        self.router = Router("cache-aware", 6, CacheMap(KvCacheConfig(), b"", [FULL]), rates=rates, **settings)
        self.prompt, self._nodes = self.router.map.hash_prompt(LONG, None), nodes
        for rank in range(6):
            self.update(rank)

    def update(self, rank, **news):
        self.router.map.stores.apply(rank, StoreUpdate(self._nodes[rank], b"gpu", **news))

    def keys(self, start=0, end=None):
        return b"".join(entry_key(b"gpu", (0, each))[:8] for each in self.prompt.chain.hashes()[start:end])

    def save(self, rank, load_cost=None):
        self.update(rank, added=self.keys(), loaded=(int(KV_RATE), load_cost or 0))

    def cache(self, rank, num_blocks=None, *, busy=False):
        report(self.router, rank, stored(self.prompt.blocks[:num_blocks]))
        for number in range(20 * busy):
            self.router.adopt(f"{rank} {number}", rank)

    def serve(self):
        """Return the request's rank, and the peer from which it pulls."""
        decision = self.router.route("request", self.prompt), self.router.kv_source("request")
        self.router.ended("request")
        return decision

    def in_stores(self):
        found = self.router.map.in_stores(self.prompt, self.router.map.overlaps(self.prompt))
        return found[0].tolist() if found else [0] * 6


@pytest.mark.parametrize(("load_cost", "ranks"), [(None, {2, 3}), (0.9, {2, 3}), (1.1, set(range(6)))])
def test_a_request_goes_to_the_node_whose_disk_has_it_if_loading_beats_computing(load_cost, ranks):
    nodes = Nodes()
    nodes.save(3, load_cost)
    assert {nodes.serve()[0] for _ in range(6)} == ranks


def test_a_cache_beats_a_disk():
    nodes = Nodes()
    nodes.save(3, 0.01)
    nodes.cache(5)
    assert nodes.serve() == (5, None)


@pytest.mark.parametrize(("load_cost", "peer"), [(0.1, None), (0.4, 0)])
def test_a_rank_pulls_only_what_its_disk_gives_more_slowly(load_cost, peer):
    nodes = Nodes(pull_cost=0.2)
    nodes.cache(0, busy=True)
    nodes.save(3, load_cost)
    assert nodes.serve() == (2, peer)


@pytest.mark.parametrize(("load_cost", "rank"), [(0.5, 1), (2, 0)])
def test_what_a_shared_store_gives_faster_needs_no_prefill_worker(load_cost, rank):
    nodes = Nodes([""] * 6, prefill_min_tokens=512)
    nodes.router.add_rank(0, prefill_only=True)
    assert nodes.serve() == (0, None)
    nodes.save(0, load_cost)
    assert nodes.serve() == (rank, None)


def test_each_disks_prefix_is_found_to_the_block_and_may_go_on_from_the_caches():
    for first, second in [(1, 2), (127, 128), (64, 64), (33, 90)]:
        nodes = Nodes()
        for rank, keys in ((0, nodes.keys(0, first)), (2, nodes.keys(0, second)), (4, nodes.keys(10, 50))):
            nodes.update(rank, added=keys)
        assert nodes.in_stores() == [first, first, second, second, 0, 0]
    nodes.cache(0, 33)
    assert nodes.in_stores() == [33, 33, 90, 90, 0, 0]
    nodes.cache(4, 10)
    nodes.cache(5, 20)
    assert nodes.in_stores()[4:] == [50, 50]


def test_a_listing_replaces_only_what_was_saved_before_it_whatever_the_order_of_the_reports():
    nodes = Nodes()
    nodes.update(0, added=nodes.keys(), added_at=1)
    nodes.update(0, added=nodes.keys(10, 20), added_at=3)
    nodes.update(1, listing=nodes.keys(0, 10), listed_at=2)
    nodes.update(0, listing=nodes.keys(), listed_at=1.5, added=nodes.keys(), added_at=1.5)
    assert nodes.in_stores()[:2] == [20, 20]


def test_a_disk_is_forgotten_with_its_last_worker():
    nodes = Nodes()
    nodes.save(2)
    nodes.router.remove_rank(2)
    assert nodes.in_stores() == [0, 0, 0, 128, 0, 0]
    nodes.router.remove_rank(3)
    nodes.update(3)
    assert nodes.in_stores() == [0] * 6


def test_a_full_filter_gives_few_false_hits_and_then_starts_again():
    nodes, rng, false_blocks = Nodes(), random.Random(0), 0
    nodes.update(0, added=rng.randbytes(8 * (store_index._MAX_KEYS - 10_000)))
    for salt in range(300):
        nodes.prompt = nodes.router.map.hash_prompt(LONG, str(salt))
        nodes.update(0, added=nodes.keys(0, 20))
        false_blocks += nodes.in_stores()[0] - 20
    assert 0 <= false_blocks <= 10
    nodes.update(0, added=rng.randbytes(8 * 20_000))
    nodes.update(0, added=nodes.keys(0, 5))
    assert (nodes.router.map.stores.num_keys(0), nodes.in_stores()[0]) == (5, 5)


class Followed:
    """A real worker as rank 0, whose reports go to a router with another rank on its node and one on another node."""

    def __init__(self, model, **settings):
        self.driver = Driver(model, **settings)
        self._reporter = ControllerReporter(self.driver.worker, EngineConfig(model="m"), "a")
        self.attach(lists="disk_cache_dir" in settings)

    def attach(self, *, lists=True):
        """Start a new controller, and wait for the disk's listing."""
        worker = self.driver.worker
        self.map = CacheMap(KvCacheConfig(), worker.namespace, [group.spec for group in worker.plan.groups])
        self.map.grow(3)
        self._reporter.attach(0)
        wait_for(lambda: (update := self.report()) and (update.listing is not None or not lists))
        for rank, node in ((1, "a" if lists else ""), (2, "b" if lists else "")):
            self.map.stores.apply(rank, StoreUpdate(node, worker.hardware_fingerprint))

    def report(self):
        self._reporter.poll(0, answer := Future())
        self._reporter.report_if_polled()
        if answer.done() and (update := decode(answer.result(), Report).store):
            self.map.stores.apply(0, update)
            return update
        return None

    def ask(self, prompt, **params):
        answer = self.driver.ask(prompt, 1, **params)
        self.last_update = self.report()
        return answer

    def in_stores(self, tokens, salt=None):
        found = self.map.in_stores(prompt := self.map.hash_prompt(tokens, salt), self.map.overlaps(prompt))
        return found[0].tolist() if found else [0] * 3


@pytest.mark.parametrize(("family", "blocks"), [("llama", 9), ("gemma3_text", 9), ("qwen3_next", 9), ("t5", 10)])
def test_the_router_learns_what_a_worker_saves_and_what_a_disk_had_before(tmp_path, family, blocks):
    save_model(tmp_path, family)
    worker = Followed(tmp_path, disk_cache_dir=tmp_path / "cache")
    assert worker.in_stores(PROMPT) == [0, 0, 0]
    worker.ask(PROMPT)
    assert worker.in_stores(PROMPT) == [blocks, blocks, 0]
    worker.attach()
    assert worker.in_stores(PROMPT) == [blocks, blocks, 0]
    restarted = Followed(tmp_path, disk_cache_dir=tmp_path / "cache")
    assert restarted.in_stores(PROMPT) == [blocks, blocks, 0]
    assert restarted.ask(PROMPT).cached_tokens and min(restarted.last_update.loaded) > 0


def test_another_salt_other_weights_or_other_hardware_find_nothing(tiny, tmp_path):
    worker = Followed(tiny, disk_cache_dir=tmp_path)
    worker.ask(PROMPT, cache_salt="own")
    assert [worker.in_stores(PROMPT, salt)[0] for salt in ("own", "other", None)] == [9, 0, 0]
    worker.map.stores.remove_rank(1)
    worker.map.stores.apply(1, StoreUpdate("a", b"another GPU", listing=worker.last_update.added, listed_at=1))
    assert worker.in_stores(PROMPT, "own") == [9, 0, 0]
    worker.map.namespace = b"updated weights"
    assert worker.in_stores(PROMPT, "own") == [0, 0, 0]


def test_the_router_follows_eviction_and_a_deleted_folder(tiny, tmp_path):
    worker = Followed(tiny, disk_cache_dir=tmp_path, disk_cache_size=14 * 20480)
    prompts = [random_tokens(290, seed=seed) for seed in range(3)]
    worker.ask(prompts[0])
    worker.ask(prompts[1])
    left = len(list(tmp_path.glob("*/??/*"))) - 9
    assert 0 < left < 9 and [worker.in_stores(prompt)[0] for prompt in prompts] == [left, 9, 0]
    shutil.rmtree(tmp_path / "shoal-kv-1")
    worker.ask(prompts[2])
    assert [worker.in_stores(prompt)[0] for prompt in prompts] == [0, 0, 9]


def test_of_a_large_disk_the_most_recently_used_entries_are_listed(tiny, tmp_path, monkeypatch):
    worker = Followed(tiny, disk_cache_dir=tmp_path)
    worker.ask(older := random_tokens(290, seed=1))
    worker.ask(PROMPT)
    monkeypatch.setattr(store_log, "MAX_LISTED_KEYS", 12)
    worker.attach()
    assert (worker.in_stores(PROMPT)[0], worker.in_stores(older)[0]) == (9, 3)


def test_a_connector_is_shared_by_all_and_is_learnt_from_saves_and_loads(tiny):
    name = "tests.worker.transfer.test_disk:DictConnector"
    for cached in (0, 288):
        worker = Followed(tiny, kv_connector=name, kv_connector_extra_config={"name": __name__})
        assert worker.in_stores(PROMPT) == [0, 0, 0]
        assert worker.ask(PROMPT).cached_tokens == cached
        assert worker.in_stores(PROMPT) == [9, 9, 9]


def test_loads_that_overlap_count_their_time_once(monkeypatch):
    now, all_loading, connector = [0.0], Barrier(4, lambda: now.append(1.0), 60), DictConnector("overlap")
    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    store = Store(connector, b"gpu", log=(log := StoreLog()))
    refs = [(0, bytes([number]) * 32) for number in range(4)]
    store.start_saving(refs, np.zeros((4, 100), np.uint8), []).result()
    load = connector.load
    connector.load = lambda key: (all_loading.wait(), load(key))[1]
    with ThreadPoolExecutor(4) as threads:
        client = SourceClient("the store", StoreSource(store), threads, time.monotonic, 0, log.meter)
        loads = [client.load([ref], lambda: np.empty((1, 100), np.uint8)) for ref in refs]
        assert all(load.result() for load in loads)
    assert log.take("a", b"gpu").loaded == (400, 1.0)


def test_a_load_that_ends_after_its_entries_were_reported_is_still_reported():
    (log := StoreLog()).meter.start_load()
    log.note_entries([bytes(32)])
    assert log.take("a", b"gpu").added and not log.has_update
    log.meter.finish_load(100)
    assert log.has_update and log.take("a", b"gpu").loaded[0] == 100

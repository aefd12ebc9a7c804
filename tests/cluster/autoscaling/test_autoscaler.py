"""The autoscaler, with a real request tracker and a fake pool. test_cluster.py has real workers."""

import logging
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import ray

from shoal import ConfigError, EngineError, RequestError
from shoal.cluster.autoscaling.autoscaler import Autoscaler, retire_unplaced_workers
from shoal.cluster.runtime.placement import Placement
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.rolling_upgrade import rolled_config
from shoal.cluster.supervision.worker_handle import WorkerState
from shoal.config import EngineConfig
from shoal.request import Output
from shoal.training import KEEP
from tests.cluster.supervision.test_request_tracker import FakeWorker, on_a_fake_cluster

CONFIG = EngineConfig(model="m", max_workers=4, upscale_delay=2, downscale_delay=3, placement_timeout=2)


@dataclass(eq=False)
class LoadedWorker(FakeWorker):
    state: WorkerState = WorkerState.READY
    is_placed: bool = True
    running: int = 0
    waiting: int = 0

    async def status(self):
        return {"running": self.running, "waiting": self.waiting}


class FakePool:
    """It records each call of `scale`, and leaves its workers as they are."""

    def __init__(self, cluster, *workers, config=CONFIG):
        self.targets, self.refusal, self.is_rolling = [], None, False
        self.deploy(config)
        cluster.workers = self._workers = list(workers)
        self.autoscaler = Autoscaler(self, cluster.tracker, self._scale)

    def deploy(self, config):
        self.deployment = Deployment(0, config, None, None)
        self.deployment.model = SimpleNamespace(max_num_seqs=4, namespace=b"")

    slots = property(lambda self: [SimpleNamespace(worker=worker, retiring=False) for worker in self._workers])
    target_size = property(lambda self: len(self._workers))

    def workers(self):
        return self._workers

    def ready_workers(self):
        return [worker for worker in self._workers if worker.state is WorkerState.READY]

    def scale(self, number):
        self.targets.append(number)

    async def _scale(self, number):
        self.scale(number)
        if self.refusal:
            raise RequestError(self.refusal)

    async def sample(self, seconds):
        for _ in range(seconds):
            await self.autoscaler.take_sample()


def unplaced(rank):
    return LoadedWorker(rank, "unplaced", state=WorkerState.STARTING, is_placed=False)


@on_a_fake_cluster
async def test_only_the_decode_workers_queue_counts_and_the_target_counts_all(cluster):
    prefill, decode = LoadedWorker(0, "prefill", prefill_only=True, waiting=99), LoadedWorker(1, "decode", running=4)
    await (pool := FakePool(cluster, prefill, decode, config=replace(CONFIG, prefill_workers=1))).sample(10)
    assert pool.targets == []
    decode.waiting = 4
    await pool.sample(3)
    assert pool.targets == [3]


@on_a_fake_cluster
async def test_it_holds_still_during_a_pause_and_a_roll_and_then_waits_its_whole_delay(cluster):
    await (pool := FakePool(cluster, LoadedWorker(0, "a"), LoadedWorker(1, "b"))).sample(3)
    await cluster.tracker.hold_all("pause", KEEP)
    await pool.sample(10)
    cluster.tracker.release_all("pause")
    await pool.sample(3)
    pool.is_rolling = True
    await pool.sample(10)
    pool.is_rolling = False
    await pool.sample(3)
    assert pool.targets == []
    await pool.sample(1)
    assert pool.targets == [1]


@on_a_fake_cluster
async def test_it_follows_the_settings_of_the_current_deployment(cluster):
    pool = FakePool(cluster, LoadedWorker(0, "a", running=4, waiting=9), config=EngineConfig(model="m"))
    for config in (pool.deployment.config, replace(CONFIG, max_workers=1), CONFIG):
        assert pool.targets == []
        pool.deploy(config)
        await pool.sample(3)
    assert pool.targets == [2]


@on_a_fake_cluster
async def test_a_new_worker_takes_the_newest_waiting_requests_once(cluster):
    pool = FakePool(cluster, old := LoadedWorker(0, "old", running=2, waiting=6))
    for _ in range(8):
        cluster.submit()
    attempts = [await cluster.next_attempt() for _ in range(8)]
    cluster.emit(attempts[6], 7)  # it had a higher priority
    cluster.workers.insert(0, LoadedWorker(1, "new"))
    await pool.sample(2)
    assert old.aborted == [attempts[index].id for index in (3, 4, 5, 7)]
    for _ in range(4):
        await cluster.next_attempt()
    assert cluster.tracker.stats() == {"open_requests": 8, "failovers": 0}


@on_a_fake_cluster
async def test_the_throughput_counts_computed_tokens_of_decode_workers(cluster):
    cluster.submit()
    attempt = await cluster.next_attempt()
    cluster.tracker.on_outputs([Output(attempt.id, 0, [7], 1), Output(attempt.id, 1, [8, 9], 1)])
    assert cluster.tracker.num_computed_tokens == 2 - 1 + 3
    cluster.workers[0].prefill_only = True
    cluster.tracker.on_outputs([Output(attempt.id, 3, [7], 1)])
    assert cluster.tracker.num_computed_tokens == 4


def test_a_refusal_is_logged_once_and_does_not_end_the_autoscaler(caplog):
    async def test(cluster):
        pool = FakePool(cluster, LoadedWorker(0, "a", running=4, waiting=9))
        pool.refusal = "the weights have changed"
        await pool.sample(7)
        assert pool.targets == [2, 2, 2]

    with caplog.at_level(logging.INFO, "shoal"):
        on_a_fake_cluster(test)()
    assert caplog.messages == ["Autoscaling cannot go from 1 to 2 workers: the weights have changed"]


@on_a_fake_cluster
async def test_requests_fail_only_if_no_worker_has_had_a_node_for_long(cluster):
    pool = FakePool(cluster, loading := LoadedWorker(0, "loading", state=WorkerState.STARTING), unplaced(1))
    cluster.workers = []
    _, received = cluster.submit()
    await pool.sample(20)
    loading.is_placed = False
    await pool.sample(5)
    assert received == []
    await pool.sample(1)
    assert isinstance(received[0], EngineError) and "no node for a new one in 6 s" in str(received[0])
    assert pool.targets == []


@pytest.mark.parametrize(("min_workers", "target"), [(1, 1), (2, 2)])
def test_a_roll_gives_up_the_added_workers_that_have_no_node(min_workers, target):
    cluster, config = SimpleNamespace(tracker=None), replace(CONFIG, min_workers=min_workers)
    retire_unplaced_workers(pool := FakePool(cluster, LoadedWorker(0, "a"), unplaced(1), unplaced(2), config=config))
    assert pool.targets == [target]


def test_a_roll_may_move_the_bounds_past_the_first_number_of_workers():
    assert rolled_config(replace(CONFIG, workers=1), {"min_workers": 3}).fewest_workers == 3


def test_it_starts_with_the_fewest_workers_and_the_most_must_fit_a_fixed_cluster(monkeypatch):
    for resources in ("cluster_resources", "available_resources"):
        monkeypatch.setattr(ray, resources, lambda: {"GPU": 3})
    assert Placement(replace(CONFIG, min_workers=2), None, is_private=False).num_workers == 2
    with pytest.raises(ConfigError, match=r"max_workers is too high: 4 worker\(s\) need a GPU each"):
        Placement(CONFIG, None, is_private=True)

"""The order of a roll's steps, on a fake pool; the settings that it may change; and the tracker's pins."""

import asyncio
from types import SimpleNamespace

import pytest

from shoal import ConfigError, EngineError, RequestError, SamplingParams
from shoal.cluster.supervision import changed_files
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.rolling_upgrade import RollingUpgrade, rolled_config
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import WorkerHandle, WorkerState
from shoal.cluster.supervision.worker_slot import WorkerSlot
from shoal.config import EngineConfig
from shoal.request import Request
from shoal.worker.loading.checkpoint import Checkpoint
from tests.cluster.supervision.test_request_tracker import FIRST, FakeWorker, on_a_fake_cluster


class FakePool:
    """Three workers, the first of them prefill-only. It records its steps, and fails the starts of those numbers."""

    def __init__(self, has_room, failing=()):
        config, placement = EngineConfig(model="m", prefill_workers=1), SimpleNamespace(has_spare_room=lambda: has_room)
        self.deployment, self.new = (Deployment(number, config, None, placement) for number in (0, 1))
        self.slots, self.steps, self.failing, self.num_starts = [], [], failing, 0
        for index in range(3):
            self._add(self.deployment, index == 0)

    @property
    def target_size(self):
        return len(self.slots)

    def _add(self, deployment, prefill_only):
        rank = min({0, 1, 2, 3} - {slot.worker.rank for slot in self.slots})
        slot = WorkerSlot(WorkerGroup([WorkerHandle(rank, 0, prefill_only, WorkerState.READY, deployment=deployment)]))
        self.slots.append(slot)

        def remove():
            self.steps.append(f"-{deployment.number}")
            self.slots.remove(slot)
            slot.removed.set()

        slot.group.stop_requested = SimpleNamespace(set=remove)
        return slot

    def move_to_rank(self, slot, rank):
        slot.worker.rank = rank

    async def start_worker(self, deployment, prefill_only, replaces=None):
        self.num_starts += 1
        if self.num_starts in self.failing:
            self.steps.append(f"!{deployment.number}")
            raise ConfigError("too large")
        self.steps.append(f"+{deployment.number}")
        return self._add(deployment, prefill_only)

    def scale(self, size):
        self.steps.append(f"scale {size}")

    def roll(self):
        asyncio.run(RollingUpgrade(self, self.new, lambda _: 0, drains_first=False).run())


@pytest.mark.parametrize(("has_room", "steps"), [(True, "+1 -0"), (False, "-0 +1")])
def test_one_worker_is_replaced_at_a_time_and_is_drained_first_if_there_is_no_room(has_room, steps):
    (pool := FakePool(has_room)).roll()
    assert pool.steps == steps.split() * 3 and pool.deployment is pool.new
    assert [(slot.worker.rank, slot.worker.prefill_only) for slot in pool.slots] == [(0, True), (1, False), (2, False)]


@pytest.mark.parametrize(
    ("has_room", "failing", "steps"),
    [(True, 1, "!1"), (False, 1, "-0 !1 +0"), (True, 2, "+1 -0 !1 +0 -1"), (False, 2, "-0 +1 -0 !1 +0 -1 +0")],
)
def test_a_failed_start_brings_the_old_workers_back(has_room, failing, steps):
    pool = FakePool(has_room, [failing])
    with pytest.raises(RequestError, match=r"did not start: too large\. The old workers go on"):
        pool.roll()
    assert pool.steps == steps.split() and pool.deployment.number == 0 and pool.deployment.takes_requests
    assert sorted((slot.deployment.number, slot.worker.prefill_only) for slot in pool.slots) == [(0, 0), (0, 0), (0, 1)]


def test_if_the_old_workers_cannot_come_back_those_that_are_ready_go_on():
    pool = FakePool(False, [3, 4])
    with pytest.raises(RequestError, match="Nor did an old one start again"):
        pool.roll()
    assert pool.steps[-3:] == ["!1", "!0", "scale 3"] and pool.deployment is pool.new


def test_a_roll_changes_only_the_given_settings_and_keeps_the_models_name():
    current = EngineConfig.from_dict({"model": "a", "revision": "v1", "max_num_seqs": 3, "host_cache_size": 64})
    rolled = rolled_config(current, {"model": "b", "kv_cache_config": {"dtype": "fp8"}})
    assert (rolled.model, rolled.revision, rolled.model_names, rolled.max_num_seqs) == ("b", None, ("a",), 3)
    assert (rolled.kv_cache_config.dtype, rolled.kv_cache_config.host_cache_size) == ("fp8", 64)


@pytest.mark.parametrize(
    ("current", "changes", "message"),
    [
        ({"expert_parallel": True}, {}, "under expert_parallel"),
        ({}, {"workers": 5}, "cannot change workers: use `shoal scale`"),
        ({}, {"tokens_per_block": 8}, "cannot change tokens_per_block"),
        ({}, {"kv_connector": "os:system"}, "cannot change kv_connector"),
        ({"placement_group": "a" * 36}, {"tensor_parallel_size": 2}, "cannot change tensor_parallel_size"),
        ({}, {"max_num_seq": 2}, "did you mean max_num_seqs"),
    ],
)
def test_what_a_roll_cannot_change_is_refused_by_name(current, changes, message):
    with pytest.raises(ConfigError, match=message):
        rolled_config(EngineConfig(model="m", **current), changes)


@on_a_fake_cluster
async def test_choices_share_a_deployment_and_only_those_without_output_leave_it(cluster):
    second = Deployment(1, FIRST.config, None, None, weight_version="new")
    cluster.workers[1] = FakeWorker(1, "second", deployment=second)

    async def route(requests, unsent):
        return [(next(w for w in cluster.workers if w.deployment.number == r.deployment), None, None) for r in requests]

    cluster.route, received = route, {parent: [] for parent in "abc"}
    for parent in "aabc":
        request = Request(parent, [1], SamplingParams(), 9, [], 0, parent_id=parent)
        cluster.tracker.submit(request, received[parent].append)
    on_new = [await cluster.next_attempt(1) for _ in range(2)]
    on_old = [await cluster.next_attempt(0) for _ in range(2)]
    assert [attempt.parent_id for attempt in on_new + on_old] == list("aabc")

    cluster.emit(on_old[0], 5)
    cluster.tracker.on_worker_lost(cluster.workers.pop(0), None)
    cluster.tracker.on_deployment_ended(FIRST)
    cluster.emit(await cluster.next_attempt(), 6)
    assert received["b"][0].weight_version == "default" and isinstance(received["b"][1], EngineError)
    assert [output.weight_version for output in received["c"]] == ["new"]


@on_a_fake_cluster
async def test_a_slow_reader_does_not_hold_up_the_last_old_worker(cluster):
    cluster.workers[0].deployment = old = Deployment(0, FIRST.config, None, None)
    del cluster.workers[1]
    tracked, _ = cluster.submit()
    cluster.emit(await cluster.next_attempt(), 5)
    cluster.tracker.pause(tracked)
    old.takes_requests = False
    assert cluster.tracker.finish_pinned(old) == 1
    resumed = await cluster.next_attempt()
    cluster.tracker.pause(tracked)
    cluster.emit(resumed, 6, finish_reason="length")
    assert cluster.tracker.finish_pinned(old) == 0


def test_a_weight_version_is_kept_only_for_the_same_weights_or_if_the_caller_gave_it():
    def version(weights, **fields):
        deployment = Deployment(1, None, Checkpoint("/m", None), None, "v1", **fields)
        deployment.model = SimpleNamespace(weights=weights, namespace=b"")
        deployment.follow_weights(b"old", "v1")
        return deployment.weight_version

    assert [version(b"old"), version(b"new"), version(b"new", has_given_version=True)] == ["v1", b"new".hex(), "v1"]


def test_files_that_were_written_and_take_long_to_hash_refuse_a_new_worker(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (weights := tmp_path / "model.safetensors").write_text("old")
    checkpoint = Checkpoint(str(tmp_path), None)
    deployment = Deployment(0, FIRST.config, checkpoint, None, file_versions=changed_files.file_versions(checkpoint))
    monkeypatch.setattr(changed_files, "_HASH_TIMEOUT_SECONDS", 0)
    asyncio.run(changed_files.require_same_files(deployment))
    weights.write_text("newer")
    with pytest.raises(RequestError, match="have been written since the workers loaded them"):
        asyncio.run(changed_files.require_same_files(deployment))

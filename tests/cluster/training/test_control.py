"""`TrainingControl` beside starting, dying and frozen workers, on a fake pool and without Ray."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from ray.exceptions import RayActorError

from shoal import EngineError, RequestError
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.rolling_upgrade import rolling
from shoal.cluster.supervision.worker_handle import WorkerState
from shoal.cluster.training import control
from shoal.config import EngineConfig
from shoal.training import PauseParams, UpdateParams
from tests.cluster.supervision.test_request_tracker import KILL, diagnose, on_a_fake_cluster


class Rig:
    """A control whose calls to workers are recorded in `calls`, and answered by `answers[method](group)`."""

    def __init__(self, cluster, patch):
        self.groups, self.calls, self.answers = [MagicMock(state=WorkerState.READY)], [], {}
        self.pool = SimpleNamespace(
            lock=asyncio.Lock(),
            may_start=asyncio.Event(),
            start_hooks=[],
            is_mixed=False,
            is_rolling=False,
            deployment=Deployment(0, EngineConfig(model="m"), MagicMock(), None),
            serving_groups=lambda: [group for group in self.groups if group.state is WorkerState.READY],
        )
        for name in ("call_leaders", "call_shards"):
            patch.setattr(control, name, self._call)
        patch.setattr(control, "read_json", lambda _: {})
        self.pool.deployment.model = SimpleNamespace(namespace=b"")
        self.control = control.TrainingControl(ExitStack(), self.pool, cluster.tracker)
        self.update = MagicMock(fingerprint=b"new")

    async def _call(self, group, method, *_):
        self.calls.append((method, self.groups.index(group)))
        return await self.answers[method](group) if method in self.answers else [set()]

    def start_update(self, mode="keep"):
        return asyncio.create_task(self.control.update_weights(self.update, UpdateParams(mode=mode)))

    async def until(self, call):
        while call not in self.calls:
            await asyncio.sleep(0)


def on_a_rig(test):
    async def with_rig(cluster):
        with pytest.MonkeyPatch.context() as patch:
            await test(cluster, Rig(cluster, patch))

    return on_a_fake_cluster(with_rig)


@on_a_rig
async def test_requests_run_while_a_starting_worker_holds_the_lock_and_while_it_stages(cluster, rig):
    async def stage_late(_):
        cluster.submit()
        await cluster.next_attempt()
        return [set()]

    async with rig.pool.lock:
        updating = rig.start_update()
        await rig.until(("stage_weights", 0))
        cluster.submit()
        await cluster.next_attempt()
        rig.answers["stage_weights"] = stage_late
        rig.groups.append(MagicMock(state=WorkerState.READY))
    assert await updating == "1" and ("commit_weights", 1) in rig.calls


@on_a_rig
async def test_an_update_that_waits_lets_a_replacement_in_to_finish_the_requests(cluster, rig):
    cluster.submit()
    await cluster.next_attempt()
    updating = rig.start_update("wait")
    while not cluster.submit()[0].is_held:
        await asyncio.sleep(0)
    rig.groups[0].state = WorkerState.DEAD
    async with rig.pool.lock:
        rig.groups.append(MagicMock(state=WorkerState.READY))
    await diagnose(cluster.replace_first_worker(), KILL)
    while ("pause", 1) not in rig.calls:
        await asyncio.sleep(0)
        if not cluster.workers[0].submitted.empty():
            assert rig.pool.deployment.weight_version == "default"
            cluster.emit(await cluster.next_attempt(), 7, finish_reason="stop")
    await updating
    assert rig.calls.index(("stage_weights", 1)) < rig.calls.index(("commit_weights", 1))


@on_a_rig
async def test_an_update_that_kills_every_worker_is_given_up(cluster, rig):
    async def die(_):
        asyncio.get_running_loop().call_later(0, rig.groups.append, MagicMock(state=WorkerState.READY))
        raise RayActorError

    rig.answers["stage_weights"] = die
    with pytest.raises(EngineError, match="workers keep dying"):
        await rig.start_update()
    assert rig.pool.deployment.weight_version == "default" and rig.update.discard.called


@on_a_rig
async def test_a_refused_update_is_freed_and_pauses_nothing(cluster, rig):
    async def refuse(_):
        return [{"extra"}]

    rig.answers["stage_weights"] = refuse
    with pytest.raises(RequestError, match="no tensor extra"):
        await rig.start_update()
    assert rig.update.discard.called and rig.calls == [("stage_weights", 0), ("discard_staged_weights", 0)]


@on_a_rig
async def test_a_shutdown_does_not_wait_for_a_frozen_worker(cluster, rig):
    before = asyncio.all_tasks()
    rig.answers = dict.fromkeys(("commit_weights", "resume", "discard_staged_weights"), lambda _: asyncio.Future())
    rig.start_update()
    await rig.until(("commit_weights", 0))
    for task in (started := asyncio.all_tasks() - before):
        task.cancel()
    await asyncio.wait(started)
    assert rig.calls[-1] == ("commit_weights", 0)


@on_a_rig
async def test_a_roll_and_a_trainers_calls_refuse_each_other_and_never_wait(cluster, rig):
    async def roll():
        with rolling(rig.pool):
            with pytest.raises(RequestError, match="a roll is in progress"):
                await rig.control.pause(PauseParams(mode="keep"))
            with pytest.raises(RequestError, match="a roll is in progress"):
                await rig.start_update()
        rig.calls.append("rolled")

    await rig.control.without_updates(roll)
    await rig.control.pause(PauseParams(mode="keep"))
    with pytest.raises(RequestError, match="paused: resume it first"):
        await rig.control.without_updates(roll)
    assert rig.calls == ["rolled"]

"""Which workers are retired and added when their number changes."""

import pytest

from shoal import RequestError
from shoal.cluster.messages import NodeInfo
from shoal.cluster.supervision.scaling import ScalingPlan, plan_scaling
from shoal.cluster.supervision.worker_handle import Shard, WorkerHandle, WorkerState
from shoal.config import EngineConfig


def plan(target, drain=None, starting=(), **settings):
    """The plan for four workers, of which the first `prefill_workers` are prefill-only."""
    config = EngineConfig(model="m", **settings)
    states = [WorkerState.STARTING if rank in starting else WorkerState.READY for rank in range(4)]
    workers = [
        WorkerHandle(rank, 0, rank < config.prefill_workers, state, deployment=None)
        for rank, state in enumerate(states)
    ]
    return plan_scaling(config, workers, target, drain)


def test_workers_that_are_not_ready_are_retired_first_and_then_the_highest_ranks():
    assert plan(2, starting=[1]) == ScalingPlan(retire=[1, 3], add=[])


def test_a_drained_worker_is_replaced_if_the_number_stays():
    assert plan(4, drain=1) == ScalingPlan(retire=[1], add=[False])


def test_a_prefill_worker_is_kept_even_while_it_is_not_ready():
    assert plan(2, starting=[0], prefill_workers=1) == ScalingPlan(retire=[2, 3], add=[])


def test_a_prefill_worker_that_is_drained_is_replaced_even_when_scaling_down():
    assert plan(3, drain=0, prefill_workers=1) == ScalingPlan(retire=[0, 3], add=[True])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": 1, "prefill_workers": 1}, "must be from 2 to 4096, not 1"),
        ({"target": 2, "drain": 9}, "no rank 9 to drain: the ranks are 0, 1, 2, 3"),
        ({"target": 2, "expert_parallel": True}, "fixed at start"),
    ],
)
def test_an_impossible_change_is_refused(arguments, message):
    with pytest.raises(RequestError, match=message):
        plan(**arguments)


def test_with_autoscaling_the_number_stays_within_the_bounds():
    assert plan(2, min_workers=2, max_workers=4).retire == [2, 3]
    for target in (1, 5):
        with pytest.raises(RequestError, match=f"autoscaling keeps from 2 to 4 workers, not {target}"):
            plan(target, min_workers=2, max_workers=4)


@pytest.mark.parametrize(("target", "retired"), [(5, [3]), (4, [0, 3]), (2, [0, 2, 3, 5])])
def test_with_autoscaling_whole_nodes_are_emptied(target, retired):
    shards = [Shard(None, node and NodeInfo(node, "", 1, 1)) for node in ("a", "b", "c", None, "b", "c")]
    workers = [WorkerHandle(rank, 0, deployment=None, shards=[shard]) for rank, shard in enumerate(shards)]
    assert plan_scaling(EngineConfig(model="m", max_workers=8), workers, target, None).retire == retired

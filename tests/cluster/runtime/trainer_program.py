"""A trainer's driver, which puts engines in its placement groups. Arguments: a cluster's address, and a model.

The cluster has one node, with two CPUs and two logical GPUs. The program fails if one of its checks does.
"""

import os
import signal
import sys
from contextlib import ExitStack

import pytest
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal import ConfigError, Engine, EngineError, SamplingParams
from shoal.cluster.runtime.placement import Placement
from shoal.config import EngineConfig
from tests.processes import wait_for

PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=1, logprobs=0)


def free_in(group, index, resource):
    return round(ray.available_resources().get(f"{resource}_group_{index}_{group.id.hex()}", 0), 4)


@ray.remote(num_cpus=0)
class Trainer:
    def gpu_ids(self):
        return ray.get_gpu_ids()

    def start_engine(self, model, **settings):
        variables = dict(os.environ)
        self.engine = Engine(model, **settings)
        assert dict(os.environ) == variables

    def call(self, method, *arguments, **keywords):
        return getattr(self.engine, method)(*arguments, **keywords)


def a_worker_shares_the_trainers_gpu():
    group = placement_group([{"GPU": 1}, {"GPU": 1}])
    trainer = Trainer.options(num_gpus=0.8, scheduling_strategy=PlacementGroupSchedulingStrategy(group, 1)).remote()
    config = EngineConfig(model="m", placement_group=group, gpus_per_worker=0.2, placement_group_bundle_indices=[1])
    with ExitStack() as cleanup:
        [worker] = Placement(config, None, False).create_actors(cleanup, "worker", 0, 1)
        assert [ray.get(worker.gpu.remote()).gpu_id] == ray.get(trainer.gpu_ids.remote())
        wait_for(lambda: (free_in(group, 0, "GPU"), free_in(group, 1, "GPU")) == (1, 0))
    wait_for(lambda: free_in(group, 1, "GPU") == 0.2)
    assert placement_group_table(group)["state"] == "CREATED"


def an_actor_holds_an_engine(model):
    group = placement_group([{"CPU": 1}, {"CPU": 1}])
    inside = PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True)
    trainer = Trainer.options(num_cpus=1, scheduling_strategy=inside).remote()
    ray.get(trainer.start_engine.remote(model, placement_group=group, placement_group_bundle_indices=[1]))

    def call(*arguments, **keywords):
        return ray.get(trainer.call.remote(*arguments, **keywords))

    def workers():
        return [(worker["rank"], worker["epoch"], worker["state"]) for worker in call("status")["workers"]]

    assert call("update_weights", model, version="new") == "new"
    answer = call("generate", "Hi", PARAMS)
    wait_for(lambda: free_in(group, 1, "CPU") == 0)
    os.kill(call("status")["workers"][0]["pid"], signal.SIGKILL)
    again = call("generate", "Hi", PARAMS)
    assert (again.choices, again.weight_version) == (answer.choices, "new")
    assert workers() == [(0, 1, "ready")]
    wait_for(lambda: free_in(group, 1, "CPU") == 0)

    ray.kill(trainer)
    wait_for(lambda: free_in(group, 1, "CPU") == 1)  # the workers end with the actor
    return group


def the_driver_holds_an_engine(model, group):
    with Engine(model, placement_group=group, placement_group_bundle_indices=[0]) as engine:
        engine.scale(1, drain=0)  # its successor needs the very bundle that it holds
        wait_for(lambda: [(each["rank"], each["state"]) for each in engine.status()["workers"]] == [(1, "ready")])
        assert engine.status()["workers"][0]["last_failure"] is None
        remove_placement_group(group)
        wait_for(lambda: engine.status()["workers"][0]["last_failure"])
        with pytest.raises(EngineError, match=r"no worker is left.*has been removed"):
            engine.generate("Hi", PARAMS)
    with pytest.raises(ConfigError, match="has been removed"):
        Engine(model, placement_group=group)
    with pytest.raises(ConfigError, match="is not in this Ray cluster"):
        Engine(model, placement_group="ab" * 18)
    assert ray.is_initialized()


if __name__ == "__main__":
    address, model = sys.argv[1:]
    ray.init(address)
    a_worker_shares_the_trainers_gpu()
    the_driver_holds_an_engine(model, an_actor_holds_an_engine(model))

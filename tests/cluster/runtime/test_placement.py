"""Placing and starting workers, mostly on a Ray cluster that is already running."""

import logging
import threading
from contextlib import ExitStack

import psutil
import pytest
import ray

from shoal import Client, ConfigError, Engine, SamplingParams
from shoal.cluster.messages import NodeInfo
from shoal.cluster.runtime import placement
from shoal.cluster.runtime.placement import create_actor
from shoal.cluster.runtime.ray_internals import waits_for_node
from shoal.cluster.supervision.startup import load_workers
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import Shard, WorkerHandle
from shoal.cluster.worker_actor.actor import WorkerActor
from shoal.config import EngineConfig
from shoal.worker.loading.checkpoint import Checkpoint
from tests.models import save_model
from tests.processes import Server, is_alive, shoal, wait_for
from tests.ray_nodes import RayNodes


@pytest.fixture(scope="module")
def cluster():
    """A head with no resources, and a node that claims to have a GPU."""
    with RayNodes(fake_gpus=1) as nodes:
        nodes.start_on_loopback({"num_cpus": 0, "num_gpus": 0}, {"num_cpus": 1, "num_gpus": 1})
        yield nodes


def generate(cluster, model, *flags):
    return shoal("generate", model, "Hi", "--ray-address", cluster.address, *flags, env=cluster.env)


@pytest.mark.slow
def test_it_waits_for_gpus_and_says_what_it_needs(cluster, tiny):
    for seconds in (4, 12, 36, 108):  # a busy machine may need longer to start the one worker that has a GPU
        result = generate(cluster, tiny, "--workers", 2, "--placement-timeout", seconds)
        if "0 of 2 worker(s) have started" not in result.stderr.splitlines()[-1]:
            break
    assert result.returncode == 1
    assert f"after {seconds} s, 1 of 2 worker(s) have started. Each needs 1 GPU; the cluster has 1" in result.stderr
    assert "set workers to 1, add nodes" in result.stderr


@pytest.mark.slow
def test_it_logs_its_progress_while_it_waits(shared_ray, tiny, monkeypatch, caplog):
    monkeypatch.setattr(placement, "_PROGRESS_LOG_SECONDS", 0.01)
    config = EngineConfig(model=str(tiny), device="cpu", placement_timeout=1)
    placer = placement.Placement(config, Checkpoint.pin(str(tiny), None), is_private=True)
    with ExitStack() as cleanup, caplog.at_level(logging.INFO, "shoal"):
        unplaceable = create_actor(cleanup, WorkerActor, config, None, "cpu", resources={"absent": 1})
        with pytest.raises(ConfigError, match="after 1 s, 0 of 1 worker"):
            placer.wait_until_placed([unplaceable.node_info.remote()])
    assert "Waiting: 0 of 1 worker(s) have started" in caplog.text


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use(cluster, tiny):
    assert "Ray found a GPU, but this torch cannot use it" in generate(cluster, tiny).stderr


@pytest.mark.slow
def test_it_runs_there_on_a_cpu_and_its_actors_die_with_it(cluster, tiny):
    with Server(tiny, "--ray-address", cluster.address, "--device", "cpu", env=cluster.env) as server:
        with Client(server.address) as client:
            assert len(client.generate("Hi", SamplingParams(max_tokens=5, ignore_eos=True)).token_ids) == 5
            status = client.status()
        assert "cpu kernels, exact: weights" in server.log
        actors = [psutil.Process(each["pid"]) for each in (status["controller"], *status["workers"])]
        assert not set(actors) & set(server.descendants())
        server.process.kill()
        wait_for(lambda: not any(map(is_alive, actors)))


def worker_groups(actors, nodes):
    shards = map(Shard, actors, nodes)
    return [WorkerGroup([WorkerHandle(rank, 0, shards=[shard], deployment=None)]) for rank, shard in enumerate(shards)]


@pytest.mark.slow
def test_a_worker_with_other_weights_is_refused(shared_ray, tiny, tmp_path):
    save_model(tmp_path, seed=1)
    config = EngineConfig(model=str(tiny))
    with ExitStack() as cleanup:
        checkpoints = [Checkpoint.pin(str(folder), None) for folder in (tiny, tmp_path)]
        actors = [create_actor(cleanup, WorkerActor, config, each, "cpu", num_cpus=0) for each in checkpoints]
        with pytest.raises(ConfigError, match=r"worker 1 on .* found other weights"):
            load_workers(config, worker_groups(actors, ray.get([actor.node_info.remote() for actor in actors])))


def test_host_pools_that_together_exceed_the_node_are_refused():
    config = EngineConfig.from_dict({"model": "m", "host_cache_size": "6GiB"})
    with pytest.raises(ConfigError, match=r"2 host pool\(s\) of 6GiB exceed the 10GiB .* host_cache_size to 2\.5GiB"):
        load_workers(config, worker_groups([None, None], [NodeInfo("one", "127.0.0.1", 2, 10 << 30)] * 2))


@pytest.mark.slow
def test_a_failed_start_leaves_no_actor(shared_ray, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    before = set(ray._private.state.actors())
    with pytest.raises(ConfigError, match="gpt2 is not supported"):
        Engine(tmp_path, model_impl="shoal")
    created = set(ray._private.state.actors()) - before
    assert created
    wait_for(lambda: all(ray._private.state.actors(actor)["State"] == "DEAD" for actor in created))


@pytest.mark.slow
def test_an_actor_waits_for_a_node_until_it_has_a_process_even_one_that_hangs(shared_ray):
    class Hanging:
        def __init__(self):
            threading.Event().wait()

        async def call(self):
            """This makes it an async actor, as workers are."""

    with ExitStack() as cleanup:
        unplaceable = create_actor(cleanup, Hanging, resources={"absent": 1})
        hanging = create_actor(cleanup, Hanging, num_cpus=0)
        wait_for(lambda: not waits_for_node(hanging))
        assert waits_for_node(unplaceable)
    wait_for(lambda: not waits_for_node(unplaceable))  # it is dead

"""What a worker's actor does only on a GPU: choose the card, keep a margin of memory, and report its progress."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import fields, replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray

from shoal.cluster.commands import encode_commands
from shoal.cluster.messages import WorkerInfo
from shoal.cluster.runtime.placement import create_actor
from shoal.cluster.supervision.startup import served_model
from shoal.cluster.supervision.worker_group import watch_heartbeats
from shoal.cluster.supervision.worker_handle import Shard
from shoal.cluster.worker_actor.actor import WorkerActor
from shoal.cluster.worker_actor.gpu_progress import GpuTimeBound, HostWorkClock
from shoal.cluster.worker_actor.margin import length_with_margin
from shoal.cluster.worker_actor.visible_gpus import AssignedGpu, set_visible_gpus
from shoal.config import EngineConfig
from shoal.request import Request, SamplingParams
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.spec import ModelSpec
from tests.gpu_access import VISIBLE_GPUS
from tests.processes import wait_for
from tests.ray_nodes import RayNodes
from tests.worker.memory.test_plan import LLAMA_8B


def test_a_shard_sees_its_own_gpu_first_and_none_of_another_node(monkeypatch):
    for name in VISIBLE_GPUS:
        monkeypatch.setenv(name, "0,1,2,3,4,5")
    group = [AssignedGpu("here", "4"), AssignedGpu("here", "1"), AssignedGpu("there", "0"), AssignedGpu("here", "5")]
    set_visible_gpus(group[1], group)
    assert [os.environ[name] for name in VISIBLE_GPUS] == ["1,4,5"] * 2


ON_FAKE_GPUS = """
import contextlib, json, os, sys
import ray
from shoal.cluster.runtime.placement import Placement
from shoal.config import EngineConfig
from tests.processes import wait_for

ray.init(sys.argv[1])

def create(tp_size):
    config = EngineConfig(model="m", tensor_parallel_size=tp_size)
    return Placement(config, None, False).create_actors(contextlib.ExitStack(), f"tp {tp_size}", 0, 1)

def report(_):
    return *ray.get_gpu_ids(), os.environ["CUDA_VISIBLE_DEVICES"]

actors = create(1) + create(2)
actors[2].load.remote(1, 1 << 30, actors[1:])  # it would end in an error, since the GPU is not real
wait_for(lambda: "," in ray.get(actors[2].__ray_call__.remote(report))[1])
print(json.dumps(ray.get([actor.__ray_call__.remote(report) for actor in actors])), file=open(sys.argv[2], "w"))
"""


@pytest.mark.slow
def test_actors_take_the_gpus_that_ray_assigned_though_ray_sets_no_variable(tmp_path):
    with RayNodes(fake_gpus=3) as nodes:
        nodes.env["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        nodes.start_on_loopback({"num_cpus": 0, "num_gpus": 3})
        command = [sys.executable, "-c", ON_FAKE_GPUS, nodes.address, tmp_path / "seen"]
        subprocess.run(command, cwd=Path(__file__).parents[3], env=nodes.env, check=True)
    (single, leader, follower), seen = zip(*json.loads((tmp_path / "seen").read_text()), strict=True)
    assert sorted((single, leader, follower)) == ["GPU-fake-0", "GPU-fake-1", "GPU-fake-2"]
    assert seen == (single, leader, f"{follower},{leader}")


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"max_position_embeddings": 131_072}))
    return ModelSpec.read(tmp_path)


def loaded(spec, free_bytes, **settings):
    """The info of a GPU worker that measured so many free bytes."""
    config = EngineConfig(model="m", **settings)
    plan = MemoryPlanner(config, spec, "cuda").plan(free_bytes)
    length, warning = length_with_margin(config, spec, SINGLE_PROCESS, plan)
    blank = WorkerInfo(*[None] * len(fields(WorkerInfo)))
    return replace(blank, max_model_len=plan.max_model_len, promised_model_len=length, margin_warning=warning)


def test_a_replacement_with_a_little_less_memory_holds_what_the_server_offers(llama):
    first, replacement = loaded(llama, 6 << 30), loaded(llama, (6 << 30) - (200 << 20))
    offered = served_model([loaded(llama, 8 << 30), first]).max_model_len
    assert 0.95 * first.max_model_len < offered <= replacement.max_model_len < first.max_model_len
    assert served_model([loaded(llama, 60 << 30)]).max_model_len == 131_072


def test_a_set_length_that_leaves_no_margin_is_served_with_a_warning(llama, caplog):
    info = loaded(llama, 6 << 30)
    with caplog.at_level(logging.WARNING, "shoal"):
        served_model([loaded(llama, 6 << 30, max_model_len=info.promised_model_len)])
        assert not caplog.text
        tight = served_model([loaded(llama, 6 << 30, max_model_len=info.max_model_len)])
    assert tight.max_model_len == info.max_model_len
    assert f"set max_model_len to {info.promised_model_len} or less" in caplog.text


def test_only_a_large_step_gets_longer_than_worker_timeout(llama):
    def seconds(*spans):
        running = [SimpleNamespace(num_computed_tokens=start, num_scheduled_tokens=end) for start, end in spans]
        return GpuTimeBound(16 * 10**9, llama.cache_specs, 1).seconds(running)

    assert seconds() == 0 and seconds(*[(4000, 4002)] * 256) < 2
    assert seconds((0, 8192)) == pytest.approx(20, abs=1)
    assert seconds((120_000, 128_192)) > 100


RUNNER = ("shoal.worker.execution.runner", "launch")


@pytest.mark.parametrize(
    ("stack", "uses_cpu", "advances"),
    [
        pytest.param([RUNNER, ("torch.cuda.streams", "synchronize")], True, False, id="spins in the driver"),
        pytest.param([RUNNER, ("triton.compiler.compiler", "compile")], False, True, id="waits for ptxas"),
        pytest.param([RUNNER, ("triton.runtime.build", "_build")], False, True, id="waits for the C compiler"),
        pytest.param([("shoal.worker.scheduling.grammar", "fill")], True, True, id="computes on the host"),
        pytest.param([("shoal.worker.distributed.groups", "receive")], False, False, id="waits for a peer"),
    ],
)
def test_the_host_work_clock(stack, uses_cpu, advances):
    arrived, released = threading.Event(), threading.Event()

    def call():
        arrived.set()
        released.wait()

    for module, function in reversed(stack):
        exec(f"def {function}(): inner()", names := {"__name__": module, "inner": call})
        call = names[function]
    (thread := threading.Thread(target=call, daemon=True)).start()
    arrived.wait()
    clock = HostWorkClock(thread, count(step=int(uses_cpu)).__next__)
    assert (clock() < clock()) == advances
    released.set()


def test_the_functions_that_the_host_work_clock_looks_for_exist():
    from shoal.worker.execution.runner import ModelRunner

    compiler, build = (pytest.importorskip(f"triton.{name}") for name in ("compiler.compiler", "runtime.build"))
    functions = (ModelRunner.launch, compiler.compile, build._build)
    names = [(function.__module__, function.__name__) for function in functions]
    assert names == [RUNNER, ("triton.compiler.compiler", "compile"), ("triton.runtime.build", "_build")]


@pytest.mark.slow
def test_a_worker_that_spins_in_its_runner_is_found_within_worker_timeout(shared_ray, tiny):
    class OnAHungGpu(WorkerActor):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._gpu = AssignedGpu("node", "GPU-fake")

        async def hang(self):
            from shoal.worker.models.decoder import Decoder

            Decoder.forward = lambda *_: any(False for _ in count())

    config = EngineConfig.from_dict({"model": str(tiny), "kv_max_tokens": 4096, "worker_timeout": 3})
    with ExitStack() as cleanup:
        actor = create_actor(cleanup, OnAHungGpu, config, Checkpoint.pin(str(tiny), None), "cpu", num_cpus=0)
        info = ray.get(actor.load.remote(1, 8 << 30))
        assert (info.promised_model_len, info.margin_warning) == (info.max_model_len, None)
        ray.get(actor.hang.remote())
        ray.get(actor.submit.remote(encode_commands([Request("r", [1, 2, 3], SamplingParams(), 5, [], 0)])))
        wait_for(lambda: ray.get(actor.heartbeat.remote()).max_gpu_seconds)
        failure = asyncio.run(watch_heartbeats([Shard(actor)], config))
    assert failure.gpu_hung and "seems to have hung" in failure.reason

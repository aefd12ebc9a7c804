"""Workers inside a caller's placement group, and on fractions of a GPU. The GPUs are only Ray's logical resources."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import ray

from shoal import ConfigError
from shoal.cluster.runtime import bundles, placement
from shoal.config import EngineConfig
from tests.ray_nodes import RayNodes

GROUP = "ab" * 18
GPU, CPU = {"GPU": 1.0, "CPU": 1.0}, {"CPU": 2.0}


@pytest.mark.slow
def test_engines_in_a_trainers_cluster(tiny):
    with RayNodes(fake_gpus=2) as nodes:
        nodes.start_on_loopback({"num_cpus": 2, "num_gpus": 2})
        command = [sys.executable, "-m", "tests.cluster.runtime.trainer_program", nodes.address, tiny]
        assert subprocess.run(command, cwd=Path(__file__).parents[3], env=nodes.env).returncode == 0


@pytest.fixture
def place(monkeypatch):
    """Makes a `Placement` on a cluster of four GPUs, in a group with these bundles. Its actors are their options."""
    for resources in ("cluster_resources", "available_resources"):
        monkeypatch.setattr(ray, resources, lambda: {"CPU": 8, "GPU": 4})
    monkeypatch.setattr(placement, "create_actor", lambda *_, **options: options)

    def make(sizes=None, indices=None, is_private=False, **settings):
        table = {"state": "CREATED", "bundles": dict(enumerate(sizes or ()))}
        monkeypatch.setattr(bundles, "placement_group_table", lambda _: table)
        group = {"placement_group": GROUP, "placement_group_bundle_indices": indices} if sizes else {}
        return placement.Placement(EngineConfig(model="m", **group, **settings), None, is_private)

    return make


def bundle_indices(placer, cleanup):
    return [
        each["scheduling_strategy"].placement_group_bundle_index for each in placer.create_actors(cleanup, "", 0, 1)
    ]


@pytest.mark.parametrize(
    ("sizes", "settings", "expected"),
    [
        ([CPU, GPU, GPU], {"gpus_per_worker": 0.2}, [[1], [2]]),
        ([CPU, GPU, GPU], {"workers": 1}, [[1]]),
        ([CPU, GPU], {"device": "cpu", "cpu_threads": 2}, [[0]]),
        ([CPU, GPU], {"indices": [0, 0]}, [[0], [0]]),  # on the CPU, though the cluster and the group have GPUs
        ([GPU] * 5, {"tensor_parallel_size": 2, "gpus_per_worker": 0.2}, [[0, 1], [2, 3]]),
        ([GPU] * 4, {"tensor_parallel_size": 2, "indices": [3, 1]}, [[3, 1]]),
        ([{"GPU": 2.0}], {"tensor_parallel_size": 2, "indices": [0, 0]}, [[0, 0]]),
        ([{"GPU": 0.3}], {"gpus_per_worker": 0.1, "indices": [0] * 3}, [[0]] * 3),
    ],
)
def test_the_bundles_of_each_worker(place, sizes, settings, expected):
    placer = place(sizes, **settings)
    assert [bundle_indices(placer, ExitStack()) for _ in range(placer.num_workers)] == expected


def test_a_replacement_takes_the_bundles_that_were_freed(place):
    placer, cleanups = place([GPU] * 3), [ExitStack() for _ in range(3)]
    assert [bundle_indices(placer, each) for each in cleanups] == [[0], [1], [2]]
    assert not placer.has_spare_room()
    cleanups[1].close()
    assert placer.has_spare_room() and bundle_indices(placer, ExitStack()) == [1]


def test_fractions_without_a_group(place):
    assert (place().num_workers, place(gpus_per_worker=0.2).num_workers) == (4, 1)
    [options] = place(is_private=True, gpus_per_worker=0.2, workers=20).create_actors(ExitStack(), "", 0, 1)
    assert options["num_gpus"] == 0.2


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        (
            [GPU, CPU],
            {"workers": 2},
            r"has bundles for 1 worker\(s\), not 2: each shard takes a bundle with at least 1 GPU",
        ),
        ([CPU], {"gpus_per_worker": 0.2}, "has bundles for 0 worker.* 0.2 GPU"),
        ([GPU], {"indices": [1]}, "has none at index 1"),
        ([GPU], {"indices": [0, 0], "gpus_per_worker": 0.6}, "bundle 0 .* has 1 GPU, but 2 process"),
        ([GPU] * 3, {"indices": [0, 1, 2], "tensor_parallel_size": 2}, "needs 2 for each worker, not 3"),
        ([GPU], {"indices": [0, 0], "tensor_parallel_size": 2, "gpus_per_worker": 0.5}, "NCCL refuses"),
        ([{"GPU": 0.2}] * 2, {"tensor_parallel_size": 2, "gpus_per_worker": 0.2}, "NCCL refuses"),
        ([GPU], {"indices": [0, 0], "expert_parallel": True, "gpus_per_worker": 0.2}, "NCCL refuses"),
        (None, {"tensor_parallel_size": 2, "gpus_per_worker": 0.2}, "NCCL refuses"),
        (None, {"is_private": True, "gpus_per_worker": 0.3, "workers": 13}, "need 0.3 GPUs each.* to 12 or fewer"),
        (None, {"gpus_per_worker": 0.2, "device": "cpu"}, "device cannot be cpu"),
        (None, {"gpus_per_worker": 2}, "gpus_per_worker must be a number from 0.001 to 1"),
        (None, {"placement_group": "mine"}, "must be a Ray placement group, or its id in hex"),
        (None, {"placement_group": [GPU]}, "must be a Ray placement group"),
        (None, {"placement_group_bundle_indices": [0]}, "needs placement_group"),
    ],
)
def test_what_cannot_be_placed_is_refused(place, sizes, settings, message):
    with pytest.raises(ConfigError, match=message):
        place(sizes, **settings)

"""When the memory plan has a packed copy of the weights, and how it shows one."""

import json
from dataclasses import replace

import pytest

from shoal.config import EngineConfig
from shoal.worker.build import plan_worker
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.spec import ModelSpec
from tests.worker.memory.test_plan import LLAMA_8B, printed_plan

GIB = 1 << 30
SMALL = {**LLAMA_8B, "num_hidden_layers": 2, "vocab_size": 1024}


def planner_for(folder, model, device="cpu", **settings):
    (folder / "config.json").write_text(json.dumps(model))
    return MemoryPlanner(EngineConfig(model=str(folder), **settings), ModelSpec.read(folder), device)


def test_the_command_shows_the_copy_and_can_leave_it_out(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    on_cpu = (tmp_path, "--device", "cpu", "--device-memory", "80GiB")
    packed, plain = printed_plan(*on_cpu), printed_plan(*on_cpu, "--no-packed-weights")
    assert packed.startswith("On a CPU: weights 14.9GiB + 10.4GiB for packed_weights; 54.")
    assert plain.startswith("On a CPU: weights 14.9GiB; 64.")
    assert packed.partition("free")[2] == plain.partition("free")[2]  # the KV pool is the same


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, {"dtype": "float16"}),
        ({}, {"kernels": "reference"}),
        ({}, {"device": "cuda"}),
        ({"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 512}, {}),
    ],
    ids=["float16", "reference", "gpu", "encoder-only"],
)
def test_no_copy_is_planned_where_none_would_be_read(tmp_path, changes, settings):
    plan = planner_for(tmp_path, SMALL | changes, **settings).plan(80 * GIB)
    assert plan.has_room_for_packed_weights and plan.packed_bytes == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
        {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}},
    ],
    ids=["experts", "awq"],
)
def test_experts_and_quantised_matrices_are_not_counted(tmp_path, changes):
    plan = planner_for(tmp_path, SMALL | changes).plan(80 * GIB)
    assert 0 < plan.packed_bytes < plan.weight_bytes / 10


def test_a_copy_leaves_room_in_the_workers_share_for_a_second_set_of_weights(tmp_path):
    planner = planner_for(tmp_path, SMALL, max_num_seqs=4)
    plans = [planner.plan(planner.estimate_free_bytes(halves * GIB // 2)) for halves in range(3, 16)]
    assert not plans[0].packed_bytes and plans[-1].packed_bytes
    for plan in (plan for plan in plans if plan.packed_bytes):
        assert plan.free_bytes - plan.device_bytes - plan.packed_bytes >= plan.weight_bytes + plan.packed_bytes


def test_a_draft_models_weights_need_room_and_get_a_copy_too(tiny):
    config = EngineConfig(model=str(tiny), device="cpu", dtype="bfloat16")
    alone, drafted = (
        plan_worker(each, Checkpoint.from_config(each), 8 << 30)[1]
        for each in (config, replace(config, speculative_model=str(tiny)))
    )
    assert drafted.packable_bytes == 2 * alone.packable_bytes > 0
    tight = replace(drafted, free_bytes=drafted.device_bytes + 3 * drafted.weight_bytes)
    assert not tight.has_room_for_packed_weights and replace(tight, draft=None).has_room_for_packed_weights

"""Default limits are lowered to fit the memory, and limits that were set are not."""

import json
import re

import pytest
import torch

from shoal import ConfigError
from shoal.config import EngineConfig
from shoal.worker.build import build_worker, plan_worker
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.memory.limits import next_lower
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.spec import ModelSpec
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.memory.test_plan import LLAMA_8B, printed_plan

GIB = 1 << 30
HYBRID_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262_144,
    "dtype": "bfloat16",
}


def config_only(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def gpu_plan(folder, memory, **settings):
    return plan_worker(EngineConfig(model=str(folder), **settings), Checkpoint.pin(str(folder), None), memory)[1]


def test_the_steps_by_which_a_default_is_lowered():
    assert [next_lower(limit) for limit in (256, 192, 100, 6, 4, 3, 2, 1)] == [192, 128, 96, 4, 3, 2, 1, 0]


def test_a_large_hybrid_model_fits_by_default_and_says_so(tmp_path):
    plan = gpu_plan(config_only(tmp_path, HYBRID_27B), 80 * GIB)
    assert plan.max_model_len == 262_144 and 16 <= plan.max_num_seqs < 256
    assert str(plan).endswith(f"lowered to fit: max_num_seqs from 256 to {plan.max_num_seqs}")
    with pytest.raises(ConfigError, match=r"states of 256 requests.* Set --max-num-seqs \d+ or less"):
        gpu_plan(tmp_path, 80 * GIB, max_num_seqs=256)


def test_a_gpu_that_measures_less_than_the_estimate_lowers_the_default_further(tmp_path):
    spec = ModelSpec.read(config_only(tmp_path, HYBRID_27B))
    planner = MemoryPlanner(EngineConfig(model="m"), spec, "cuda").fit(80 * GIB)
    estimate = planner.estimate_free_bytes(80 * GIB)
    assert planner.plan(estimate).max_num_seqs == planner.limits.max_num_seqs
    assert planner.plan(estimate // 2).max_num_seqs < planner.limits.max_num_seqs


def test_a_replacement_with_any_more_memory_holds_the_same_length(tmp_path):
    planner = MemoryPlanner(EngineConfig(model="m"), ModelSpec.read(config_only(tmp_path, HYBRID_27B)), "cuda")

    def length(memory, min_model_len=1):
        fitted = planner.fit(memory, min_model_len)
        return fitted.plan(fitted.estimate_free_bytes(memory)).max_model_len

    sizes = range(53 * GIB, 59 * GIB, GIB // 4)
    lengths = [length(size) for size in sizes]
    assert lengths != sorted(lengths)  # more memory went to higher limits
    assert all(length(size, offered) >= offered for size, offered in zip(sizes[1:], lengths, strict=False))


def test_activations_give_way_unless_their_limits_were_set(tmp_path):
    plan = gpu_plan(config_only(tmp_path, LLAMA_8B), 16 * GIB)
    assert {"max_num_seqs", "max_num_batched_tokens"} <= {name for name, _, _ in plan.lowered}
    assert gpu_plan(tmp_path, 16 * GIB, max_num_seqs=256).max_num_seqs == 256
    assert gpu_plan(tmp_path, 80 * GIB).lowered == ()
    with pytest.raises(ConfigError, match=r"steps need .* The least --tensor-parallel-size that fits is 2$"):
        gpu_plan(tmp_path, 16 * GIB, max_num_batched_tokens=8192)


def test_the_advice_says_if_the_least_size_shortens_requests_and_which_does_not(tmp_path):
    config_only(tmp_path, LLAMA_8B | {"max_position_embeddings": 131_072})
    length = gpu_plan(tmp_path, 9 * GIB, tensor_parallel_size=2).max_model_len
    assert length < 131_072 == gpu_plan(tmp_path, 9 * GIB, tensor_parallel_size=8).max_model_len
    with pytest.raises(ConfigError, match=f"fits is 2, for requests of up to {length:,} tokens; 8 holds 131,072$"):
        gpu_plan(tmp_path, 9 * GIB)


def test_a_model_that_is_too_large_is_told_the_least_size_that_fits(tmp_path):
    with pytest.raises(ConfigError, match=r"the weights take .* The least --tensor-parallel-size that fits is 4$"):
        gpu_plan(config_only(tmp_path, LLAMA_8B), 6 * GIB)
    with pytest.raises(ConfigError, match=r"that fits is 4$"):
        gpu_plan(tmp_path, 6 * GIB, tensor_parallel_size=2)
    assert gpu_plan(tmp_path, 6 * GIB, tensor_parallel_size=4).max_model_len == 8192
    with pytest.raises(ConfigError, match=r"No --tensor-parallel-size fits$"):
        gpu_plan(tmp_path, GIB // 4)


def test_a_worker_lowers_the_defaults_as_the_command_does(hybrid):
    config = EngineConfig(model=str(hybrid))
    worker = build_worker(config, Checkpoint.pin(config.model, None), torch.device("cpu"), host_memory=3 << 20)
    printed = printed_plan(hybrid, "--device", "cpu", "--device-memory", "3MiB")
    assert printed == f"On a CPU: {worker.plan}\n"
    assert int(re.search(r"max_num_seqs from 64 to (\d+)", printed)[1]) == worker.max_num_seqs


@pytest.mark.parametrize("cap", [150_000, 400_000])
def test_more_requests_than_the_lowered_limit_take_turns(hybrid, cap):
    driver = Driver(hybrid, kv_max_tokens=None, max_gpu_total_bytes=cap)
    prompts = [random_tokens(5, seed) for seed in range(driver.worker.max_num_seqs + 3)]
    assert driver.worker.max_num_seqs < 64 and driver.worker.plan.device_bytes <= cap
    assert driver.run(*(request(x, 3) for x in prompts)) == Driver(hybrid).run(*(request(x, 3) for x in prompts))

"""Loading other weights into a model that has run: in place, so that its captured graphs stay valid."""

import pytest
import torch

from shoal.errors import ConfigError
from shoal.kernels.reference import ReferenceOps
from shoal.worker.loading.load import build_model
from shoal.worker.loading.weights import SafetensorsWeights
from shoal.worker.models.spec import ModelSpec
from tests.models import FAMILIES, save_model, slow_except
from tests.worker.comparison import PROMPT, read_tensors, write_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, request
from tests.worker.loading.test_fp8_checkpoints import CPU, Fp8KeepingOps, save_fp8, tensors_in


def weights_in(folder):
    return SafetensorsWeights([folder / "model.safetensors"])


def loaded_model(folder, ops):
    model = build_model(ModelSpec.read(folder), ops, max_model_len=64, max_num_tokens=0)
    model.load_weights(weights_in(folder))
    return model


def assert_reload_equals_a_fresh_start(start, first, second):
    """`start(folder)` gives a function that runs one request, and the runners behind it."""
    ask, runners = start(first)
    before = ask()
    addresses = [[x.data_ptr() for x in tensors_in(runner.model)] for runner in runners]
    for runner in runners:
        runner.model.load_weights(weights_in(second))
    assert addresses == [[x.data_ptr() for x in tensors_in(runner.model)] for runner in runners]
    assert ask() == start(second)[0]() != before


def start_single(folder):
    driver = Driver(folder, enable_block_reuse=False)
    assert driver.worker.runner.graphs.capture_sizes
    return lambda: driver.ask(PROMPT[:40]), [driver.worker.runner]


def start_sharded(folder):
    sharded = Sharded(folder, 2, 2, enable_block_reuse=False)
    return lambda: sharded.run([request(PROMPT[:40])]), [process.runner for process in sharded.processes]


@pytest.mark.parametrize("family", slow_except(FAMILIES, "qwen2", "deepseek_v3", "qwen3_next", "t5"))
def test_captured_graphs_compute_with_the_new_weights(tmp_path, family):
    for seed in (0, 1):
        save_model(tmp_path / str(seed), family, seed=seed)
    assert_reload_equals_a_fresh_start(start_single, tmp_path / "0", tmp_path / "1")


def test_under_tensor_and_expert_parallelism(tmp_path):
    for seed in (0, 1):
        save_model(tmp_path / str(seed), "qwen3_next", seed=seed)
    assert_reload_equals_a_fresh_start(start_sharded, tmp_path / "0", tmp_path / "1")


def test_fp8_weights_whether_dequantised_or_kept(tmp_path):
    first, second = tmp_path / "0", tmp_path / "1"
    for seed, folder in enumerate((first, second)):
        save_fp8(folder, "deepseek_v3", "deepseek", seed=seed)
    assert_reload_equals_a_fresh_start(start_single, first, second)
    model, fresh = (loaded_model(folder, Fp8KeepingOps(CPU, torch.bfloat16)) for folder in (first, second))
    held = tensors_in(model)
    assert any(tensor.dtype == torch.uint8 for tensor in held)
    model.load_weights(weights_in(second))
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(held, tensors_in(fresh), strict=True))


def test_what_cannot_change_in_place_is_refused(tiny, tmp_path):
    save_fp8(tmp_path, "llama", "channel")
    with pytest.raises(ConfigError, match=r"q_proj .* cannot be replaced in place"):
        loaded_model(tmp_path, Fp8KeepingOps(CPU, torch.bfloat16)).load_weights(weights_in(tiny))
    write_tensors(tmp_path, read_tensors(tiny) | {"model.layers.1.self_attn.k_scale": torch.tensor(0.5)})
    with pytest.raises(ConfigError, match=r"KV cache scales of model\.layers\.1\.self_attn cannot change"):
        loaded_model(tiny, ReferenceOps(CPU, torch.float32)).load_weights(weights_in(tmp_path))


def test_a_model_does_not_run_before_its_weights_are_loaded(tiny):
    model = build_model(ModelSpec.read(tiny), ReferenceOps(CPU, torch.float32), max_model_len=8, max_num_tokens=1)
    with pytest.raises(RuntimeError, match="lm_head has no weights"):
        model.compute_logits(model.hidden_states, torch.empty(1, 259))

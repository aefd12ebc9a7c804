"""The families that reorder, share or transpose their weights at load, with those weights quantised."""

import pytest
import torch

from tests.models import save_model, slow_except
from tests.worker.comparison import PROMPT, edit_config, error_on_prompt, largest_error, read_tensors, write_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, request
from tests.worker.loading import test_fp8_checkpoints
from tests.worker.loading.test_fp8_checkpoints import save_fp8

LEFT_ALONE = r"lm_head|.*\.(embed_tokens|gate|router(\.proj|\.layer)?|\w+_bias)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("gemma4_text", "block"),
        ("phi3", "channel"),
        ("ministral3", "fp8-tensor"),
        ("minimax_m2", "deepseek"),
        ("granitemoehybrid", "channel"),
    ],
)
def test_whole_and_sharded(tmp_path, family, scheme):
    reference, prompt = save_fp8(tmp_path, family, scheme, left_alone=LEFT_ALONE), PROMPT[:50]
    assert error_on_prompt(Driver(tmp_path), reference, prompt) < 1e-3
    [answer] = Sharded(tmp_path, 2).run([request(prompt)])
    assert largest_error(answer, reference, prompt) < 1e-3


@pytest.mark.slow
def test_the_scales_of_transposed_experts_are_transposed_too(tmp_path, monkeypatch):
    monkeypatch.setattr(test_fp8_checkpoints, "BLOCK", (32, 32))
    reference = save_fp8(tmp_path, "llama4_text", "deepseek", left_alone=LEFT_ALONE)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:50]) < 1e-3


def as_modelopt_stack(name, weight, algorithm):
    """Random tensors as ModelOpt exports a stack of [experts, inputs, outputs], and the weight that they stand for."""
    experts, inputs, outputs = weight.shape
    if algorithm == "FP8":
        codes, scale = (weight * 100).to(torch.float8_e4m3fn), torch.tensor(0.01)
        return {name: codes, f"{name}_weight_scale": scale}, codes.float() * scale
    codes, scale = torch.randint(16, weight.shape, dtype=torch.uint8), torch.tensor(0.02)
    scales = (torch.rand(experts, inputs // 16, outputs) + 1).to(torch.float8_e4m3fn)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat((magnitudes, -magnitudes))[codes.long()] * scales.float().repeat_interleave(16, 1) * scale
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    return {name: packed, f"{name}_weight_scale": scales, f"{name}_weight_scale_2": scale}, values


@pytest.mark.parametrize("algorithm", slow_except(["FP8", "NVFP4"], "NVFP4"))
@pytest.mark.parametrize("family", slow_except(["llama4_text", "gpt_oss"], "llama4_text"))
def test_modelopts_stacked_experts(tmp_path, family, algorithm):
    reference = save_model(tmp_path, family, hidden_size=64, intermediate_size=96)
    tensors, prompt = read_tensors(tmp_path), PROMPT[:20]
    stacks = {name: weight for name, weight in reference.named_parameters() if weight.ndim == 3}
    assert stacks and stacks.keys() < tensors.keys()
    for name, weight in stacks.items():
        stored, weight.data = as_modelopt_stack(name, weight.data, algorithm)
        tensors |= stored
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": algorithm})
    assert error_on_prompt(Driver(tmp_path), reference, prompt) < 5e-3  # 4-bit layers round their inputs
    [answer] = Sharded(tmp_path, 2).run([request(prompt)])
    assert largest_error(answer, reference, prompt) < 5e-3

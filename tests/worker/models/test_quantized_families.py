"""The families that reorder, share or transpose their weights at load, with those weights in FP8."""

import pytest

from tests.worker.comparison import PROMPT, edit_config, error_on_prompt, largest_error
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

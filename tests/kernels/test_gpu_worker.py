"""A small model through the Triton ops in a whole worker, with two steps in flight as on a GPU."""

import pytest
import torch

from shoal.kernels.reference import ReferenceOps
from tests.kernels.gpu_backend import DEVICE, triton_ops
from tests.models import save_model
from tests.worker.driver import Driver, random_tokens, request

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, benchmarks/gpu_check.py does this")

PROMPT = random_tokens(11)


def converse(driver):
    """Chunks, a mixed step and decode steps; then a hit that ends inside a page."""
    sampled = request(random_tokens(2, seed=1), 3, temperature=0.9, top_k=20, seed=3, frequency_penalty=0.5)
    return [*driver.run(sampled, request(PROMPT, 2, prompt_logprobs=0)), driver.ask([*PROMPT[:6], 7], 1)]


def test_tokens_and_logprobs_match_the_reference(tmp_path):
    widths = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_model(tmp_path, "qwen3", attention_bias=True, **widths)
    settings = {"tokens_per_block": 4, "max_num_batched_tokens": 8, "kv_max_tokens": 64}
    expected = converse(Driver(tmp_path, ops=ReferenceOps(DEVICE, torch.float32), **settings))

    driver = Driver(tmp_path, ops=triton_ops(torch.float32), **settings)
    assert driver.worker.loop._depth == 1
    driver.worker.loop._depth = 2
    actual = converse(driver)

    assert actual[-1].cached_tokens == 6
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.tokens == theirs.tokens
        got, wanted = ([x.logprob for x in each.prompt_logprobs + each.logprobs] for each in (ours, theirs))
        assert got == pytest.approx(wanted, abs=1e-4)

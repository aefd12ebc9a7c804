"""Logprobs under an adapter against PEFT's, for each layer kind, option, sharding and weight format."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from shoal.kernels.reference import ReferenceOps
from tests.adapters import load_adapter, save_adapter, with_lora
from tests.kernels.gpu_backend import DEVICE, triton_ops
from tests.models import FAMILIES, VOCABULARY, randomise, save_model, slow_except
from tests.worker.comparison import largest_error
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.quantized.checkpoints import save_quantized

PROMPT = random_tokens(50)
TOLERANCE = 1e-3


def scored(lora, prompt=PROMPT, max_tokens=4, *, has_encoder=False):
    return with_lora(request(prompt, max_tokens, prompt_logprobs=None if has_encoder else 3), lora)


def assert_matches(answer, adapted, prompt=PROMPT, tolerance=TOLERANCE):
    """The answer is that of PEFT's model, and far from that of its base model."""
    assert largest_error(answer, adapted.get_base_model(), prompt) < tolerance
    with adapted.disable_adapter():
        assert largest_error(answer, adapted.get_base_model(), prompt) > max(0.2, 3 * tolerance)


@pytest.mark.parametrize("family", slow_except(FAMILIES, "llama", "deepseek_v3", "qwen3_next", "t5"))
def test_every_family(family, tmp_path):
    adapted = save_adapter(tmp_path / "adapter", save_model(tmp_path, family))
    driver = Driver(tmp_path, enable_lora=True, dtype="float32", max_num_batched_tokens=32)
    lora = load_adapter(tmp_path / "adapter", driver.worker)
    has_encoder = family == "t5"
    plain, answer = driver.run(*(scored(each, has_encoder=has_encoder) for each in (None, lora)))
    assert_matches(answer, adapted)
    with adapted.disable_adapter():
        assert largest_error(plain, adapted.get_base_model(), PROMPT) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "r": 20, "use_rslora": True, "lora_dropout": 0.5},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "lora_alpha": 16},
        {"rank_pattern": {"v_proj": 17, r"0\.mlp\.gate_proj": 2}, "alpha_pattern": {"^model.layers.1.*o_proj": 20}},
    ],
    ids=["rslora", "some-layers", "patterns"],
)
def test_peft_options(tiny, llama, options, tmp_path):
    adapted, driver = save_adapter(tmp_path, llama, **options), Driver(tiny, enable_lora=True, max_lora_rank=20)
    assert_matches(*driver.run(scored(load_adapter(tmp_path, driver.worker))), adapted)


@pytest.mark.parametrize(
    "fixture", slow_except(["mixed", "gptq-act-order", "gptq-mixed", "modelopt-fp8", "nvfp4"], "mixed")
)
def test_quantized_base_weights(fixture, tmp_path):
    adapted = save_adapter(tmp_path / "adapter", save_quantized(tmp_path, fixture))
    driver = Driver(tmp_path, enable_lora=True)
    plain, answer = driver.run(scored(None), scored(load_adapter(tmp_path / "adapter", driver.worker)))
    assert_matches(answer, adapted, tolerance=5e-3)  # the CPU rounds a quantised layer's inputs to 16-bit integers
    assert [plain] == Driver(tmp_path).run(scored(None))


def test_an_embedding_model(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = randomise(AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=VOCABULARY, **sizes)))
    model.save_pretrained(tmp_path)
    adapted, driver = save_adapter(tmp_path / "adapter", model), Driver(tmp_path, enable_lora=True)
    lora = load_adapter(tmp_path / "adapter", driver.worker)
    answers = driver.run(*(replace(request(PROMPT, 0), pooled=(0, 50), lora=each) for each in (lora, None)))
    with torch.no_grad():
        expected = [each(torch.tensor([PROMPT])).last_hidden_state[0].mean(0).numpy() for each in (adapted, model)]
    assert np.abs(expected[0] - expected[1]).max() > 0.05
    for answer, mean in zip(answers, expected, strict=True):
        assert np.frombuffer(answer.embedding, "<f4") == pytest.approx(mean, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "tp_size", "ep_size"),
    [
        ("llama", 2, 1),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("phi3", 2, 1), ("qwen3_next", 2, 2)]),
    ],
)
def test_sharded(family, tp_size, ep_size, tmp_path):
    overrides = {"num_key_value_heads": 1} if family == "llama" else {}  # which both shards then hold
    adapted = save_adapter(tmp_path / "adapter", save_model(tmp_path, family, **overrides))
    sharded = Sharded(tmp_path, tp_size, ep_size, enable_lora=True)
    lora = load_adapter(tmp_path / "adapter", *sharded.processes)
    [alone] = sharded.run([scored(lora)])
    assert_matches(alone, adapted)
    assert sharded.run([scored(None), scored(lora)])[1] == alone


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_other_backends(backend, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    adapted = save_adapter(tmp_path / "adapter", save_model(tmp_path, num_hidden_layers=1, **sizes), lora_alpha=16)
    if backend == "triton" and DEVICE.type != "cpu":
        pytest.skip("the driver runs on the CPU")
    ops = triton_ops(torch.float32) if backend == "triton" else ReferenceOps(torch.device("cpu"), torch.float32)
    driver = Driver(tmp_path, ops=ops, enable_lora=True, max_loras=2, max_num_seqs=2, max_model_len=32)
    _, answer = driver.run(
        scored(None, PROMPT[:2], 2), scored(load_adapter(tmp_path / "adapter", driver.worker), PROMPT[:5], 2)
    )
    assert_matches(answer, adapted, PROMPT[:5])


@pytest.mark.slow
def test_a_real_model(real, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(real, dtype=torch.float32)
    adapted = save_adapter(tmp_path, model, r=16, lora_alpha=2, target_modules="all-linear")
    driver = Driver(real, enable_lora=True, max_loras=1, dtype="float32", kv_max_tokens=256)
    assert_matches(*driver.run(scored(load_adapter(tmp_path, driver.worker))), adapted)

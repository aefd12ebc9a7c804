"""Every supported model against transformers' own."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal.kernels.reference import ReferenceOps
from tests.models import save_model
from tests.worker.driver import Driver, random_tokens

PROMPT = random_tokens(300)  # past a page's edge, and an attention segment's


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10_000.0, **values}}


FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-sharded": ("llama", {"max_shard_size": "100KB"}),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-dynamic": ("llama", rope("dynamic", factor=2.0)),
    "llama-yarn": ("llama", rope("yarn", factor=8.0, original_max_position_embeddings=256)),
    "llama-llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128),
    ),
    "llama-longrope": (
        "llama",
        rope(
            "longrope",
            factor=16.0,
            short_factor=[1.0] * 8,
            long_factor=[1.0 + i for i in range(8)],
            original_max_position_embeddings=128,
        ),
    ),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 24}),
}


def largest_error(answer, reference, prompt, **arguments):
    tokens = torch.tensor([prompt + answer.tokens])
    with torch.no_grad():
        expected = reference(tokens, **arguments).logits[0, :-1].float().log_softmax(-1)
    scores = answer.prompt_logprobs + answer.logprobs
    assert [score.token_id for score in scores] == tokens[0, 1:].tolist()
    return max(
        abs(value - row[token].item())
        for score, row in zip(scores, expected, strict=True)
        for token, value in [(score.token_id, score.logprob), *score.top]
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_match_transformers(tmp_path, name):
    family, overrides = FAMILIES[name]
    reference = save_model(tmp_path, family, **overrides)
    assert ("sharded" in name) == (len(list(tmp_path.glob("*.safetensors"))) > 1)
    driver = Driver(tmp_path, max_num_batched_tokens=128)
    assert driver.worker.ops.name == "cpu"
    assert largest_error(driver.ask(PROMPT, prompt_logprobs=2), reference, PROMPT) < 1e-3


def test_the_comparison_notices_a_wrong_mask(tmp_path):
    reference = save_model(tmp_path)
    answer = Driver(tmp_path).ask(PROMPT, prompt_logprobs=0)
    mask = torch.ones(1, len(PROMPT) + len(answer.tokens))
    mask[0, 100] = 0
    assert largest_error(answer, reference, PROMPT, attention_mask=mask) > 0.1


def test_the_reference_ops_match_transformers(tmp_path):
    reference = save_model(tmp_path, "qwen3")
    driver = Driver(tmp_path, ops=ReferenceOps(torch.device("cpu"), torch.float32), max_num_batched_tokens=128)
    assert largest_error(driver.ask(PROMPT, prompt_logprobs=2), reference, PROMPT) < 1e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_no_further_off_than_in_transformers(tmp_path, dtype):
    reference = save_model(tmp_path)
    answer = Driver(tmp_path, dtype=dtype).ask(PROMPT, prompt_logprobs=2)
    halved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    tokens = torch.tensor([PROMPT])
    with torch.no_grad():
        theirs = (halved(tokens).logits.float().log_softmax(-1) - reference(tokens).logits.log_softmax(-1)).abs().max()
    assert 1e-4 < largest_error(answer, reference, PROMPT) < theirs


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text())))
    first, second = (Driver(tmp_path, load_format="dummy").ask(PROMPT) for _ in range(2))
    assert first == second != Driver(tiny).ask(PROMPT)


def test_the_real_model_is_greedy_as_in_transformers(real):
    messages = [{"role": "user", "content": "Why do fish swim in shoals?"}]
    prompt = AutoTokenizer.from_pretrained(real).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reference = AutoModelForCausalLM.from_pretrained(real, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, len(prompt) :]
    answer = Driver(real, dtype="float32").ask(prompt, 40, prompt_logprobs=2)
    assert answer.tokens == expected.tolist()
    assert largest_error(answer, reference, prompt) < 1e-3

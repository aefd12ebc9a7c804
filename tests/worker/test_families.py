"""Every supported model against transformers' own."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from shoal.kernels.reference import ReferenceOps
from shoal.worker.checkpoint import Checkpoint
from tests.models import FAMILIES, REAL_T5, WINDOW, save_model
from tests.worker.comparison import PROMPT, edit_config, error_on_prompt, errors, largest_error
from tests.worker.driver import Driver, random_tokens, request

# Around a snapshot's distance from the prompt's end, a page, the window, and where a page leaves the window.
EDGES = (1, 2, *(edge + offset for edge in (16, 32, WINDOW, 32 + 16, 32 + WINDOW) for offset in (-1, 0, 1)), 255)


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10_000.0, **values}}


YARN = {"factor": 8.0, "original_max_position_embeddings": 256}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
VARIANTS = {
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-sharded": ("llama", {"max_shard_size": "100KB"}),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-dynamic": ("llama", rope("dynamic", factor=2.0)),
    "llama-yarn": ("llama", rope("yarn", **YARN)),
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
    "qwen2-windows": ("qwen2", SOME_WINDOWS),
    "qwen3-windows": ("qwen3", SOME_WINDOWS | {"head_dim": 24}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "deepseek_v2-grouped": (
        "deepseek_v2",
        {"q_lora_rank": 32, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
        | {"routed_scaling_factor": 3.0, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    ),
    "deepseek_v2-yarn": ("deepseek_v2", rope("yarn", mscale=0.707, mscale_all_dim=0.707, **YARN)),
    "deepseek_v3-yarn": ("deepseek_v3", rope("yarn", mscale=1.0, mscale_all_dim=0.5, **YARN)),
    "deepseek_v3-plain": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1},
    ),
    "qwen3_moe-sparse": ("qwen3_moe", SOME_WINDOWS | {"norm_topk_prob": False, "decoder_sparse_step": 2}),
    "qwen3_next-biased": ("qwen3_next", {"attention_bias": True, "mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen3_5_text-yarn": ("qwen3_5_text", rope("yarn", **YARN) | {"tie_word_embeddings": True}),
    "t5-relu": ("t5", {"feed_forward_proj": "relu"}),
    "t5-unscaled": ("t5", {"tie_word_embeddings": False, "relative_attention_max_distance": 20}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_match_transformers(tmp_path, name):
    family, overrides = VARIANTS[name]
    reference = save_model(tmp_path, family, **overrides)
    assert ("sharded" in name) == (len(list(tmp_path.glob("*.safetensors"))) > 1)
    assert error_on_prompt(Driver(tmp_path, max_num_batched_tokens=128), reference) < 1e-3


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers_around_every_edge(tmp_path, family, kernels):
    reference = save_model(tmp_path, family)
    ops = ReferenceOps(torch.device("cpu"), torch.float32) if kernels == "reference" else None
    driver = Driver(tmp_path, ops=ops, max_num_batched_tokens=128)
    assert driver.worker.ops.name == kernels
    assert error_on_prompt(driver, reference) < 1e-3

    prompts = [random_tokens(length, seed=length) for length in EDGES]
    answers = driver.run(*(request(prompt, 4) for prompt in prompts))
    assert max(largest_error(answer, reference, x) for answer, x in zip(answers, prompts, strict=True)) < 1e-3

    # These go on from what the cache kept of a prompt, and of a whole turn.
    for prompt in (prompts[-2], prompts[-1] if family == "t5" else [*prompts[-1], *answers[-1].tokens, 1, 2, 3]):
        answer = driver.ask(prompt, 4)
        assert answer.cached_tokens >= len(prompt) - 16
        assert largest_error(answer, reference, prompt) < 1e-3


def test_a_long_answer_from_t5_reaches_every_bucket(tmp_path):
    reference = save_model(tmp_path, "t5")
    answer = Driver(tmp_path).ask(PROMPT, 270, temperature=1, seed=1)
    assert len(answer.tokens) == 270
    assert largest_error(answer, reference, PROMPT) < 1e-3


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
@pytest.mark.parametrize("window", [WINDOW - 1, WINDOW, WINDOW + 1])
def test_the_comparison_notices_a_window_that_is_off_by_one(tmp_path, family, window):
    reference = save_model(tmp_path, family)
    edit_config(tmp_path, sliding_window=window)
    driver = Driver(tmp_path)
    for length in (WINDOW + 8, 8):  # the window fills during the prompt, and then during decoding
        prompt = PROMPT[:length]
        answer = driver.ask(prompt, WINDOW + 10 - length, prompt_logprobs=3, temperature=1, seed=1)
        wrong = (errors(answer, reference, prompt) > 1e-3).nonzero().flatten().tolist()
        assert wrong[:1] == ([] if window == WINDOW else [min(window, WINDOW)])


def test_the_comparison_notices_a_wrong_mask(tmp_path):
    reference = save_model(tmp_path)
    answer = Driver(tmp_path).ask(PROMPT, prompt_logprobs=3)
    mask = torch.ones(1, len(PROMPT) + len(answer.tokens))
    mask[0, 100] = 0
    assert largest_error(answer, reference, PROMPT, attention_mask=mask) > 0.1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_no_further_off_than_in_transformers(tmp_path, dtype):
    reference = save_model(tmp_path)
    answer = Driver(tmp_path, dtype=dtype).ask(PROMPT, prompt_logprobs=3)
    halved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    tokens = torch.tensor([PROMPT])
    with torch.no_grad():
        theirs = (halved(tokens).logits.float().log_softmax(-1) - reference(tokens).logits.log_softmax(-1)).abs().max()
    assert 1e-4 < largest_error(answer, reference, PROMPT) < theirs


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    first, second = (Driver(tmp_path, load_format="dummy").ask(PROMPT) for _ in range(2))
    assert first == second != Driver(tiny).ask(PROMPT)


def test_the_real_model_is_greedy_as_in_transformers(real):
    messages = [{"role": "user", "content": "Why do fish swim in shoals?"}]
    prompt = AutoTokenizer.from_pretrained(real).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reference = AutoModelForCausalLM.from_pretrained(real, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, len(prompt) :]
    answer = Driver(real, dtype="float32").ask(prompt, 40, prompt_logprobs=3)
    assert answer.tokens == expected.tolist()
    assert largest_error(answer, reference, prompt) < 1e-3


def test_the_real_t5_is_greedy_as_in_transformers():
    folder = Checkpoint.pin(REAL_T5, None).weight_files()[0].parent
    text = "translate English to German: Small fish swim together, because a crowd is safer than the open sea."
    prompt = AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    reference = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, 1:]
    driver = Driver(folder)
    answer = driver.ask(prompt, 40, stop_ids=driver.worker.spec.eos_ids)
    assert answer.tokens == expected.tolist() and len(expected) > 16
    assert largest_error(answer, reference, prompt) < 1e-3

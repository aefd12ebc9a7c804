"""Every supported model against transformers' own."""

import copy
import json
import math
import sys

import pytest
import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

from shoal.kernels.ops import SEGMENT
from shoal.kernels.reference import ReferenceOps
from shoal.worker.loading.checkpoint import Checkpoint
from tests.models import (
    END_OF_TURN,
    EOS,
    FAMILIES,
    GRANITE,
    REAL_GRANITE,
    REAL_T5,
    WINDOW,
    randomise,
    save_config,
    save_model,
    slow_except,
)
from tests.worker.comparison import (
    PROMPT,
    edit_config,
    error_on_prompt,
    errors,
    fuse_experts,
    largest_error,
    read_tensors,
    write_tensors,
)
from tests.worker.driver import Driver, random_tokens, request

BLOCK = SNAPSHOT_SPACING = 32
SNAPSHOT_MARGIN = 16  # the least by which a prompt's snapshot precedes its end
EDGES = (BLOCK, WINDOW, BLOCK + SNAPSHOT_MARGIN, 2 * BLOCK, BLOCK + WINDOW, 2 * BLOCK + SNAPSHOT_MARGIN, SEGMENT)
LENGTHS = (1, 2, *(edge + offset for edge in EDGES for offset in (-1, 0, 1)))


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10_000.0, **values}}


YARN = {"factor": 8.0, "original_max_position_embeddings": 256}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
BIASED = {"attention_bias": True}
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
    "gemma4_text-dense": (
        "gemma4_text",
        {"enable_moe_block": False, "attention_k_eq_v": False, "attention_bias": True},
    ),
    "phi3-window": ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 1.0}),
    "phi3-longrope": (
        "phi3",
        rope("longrope", short_factor=[1.0] * 6, long_factor=[1.0 + i for i in range(6)])
        | {"original_max_position_embeddings": 128, "tie_word_embeddings": True},
    ),
    "ministral": ("ministral", {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": WINDOW}),
    "glm4_moe": ("glm4_moe", {"n_routed_experts": 12, "moe_intermediate_size": 32, "use_qk_norm": True} | BIASED),
    "glm4_moe_lite-listed": ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    "granite": ("granite", GRANITE | BIASED | {"mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE),
    "granitemoeshared": ("granitemoeshared", GRANITE | {"shared_intermediate_size": 48}),
    "granitemoehybrid-dense": ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "nope"}),
    "llama4_text-plain": ("llama4_text", {"use_qk_norm": False, "attn_temperature_tuning": False}),
    "t5-relu": ("t5", {"feed_forward_proj": "relu"}),
    "t5-unscaled": ("t5", {"tie_word_embeddings": False, "relative_attention_max_distance": 20}),
}


def repair_old_deepseek_v2(reference):
    """Correct two faults of transformers 5.10's DeepSeek V2, which later versions have fixed. Others are unchanged."""
    config = reference.config
    if config.model_type != "deepseek_v2" or hasattr(sys.modules[type(reference).__module__], "yarn_apply_mscale"):
        return reference
    yarn = config.rope_parameters
    mscale = 1 + 0.1 * yarn.get("mscale_all_dim", 0) * math.log(yarn.get("factor", 1))
    for layer in reference.model.layers:
        layer.mlp.num_experts = config.n_routed_experts  # grouped routing reads it, but nothing sets it
        layer.self_attn.scaling = layer.self_attn.qk_head_dim**-0.5 * mscale**2  # YaRN's factor is left out
    return reference


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_match_transformers(tmp_path, name):
    family, overrides = VARIANTS[name]
    reference = repair_old_deepseek_v2(save_model(tmp_path, family, **overrides))
    assert ("sharded" in name) == (len(list(tmp_path.glob("*.safetensors"))) > 1)
    assert error_on_prompt(Driver(tmp_path, max_num_batched_tokens=128), reference) < 1e-3


@pytest.mark.parametrize("kernels", slow_except(["cpu", "reference"], "cpu"))
@pytest.mark.parametrize("family", slow_except(FAMILIES, "llama", "gemma3_text", "deepseek_v3", "qwen3_next", "t5"))
def test_logprobs_match_transformers_around_every_boundary(tmp_path, family, kernels):
    reference = save_model(tmp_path, family)
    ops = ReferenceOps(torch.device("cpu"), torch.float32) if kernels == "reference" else None
    driver = Driver(tmp_path, ops=ops, max_num_batched_tokens=128)
    assert driver.worker.ops.name == kernels
    assert error_on_prompt(driver, reference) < 1e-3

    prompts = [random_tokens(length, seed=length) for length in LENGTHS]
    answers = driver.run(*(request(prompt, 4) for prompt in prompts))
    again = driver.run(*(request(prompt, 4) for prompt in prompts))
    for prompt, cold, cached in zip(prompts, answers, again, strict=True):
        assert largest_error(cold, reference, prompt) < 1e-3
        assert cached == cold or largest_error(cached, reference, prompt) < 1e-3
        if "linear_attention" in FAMILIES[family].get("layer_types", ()):
            assert cached.cached_tokens >= (len(prompt) - SNAPSHOT_MARGIN) // SNAPSHOT_SPACING * SNAPSHOT_SPACING
        elif len(prompt) > 2:
            assert cached.cached_tokens >= len(prompt) - 1

    if family != "t5":
        next_turn = [*prompts[-1], *answers[-1].tokens, 1, 2, 3]
        answer = driver.ask(next_turn, 4)
        assert answer.cached_tokens > len(prompts[-1])
        assert largest_error(answer, reference, next_turn) < 1e-3


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "ministral3", "minimax_m2", "llama4_text"])
def test_families_with_ops_of_their_own_match_transformers(tmp_path, family):
    reference = save_model(tmp_path, family)
    assert error_on_prompt(Driver(tmp_path, max_num_batched_tokens=128), reference) < 1e-3


def test_kimi_k2_and_k2_5_are_deepseek_v3(tmp_path):
    reference = save_model(tmp_path, "deepseek_v3")
    edit_config(tmp_path, model_type="kimi_k2")
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:20]) < 1e-3
    text = json.loads((tmp_path / "config.json").read_text())
    wrapper = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    write_tensors(tmp_path, {f"language_model.{name}": x for name, x in read_tensors(tmp_path).items()})
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:20]) < 1e-3


def test_a_chosen_window_and_its_sinks_are_a_mask(tmp_path):
    reference = save_model(tmp_path)
    driver = Driver(tmp_path, max_attention_window=[WINDOW], sink_token_length=4, max_num_batched_tokens=48)
    prompt = PROMPT[:100]
    answer = driver.ask(prompt, 40, prompt_logprobs=3)
    keys = torch.arange(140)
    queries = keys[:, None]

    def error(window, sinks):
        mask = (keys <= queries) & ((keys > queries - window) | (keys < sinks))
        return largest_error(answer, reference, prompt, attention_mask=mask[None, None])

    assert error(WINDOW, 4) < 1e-3
    assert min(error(WINDOW - 1, 4), error(WINDOW + 1, 4), error(WINDOW, 3), error(WINDOW, 5)) > 0.1


def old_yarn(mscale):
    """DeepSeek's configs say `type`, and give whole numbers as integers."""
    scaling = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 256, "beta_fast": 32, "beta_slow": 1}
    return {"rope_theta": 10_000, "rope_scaling": scaling | {"mscale": mscale, "mscale_all_dim": mscale}}


# The keys of the hub's configs, where they differ from those that transformers writes today.
DEEPSEEK = {"moe_layer_freq": 1, "ep_size": 1, "head_dim": ..., "qk_head_dim": ..., "rope_interleave": ...}
GEMMA = {"layer_types": ..., "_sliding_window_pattern": ..., "sliding_window_pattern": 2}
AS_PUBLISHED = {
    "llama": {"rope_theta": 500_000.0, "head_dim": ...}
    | {"rope_scaling": VARIANTS["llama-llama3"][1]["rope_parameters"] | {"rope_theta": 500_000.0}},
    "qwen2": {"rope_theta": 1e6, "layer_types": ..., "sliding_window": WINDOW, "use_sliding_window": False}
    | {"max_window_layers": 1, "rope_scaling": {"type": "yarn", **YARN}},
    "mistral": {"rope_theta": 1e6, "head_dim": ...},
    "gemma3_text": GEMMA
    | {"rope_theta": 5e5, "rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "deepseek_v2": DEEPSEEK | old_yarn(0.707) | {"scoring_func": "softmax", "n_group": 1, "topk_group": 1},
    "deepseek_v3": DEEPSEEK
    | old_yarn(1.0)
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1},
    "qwen3_moe": {"rope_theta": 1e6, "rope_scaling": None, "num_experts": 8, "num_local_experts": ...},
    "qwen3_next": {"rope_theta": 1e7, "rope_scaling": None, "partial_rotary_factor": 0.5}
    | {"layer_types": ..., "full_attention_interval": 2, "use_sliding_window": False},
    "t5": {"architectures": ["T5WithLMHeadModel"]}
    | dict.fromkeys(["dense_act_fn", "is_gated_act", "scale_decoder_outputs", "tie_word_embeddings"], ...),
}


@pytest.mark.parametrize("family", AS_PUBLISHED)
def test_configs_and_tensors_as_the_hub_has_them(tmp_path, family):
    model = save_model(tmp_path, family)
    edit_config(tmp_path, dtype=..., torch_dtype="float32", rope_parameters=..., **AS_PUBLISHED[family])
    reference = repair_old_deepseek_v2(type(model).from_pretrained(tmp_path))
    tensors = read_tensors(tmp_path)
    assert ("model.layers.1.mlp.experts.7.up_proj.weight" in tensors) == ("moe_intermediate_size" in FAMILIES[family])
    # Multi-token prediction layers: DeepSeek's follow the last layer, and Qwen's have a prefix.
    for name, tensor in list(tensors.items()):
        for extra in (f"model.layers.{reference.config.num_hidden_layers}.", "mtp.layers.0."):
            tensors.setdefault(name.replace("model.layers.1.", extra), torch.full_like(tensor, torch.nan))
    write_tensors(tmp_path, tensors)
    assert error_on_prompt(Driver(tmp_path), reference) < 1e-3


_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 96, "num_position_embeddings": 4}
_QWEN_TEXT = rope("default", mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25) | {
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
    "mamba_ssm_dtype": "float32",  # of the delta nets' state
}
MULTIMODAL = {  # the vision config, the text config, and the prefix of the language model's tensors
    "gemma3": (
        _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64},
        {},
        "language_model.model",
    ),
    "qwen3_5": (_QWEN_VISION, _QWEN_TEXT, "model.language_model"),
    "qwen3_5_moe": (_QWEN_VISION, _QWEN_TEXT, "model.language_model"),
}


@pytest.mark.parametrize(
    ("kind", "tied", "fused"),
    [
        ("gemma3", True, False),
        ("gemma3", False, False),
        ("qwen3_5", True, False),
        ("qwen3_5", False, False),
        ("qwen3_5_moe", False, False),
        ("qwen3_5_moe", False, True),
    ],
)
def test_the_language_model_of_a_multimodal_checkpoint(tmp_path, kind, tied, fused):
    vision, text, prefix = copy.deepcopy(MULTIMODAL[kind])
    text |= FAMILIES[f"{kind}_text"] | {"eos_token_id": EOS, "tie_word_embeddings": tied}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    reference = randomise(AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(tmp_path)
    tensors = read_tensors(tmp_path)
    assert f"{prefix}.layers.0.input_layernorm.weight" in tensors
    if fused:
        write_tensors(tmp_path, fuse_experts(tensors))
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["tie_word_embeddings"]
    edit_config(tmp_path, text_config=text, eos_token_id=[END_OF_TURN])
    driver = Driver(tmp_path)
    assert driver.worker.spec.eos_token_ids == [EOS, END_OF_TURN]
    assert error_on_prompt(driver, reference) < 1e-3


def mrope(**values):
    return rope("default", mrope_section=[4, 2, 2], **values)


_PIXTRAL = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "image_size": 64}
_QWEN2_VISION = {"depth": 1, "num_heads": 2, "hidden_size": 16, "patch_size": 4}
WRAPPERS = {  # the multimodal model's type, its vision config and its text config
    "mistral": ("mistral3", _PIXTRAL, FAMILIES["mistral"] | {"model_type": "mistral"}),
    "ministral3": ("mistral3", _PIXTRAL, FAMILIES["ministral3"] | {"model_type": "ministral3"}),
    "gemma4": ("gemma4", None, FAMILIES["gemma4_text"]),
    "gemma4_unified": ("gemma4_unified", None, FAMILIES["gemma4_text"] | {"enable_moe_block": False}),
    "qwen2_vl": ("qwen2_vl", _QWEN2_VISION | {"embed_dim": 16}, FAMILIES["qwen2"] | mrope()),
    "qwen2_5_vl": ("qwen2_5_vl", _QWEN2_VISION | _VISION | {"out_hidden_size": 96}, FAMILIES["qwen2"] | mrope()),
    "qwen3_vl": ("qwen3_vl", _QWEN_VISION, FAMILIES["qwen3"] | mrope(mrope_interleaved=True)),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN_VISION, FAMILIES["qwen3_moe"] | mrope(mrope_interleaved=True)),
    "llama4": (
        "llama4",
        _PIXTRAL | dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 16),
        FAMILIES["llama4_text"],
    ),
}


def save_wrapped(folder, name, **changes):
    kind, vision, text = copy.deepcopy(WRAPPERS[name])
    text |= changes
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, initializer_range=0.15)
    reference = randomise(AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize("name", slow_except(WRAPPERS, "ministral3", "gemma4", "qwen3_vl"))
def test_a_known_family_in_a_multimodal_wrapper(tmp_path, name):
    reference = save_wrapped(tmp_path, name)
    assert error_on_prompt(Driver(tmp_path), reference) < 1e-3


def test_qwen2_5_vl_with_its_text_settings_at_the_top_level(tmp_path):
    reference = save_wrapped(tmp_path, "qwen2_5_vl")
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    published = {
        "rope_parameters": ...,
        "rope_theta": 1e4,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]},
    }
    edit_config(tmp_path, **text | published | {"model_type": "qwen2_5_vl", "text_config": ..., "layer_types": ...})
    assert error_on_prompt(Driver(tmp_path), reference) < 1e-3


@pytest.mark.parametrize("shape", [(8, 64, 96), (8, 96, 64)])
def test_qwen3_vl_has_its_experts_either_way_round(tmp_path, shape):
    reference = save_wrapped(tmp_path, "qwen3_vl_moe")
    tensors = read_tensors(tmp_path)
    if tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape != shape:
        write_tensors(tmp_path, {name: x.mT if ".experts." in name else x for name, x in tensors.items()})
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:20]) < 1e-3


def test_qwen3_vls_experts_may_be_transposed_although_one_stack_is_square(tmp_path):
    reference = save_wrapped(tmp_path, "qwen3_vl_moe", moe_intermediate_size=48)
    tensors, experts = read_tensors(tmp_path), reference.model.language_model.layers[0].mlp.experts
    assert experts.gate_up_proj.shape == (8, 96, 96)
    tensors |= {name: x.data.mT for name, x in reference.named_parameters() if ".experts." in name}
    write_tensors(tmp_path, tensors)
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:20]) < 1e-3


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


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "qwen3_5_text", "t5"])
def test_the_comparison_notices_a_wrong_mask(tmp_path, family):
    reference = save_model(tmp_path, family)
    prompt = PROMPT[:40] if family == "t5" else PROMPT
    answer = Driver(tmp_path).ask(prompt, prompt_logprobs=None if family == "t5" else 3)
    mask = torch.ones(1, len(prompt) + (0 if family == "t5" else len(answer.tokens)))
    assert largest_error(answer, reference, prompt, attention_mask=mask) < 1e-3
    mask[0, len(prompt) // 3] = 0
    assert largest_error(answer, reference, prompt, attention_mask=mask) > 0.1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_no_further_off_than_in_transformers(tmp_path, dtype):
    reference = save_model(tmp_path)
    answer = Driver(tmp_path, dtype=dtype).ask(PROMPT, prompt_logprobs=3)
    halved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    tokens = torch.tensor([PROMPT])
    with torch.no_grad():
        theirs = (halved(tokens).logits.float().log_softmax(-1) - reference(tokens).logits.log_softmax(-1)).abs().max()
    assert 1e-4 < largest_error(answer, reference, PROMPT) < theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_dummy_weights_need_only_a_config(tmp_path, family):
    save_config(tmp_path, family)
    driver = Driver(tmp_path, load_format="dummy")
    answer = driver.ask(PROMPT[:50])
    assert answer.finish_reason == "length"
    assert answer == Driver(tmp_path, load_format="dummy").ask(PROMPT[:50]) != driver.ask(PROMPT[1:51])


@pytest.mark.slow
def test_the_real_model_is_greedy_as_in_transformers(real):
    messages = [{"role": "user", "content": "Why do fish swim in shoals?"}]
    prompt = AutoTokenizer.from_pretrained(real).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reference = AutoModelForCausalLM.from_pretrained(real, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, len(prompt) :]
    answer = Driver(real, dtype="float32").ask(prompt, 40, prompt_logprobs=3)
    assert answer.tokens == expected.tolist()
    assert largest_error(answer, reference, prompt) < 1e-3


@pytest.mark.slow
def test_the_real_granite_is_greedy_as_in_transformers():
    folder = Checkpoint.pin(REAL_GRANITE, None).weight_files()[0].parent
    messages = [{"role": "user", "content": "Why do fish swim in shoals?"}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = Driver(folder, dtype="float32").ask(prompt, 24, prompt_logprobs=3)
    assert "fish" in tokenizer.decode(answer.tokens).lower()
    assert largest_error(answer, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompt) < 1e-3


@pytest.mark.slow
def test_the_real_t5_is_greedy_as_in_transformers():
    folder = Checkpoint.pin(REAL_T5, None).weight_files()[0].parent
    text = "translate English to German: Small fish swim together, because a crowd is safer than the open sea."
    prompt = AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    reference = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, 1:]
    driver = Driver(folder)
    answer = driver.ask(prompt, 40, stop_ids=driver.worker.spec.eos_token_ids)
    assert answer.tokens == expected.tolist() and len(expected) > 16
    assert largest_error(answer, reference, prompt) < 1e-3

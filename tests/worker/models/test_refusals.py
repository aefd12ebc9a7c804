"""A setting that changes the arithmetic is honoured, or refused by name."""

import json

import pytest

from shoal.errors import ConfigError
from shoal.worker.models.registry import NotNativeError
from shoal.worker.models.spec import ModelSpec
from tests.models import save_config, save_model
from tests.worker.comparison import PROMPT, edit_config
from tests.worker.driver import Driver

DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 1e4}


def refusal(folder, family, changes, message):
    save_config(folder, family)
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=message) as raised:
        ModelSpec.read(folder)
    return raised.value


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"is_causal": False}, "is_causal False"),
        ("qwen3", {"model_type": "qwen3_vl", "text_config": {"is_causal": False}}, "is_causal False"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention all"),
        ("deepseek_v3", {"index_topk": 2048}, "sparse attention .* index_topk"),
        ("deepseek_v3", {"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention .* deepseek_v32"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba-2 layers"),
        ("llama", {"model_type": "nemotron_h", "ssm_state_size": 128}, "Mamba-2 layers .* nemotron_h"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "lightning attention"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type per_head"),
        ("minimax_m2", {"rotary_dim": 4}, "rotary_dim is 4"),
        ("granitemoehybrid", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("gemma4_text", {"top_k_experts": 9}, "top_k_experts is 9"),
    ],
)
def test_what_transformers_would_not_run_correctly_either_is_refused_outright(tmp_path, family, changes, message):
    assert not isinstance(refusal(tmp_path, family, changes, message), NotNativeError)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps in per_layer_config"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input 8"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers 1"),
        ("llama4_text", {"num_experts_per_tok": 2}, "num_experts_per_tok 2"),
        (
            "mistral",
            {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}},
            "text_config of model_type mistral4 .* must be mistral or ministral3",
        ),
    ],
)
def test_what_only_the_family_lacks_is_left_to_transformers(tmp_path, family, changes, message):
    assert isinstance(refusal(tmp_path, family, changes, message), NotNativeError)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"residual_multiplier": 0.22}, "residual_multiplier 0.22"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved True"),
        ("qwen3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ("gemma4_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        ("mistral", {"rope_parameters": DEFAULT_ROPE | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta 0.1"),
    ],
)
def test_a_foreign_setting_is_ignored_unless_own_code_may_follow_it(tmp_path, caplog, family, changes, message):
    own_code = {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}
    assert not isinstance(refusal(tmp_path, family, changes | own_code, message), NotNativeError)
    edit_config(tmp_path, auto_map=...)
    ModelSpec.read(tmp_path)
    assert f"{message} is ignored, as in transformers" in caplog.text


def test_within_a_foreign_window_the_bits_are_those_without_it(tmp_path):
    save_model(tmp_path)
    plain = Driver(tmp_path, max_model_len=64)
    edit_config(tmp_path, sliding_window=64)
    assert Driver(tmp_path).ask(PROMPT[:56]) == plain.ask(PROMPT[:56])
    edit_config(tmp_path, use_sliding_window=False)
    assert ModelSpec.read(tmp_path).max_model_len == 2048


def test_foreign_settings_that_change_nothing_are_accepted(tmp_path, caplog):
    save_config(tmp_path)
    edit_config(tmp_path, is_causal=True, rope_interleaved=False, logit_scale=1.0, clip_qkv=None, sliding_window=2048)
    assert ModelSpec.read(tmp_path).max_model_len == 2048 and "is ignored" not in caplog.text


@pytest.mark.parametrize(
    ("config", "length", "reason"),
    [
        ({"model_type": "llama4_text"}, 8192, "attention_chunk_size"),
        ({"model_type": "llama", "attention_chunk_size": 32}, 32, "attention_chunk_size, .* for llama"),
        ({"model_type": "llama", "sliding_window": 64}, 64, "sliding_window, .* for llama"),
        (
            {"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 4096, "local_size": 96}},
            4000,
            "dual_chunk_attention_config",
        ),
    ],
)
def test_chunked_attention_limits_a_sequence_to_one_chunk_and_says_so(tmp_path, config, length, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = ModelSpec.read(tmp_path)
    assert spec.context_length(None) == length
    with pytest.raises(ConfigError, match=f"at most {length}: .*{reason}"):
        spec.context_length(length + 1)

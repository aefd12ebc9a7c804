"""What a worker says when it cannot start, and how it sizes its pools when it can."""

import json
import math
import re
import shutil
import subprocess
import sys

import pytest
import torch

from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels import select
from shoal.worker.build import build_worker
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.memory.host import free_host_memory
from shoal.worker.models.spec import ModelSpec
from tests.models import REAL_MODEL, save_config, save_model
from tests.worker.comparison import edit_config
from tests.worker.driver import Driver, random_tokens

BLOCK_BYTES = 2 * 2 * 2 * 32 * 16 * 4  # layers, K and V, heads, tokens, head size, float32


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not .*LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification is not supported"),
        ({"model_type": "own"}, "model_type own is not supported; .*llama, "),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with the method hqq"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 64}, r"has shape \(136, 96\), but the config calls for \(64, 96\)"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_a_config_that_cannot_run(copy, changes, message):
    edit_config(copy, **changes)
    with pytest.raises(ConfigError, match=message):
        Driver(copy, model_impl="shoal")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "RoPE type spiral"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor other than 1"),
        ("llama", {"num_key_value_heads": 4}, "no multiple of num_key_value_heads"),
        ("mistral", {"sliding_window": 0}, "a window holds at least one token"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "layers of type chunked_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not supported"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0 is not supported"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob True"),
        ("deepseek_v2", {"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func softmax .* must be sigmoid"),
        ("deepseek_v3", {"topk_group": 5}, "there are 4 groups"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "1 to 6 experts"),
        ("qwen3_next", {"layer_types": ["linear_attention"] * 3}, "no attention layer"),
        ("qwen3_next", {"head_dim": 12}, "cannot rotate 3"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate False"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type sigmoid"),
        ("t5", {"feed_forward_proj": "gelu", "dense_act_fn": ...}, "dense_act_fn gelu is not supported"),
        ("t5", {"decoder_start_token_id": 259}, "not in the vocabulary"),
    ],
)
def test_a_setting_that_would_give_wrong_answers_is_refused(tmp_path, family, changes, message):
    save_config(tmp_path, family)
    edit_config(tmp_path, **changes)
    with pytest.raises(ConfigError, match=message):
        ModelSpec.read(tmp_path)


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float16"), ("gemma3_text", "bfloat16"), ("t5", "bfloat16")])
def test_a_float16_checkpoint_runs_in_it_unless_its_activations_overflow(tmp_path, family, dtype):
    save_config(tmp_path, family, dtype="float16")
    assert ModelSpec.read(tmp_path).dtype == getattr(torch, dtype)


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.float32), ("gpt_oss", torch.bfloat16)])
def test_a_config_without_a_dtype(tmp_path, family, dtype):
    save_config(tmp_path, family)
    edit_config(tmp_path, dtype=...)
    assert ModelSpec.read(tmp_path).dtype == dtype


def test_missing_and_damaged_files(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ConfigError, match=r"model\.safetensors is damaged"):
        Driver(copy)
    weights.unlink()
    with pytest.raises(ConfigError, match=r"no model\.safetensors.*--load-format dummy"):
        Driver(copy)
    (copy / "config.json").unlink()
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        Driver(copy)


def test_a_folder_that_is_not_there():
    with pytest.raises(ConfigError, match=r"'\./no/such/folder': it is neither a folder here nor a model"):
        Checkpoint.pin("./no/such/folder", None)


def test_a_hub_model_is_pinned_to_a_commit(real):
    checkpoint = Checkpoint.pin(REAL_MODEL, "main")
    assert re.fullmatch("[0-9a-f]{40}", checkpoint.commit)
    assert checkpoint.folder() == real


def test_other_weights_or_arithmetic_give_other_block_hashes(tiny, copy):
    def namespace(folder, **settings):
        return Driver(folder, **settings).worker.namespace

    assert namespace(tiny) == namespace(copy) != namespace(copy, dtype="bfloat16")
    save_model(copy, seed=1)
    assert namespace(tiny) != namespace(copy)


@pytest.mark.parametrize(
    ("settings", "blocks", "limited_by"),
    [
        ({"kv_max_tokens": 1000}, 32, "kv_max_tokens"),
        ({"kv_max_tokens": 1000, "max_gpu_total_bytes": 10 * BLOCK_BYTES}, 10, "max_gpu_total_bytes"),
        ({"kv_max_tokens": None}, 2**31 // BLOCK_BYTES, "max_gpu_total_bytes"),
    ],
)
def test_the_smallest_cap_sizes_the_pool(tiny, settings, blocks, limited_by):
    driver = Driver(tiny, **settings)
    assert driver.stats["max_num_blocks"] == blocks
    assert f"= {blocks * 32:,} tokens (set by {limited_by})" in str(driver.worker.plan)


def with_memory(model, memory, **settings):
    config = EngineConfig.from_dict({"model": str(model)} | settings)
    return build_worker(config, Checkpoint.pin(config.model, None), torch.device("cpu"), host_memory=memory)


def test_the_pool_takes_its_share_of_what_is_free(tiny):
    plan = with_memory(tiny, 100 << 20, free_gpu_memory_fraction=0.25).plan
    assert plan.free_bytes < (100 << 20) - plan.weight_bytes
    assert plan.groups[0].num_device_blocks == plan.free_bytes // 4 // BLOCK_BYTES


def test_too_little_memory(tiny):
    with pytest.raises(ConfigError, match=r"the weights take .* but a worker has 100KiB: set dtype to bfloat16"):
        with_memory(tiny, 100 << 10)
    with pytest.raises(ConfigError, match=r"steps need .* divide max_num_seqs"):
        with_memory(tiny, 1 << 20, max_num_seqs=64, max_num_batched_tokens=512)


def test_the_length_that_an_error_suggests_works(tiny):
    with pytest.raises(ConfigError, match="set max_model_len to 512 or less"):
        Driver(tiny, kv_max_tokens=512, max_model_len=513)
    with pytest.raises(ConfigError, match="this model takes at most 2048"):
        Driver(tiny, max_model_len=2049)
    assert len(Driver(tiny, kv_max_tokens=512, max_model_len=512).ask(random_tokens(500), 12).tokens) == 12


def test_a_containers_limit_counts(tmp_path):
    for name, text in {"memory.max": "9000\n", "memory.current": "5000\n", "memory.stat": "anon 1\nfile 300\n"}.items():
        (tmp_path / name).write_text(text)
    assert free_host_memory(tmp_path) == 4300
    (tmp_path / "memory.max").write_text("max\n")
    assert free_host_memory(tmp_path) > 1 << 20


def test_without_the_c_core_the_reference_ops_serve(tiny, monkeypatch):
    expected = Driver(tiny).ask([1, 2, 3]).tokens
    monkeypatch.setattr(select, "available_cores", tuple)
    driver = Driver(tiny)
    assert (driver.worker.ops.name, driver.worker.ops.exact) == ("reference", False)
    assert driver.ask([1, 2, 3]).tokens == expected
    with pytest.raises(ConfigError, match=r"exact mode needs tuned kernels.*C compiler"):
        Driver(tiny, exact=True)


@pytest.mark.slow
def test_the_worker_imports_where_ray_and_the_servers_libraries_are_missing():
    missing = "import sys; sys.modules.update(dict.fromkeys(['ray', 'msgspec', 'grpc', 'fastapi', 'triton']))"
    subprocess.run([sys.executable, "-c", f"{missing}; import shoal.worker.build"], check=True)


def test_a_checkpoints_own_code_never_runs(copy):
    from shoal.api.text.tokenizer import TokenizerFiles

    (copy / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model", "AutoTokenizer": ["own.Slow", "own.Fast"]}
    for file in (copy / "config.json", copy / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": own}))
    assert Driver(copy).ask([1]).tokens and TokenizerFiles.read(copy).tokenizer.encode("a")
    assert not (copy / "ran").exists()


def test_the_rotary_table_is_correctly_rounded(tiny):
    """Each worker computes its own table, so a difference in the last bits would break exact mode between them."""
    frequencies = 1.0 / 10_000.0 ** (torch.arange(0, 16, 2).float() / 16)
    angles = torch.outer(torch.arange(2048).float(), frequencies).tolist()
    expected = torch.tensor([[*map(math.cos, row), *map(math.sin, row)] for row in angles])
    assert torch.equal(ModelSpec.read(tiny).config.attention[0].rope.table(2048), expected)

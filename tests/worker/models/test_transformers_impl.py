"""Models that run on transformers' own code: they equal plain transformers, or are refused with the reason."""

import json
import sys

import pytest
import torch
from transformers import AutoConfig
from transformers.models.cohere2 import modeling_cohere2

from shoal import ConfigError
from shoal.config import EngineConfig
from shoal.worker.build import plan_worker
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.models.transformers_impl import trace
from tests.models import WINDOW, save_model, save_tokenizer, slow_except
from tests.worker.comparison import PROMPT, edit_config, error_on_prompt, largest_error, read_tensors, write_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.models.survey_transformers import small_config, small_model, survey
from tests.worker.quantized.checkpoints import save_quantized
from tests.worker.transfer.test_kv_transfer import pulling_from

WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"], "logit_scale": 0.5}


@pytest.fixture(scope="module")
def cohere(tmp_path_factory):
    """A model without a native family: layer norms, interleaved RoPE, a window, a tied head and scaled logits."""
    folder = tmp_path_factory.mktemp("cohere2")
    return folder, save_model(folder, "cohere2", **WINDOWED)


@pytest.fixture(scope="module")
def driver(cohere):
    return Driver(cohere[0], max_num_batched_tokens=70)


def plan(folder, **settings):
    return plan_worker(EngineConfig(model=str(folder), **settings), Checkpoint.pin(str(folder), None), 80 << 30)[1]


def logprobs(answer):
    return [score.logprob for score in answer.logprobs]


def test_a_model_without_a_family_matches_transformers_in_a_batch_and_in_chunks(driver, cohere):
    prompts = [PROMPT, random_tokens(3, seed=1), random_tokens(90, seed=2)]
    answers = driver.run(*(request(prompt, prompt_logprobs=3) for prompt in prompts))
    assert max(largest_error(answer, cohere[1], prompt) for answer, prompt in zip(answers, prompts, strict=True)) < 1e-3
    assert (driver.worker.model_impl, driver.worker.ops.exact) == ("transformers", False)
    assert "runs on transformers' model code (Shoal's own: architecture Cohere2" in str(driver.worker.plan)


def test_a_cached_prefix_is_reused_and_an_answer_can_be_continued(driver, cohere):
    prompt = random_tokens(200, seed=3)
    cold, warm = driver.ask(prompt), driver.ask(prompt)
    assert cold.cached_tokens == 0 and warm.cached_tokens >= 192
    assert warm.tokens == cold.tokens and logprobs(warm) == pytest.approx(logprobs(cold), abs=1e-4)
    assert driver.ask(prompt + cold.tokens[:4], 4, cache_salt="another worker").tokens == cold.tokens[4:]


def test_blocks_come_back_from_the_host_tier(cohere):
    small = Driver(cohere[0], kv_max_tokens=320, host_cache_size="4MiB", speculative_tokens=2, startup_check=True)
    cold = small.ask(PROMPT)
    small.ask(random_tokens(300, seed=4))
    restored = small.ask(PROMPT)
    assert restored.cached_tokens >= 288 and restored.tokens == cold.tokens
    assert largest_error(restored, cohere[1], PROMPT) < 1e-3


def test_blocks_come_from_the_disk_and_from_a_peer(cohere, tmp_path):
    writer = Driver(cohere[0], disk_cache_dir=tmp_path)
    cold = writer.ask(PROMPT)
    restarted = Driver(cohere[0], disk_cache_dir=tmp_path)
    neighbour = Driver(cohere[0], hooks=pulling_from(writer))
    pulling = request(PROMPT)
    pulling.kv_source = "peer"
    for answer in (restarted.ask(PROMPT), *neighbour.run(pulling)):
        assert answer.cached_tokens == 288 and answer.tokens == cold.tokens
        assert largest_error(answer, cohere[1], PROMPT) < 1e-3


@pytest.mark.slow
def test_a_quantised_cache_stays_close(cohere):
    assert 1e-3 < error_on_prompt(Driver(cohere[0], kv_cache_dtype="fp8"), cohere[1]) < 0.5


def test_the_implementation_is_chosen_by_the_setting_and_is_part_of_the_block_hashes(tiny, cohere):
    native, generic = Driver(tiny, exact=False), Driver(tiny, model_impl="transformers")
    assert (native.worker.model_impl, generic.worker.model_impl) == ("shoal", "transformers")
    assert native.worker.namespace != generic.worker.namespace
    assert logprobs(generic.ask(PROMPT)) == pytest.approx(logprobs(native.ask(PROMPT)), abs=1e-3)
    with pytest.raises(ConfigError, match="architecture Cohere2ForCausalLM is not supported"):
        plan(cohere[0], model_impl="shoal")


@pytest.mark.parametrize(
    "model_type", slow_except(["gpt2", "opt", "gpt_neox", "mixtral", "deepseek_v3", "gpt_oss", "gemma3n_text"], "gpt2")
)
def test_other_kinds_of_model_are_right(model_type, tmp_path):
    assert survey(model_type, tmp_path)[0] == "right"


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("bloom", {}, "attention code of its own"),
        ("gemma2", {}, "soft-caps its attention scores"),
        ("mamba2", {}, "Mamba"),
        ("lfm2", {"full_attn_idxs": [1]}, "recurrent layers"),
        ("deepseek_v32", {"index_topk": 2048}, "sparse attention"),
    ],
)
def test_layers_that_would_run_wrongly_are_refused_from_the_config(model_type, settings, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    with pytest.raises(ConfigError, match=reason):
        plan(tmp_path)


def test_a_module_that_fetches_kernels_as_it_is_imported_is_not_imported(tmp_path):
    AutoConfig.for_model("gpt_neo").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="attention code of its own"):
        plan(tmp_path)
    assert "transformers.models.gpt_neo.modeling_gpt_neo" not in sys.modules


@pytest.mark.slow
def test_code_in_a_checkpoint_is_never_run(cohere, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    with pytest.raises(ConfigError, match="code from a checkpoint is never run"):
        plan(tmp_path)
    cohere[1].save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    edit_config(
        tmp_path, auto_map=auto_map, _attn_implementation="someone/kernel", attn_implementation="someone/kernel"
    )
    assert len(Driver(tmp_path).ask([1, 2]).tokens) == 8
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"exact": True}, "exact"),
        ({"kv_cache_config": {"cache_reuse": 16}}, "cache_reuse"),
        ({"expert_parallel": True, "workers": 2}, "expert_parallel"),
    ],
)
def test_settings_that_do_not_work_are_refused_by_name(cohere, settings, named):
    with pytest.raises(ConfigError, match=f"runs on transformers' code .* leave out {named}"):
        plan(cohere[0], **settings)


def test_the_start_refuses_attention_that_differs(cohere, monkeypatch):
    eager = modeling_cohere2.eager_attention_forward

    def with_other_scale(*arguments, scaling, **options):
        return eager(*arguments, scaling=1.1 * scaling, **options)

    monkeypatch.setattr(modeling_cohere2, "eager_attention_forward", with_other_scale)
    with pytest.raises(ConfigError, match=r"results of model.layers.0.self_attn differ .* at position 1$"):
        Driver(cohere[0])


@pytest.mark.parametrize("dtype", slow_except(["bfloat16", "float32"], "bfloat16"))
def test_the_start_refuses_a_long_window_that_is_off_by_one(tmp_path, monkeypatch, dtype):
    save_model(tmp_path, "cohere2", **WINDOWED | {"sliding_window": 1000})
    Driver(tmp_path, dtype=dtype)
    layer = trace.AttentionLayer
    monkeypatch.setattr(trace, "AttentionLayer", lambda *fields: layer(*fields[:-1], fields[-1] and fields[-1] + 1))
    with pytest.raises(ConfigError, match=r"differ from those of plain transformers by .* at position 100\d$"):
        Driver(tmp_path, dtype=dtype)


@pytest.mark.slow
def test_the_start_refuses_positions_that_come_from_the_caches_length(tmp_path):
    model = small_model("llama4_text")
    model.config.update({"attention_chunk_size": 256, "floor_scale": 200})
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with pytest.raises(ConfigError, match=r"the queries of model.layers.3.self_attn differ .* at position 251"):
        Driver(tmp_path)


@pytest.mark.slow
def test_the_context_ends_where_cached_keys_would_change(tmp_path, monkeypatch):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 100}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    reference = save_model(tmp_path, "olmo2", head_dim=16, rope_parameters=rope)
    limited = Driver(tmp_path)
    assert limited.worker.plan.max_model_len == 100 and "LongRoPE" in str(limited.worker.plan)
    assert error_on_prompt(limited, reference, PROMPT[:92]) < 1e-3
    monkeypatch.setattr("shoal.worker.models.transformers_impl.config._longest_context", lambda _: (2048, None))
    with pytest.raises(ConfigError, match="keys change with the length of the longest sequence"):
        Driver(tmp_path)


@pytest.mark.slow
def test_a_multimodal_model_runs_its_language_model(cohere, tmp_path):
    settings = {"model_type": "aya_vision", "architectures": ["AyaVisionForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"text_config": cohere[1].config.to_dict()}))
    tensors = {f"language_model.{name}": tensor for name, tensor in read_tensors(cohere[0]).items()}
    write_tensors(tmp_path, tensors | {"vision_tower.weight": torch.ones(2)})
    assert error_on_prompt(Driver(tmp_path), cohere[1], PROMPT[:50]) < 1e-3


def test_a_missing_misshapen_or_unscaled_tensor_is_refused(cohere, tmp_path):
    cohere[1].save_pretrained(tmp_path)
    tensors, name = read_tensors(tmp_path), "model.layers.1.mlp.up_proj.weight"
    write_tensors(tmp_path, tensors | {name: tensors[name][1:]})
    with pytest.raises(ConfigError, match=f"{name} has shape"):
        Driver(tmp_path)
    without = {key: tensor for key, tensor in tensors.items() if key != name}
    for stored in (without, without | {name: tensors[name].to(torch.float8_e4m3fn)}):
        write_tensors(tmp_path, stored)
        with pytest.raises(ConfigError, match=f"no unquantised tensor {name}"):
            Driver(tmp_path)


def test_the_plan_counts_each_weight_once_from_the_config_alone(cohere, tmp_path):
    cohere[1].config.save_pretrained(tmp_path)
    assert plan(tmp_path).weight_bytes == pytest.approx(4 * cohere[1].num_parameters(), rel=1e-3)
    save_tokenizer(tmp_path)
    assert torch.tensor(logprobs(Driver(tmp_path, load_format="dummy").ask(PROMPT))).isfinite().all()


@pytest.mark.parametrize("model_type", slow_except(["cohere2", "olmo2"], "cohere2"))
def test_tensor_parallelism_follows_the_models_plan(model_type, tmp_path):
    reference = save_model(tmp_path, model_type)
    sharded = Sharded(tmp_path, 2)
    [answer] = sharded.run([request(PROMPT[:70], prompt_logprobs=3)])
    assert largest_error(answer, reference, PROMPT[:70]) < 1e-3
    assert sharded.workers[0].plan.weight_bytes < 0.75 * plan(tmp_path).weight_bytes


def test_tensor_parallelism_is_refused_without_a_plan_or_whole_heads(cohere, tmp_path):
    with pytest.raises(ConfigError, match=r"These do: 1, 2$"):
        plan(cohere[0], tensor_parallel_size=4)
    small_config("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="it has no tp_plan: leave out tensor_parallel_size"):
        plan(tmp_path, tensor_parallel_size=2)


@pytest.mark.parametrize("fixture", slow_except(["awq", "modelopt-fp8"], "awq"))
def test_quantised_linear_layers_are_read_by_shoal(tmp_path, fixture):
    reference = save_quantized(tmp_path, fixture)
    del reference.model.layers[1:]  # which has experts
    edit_config(tmp_path, num_hidden_layers=1, layer_types=...)
    quantised = Driver(tmp_path, model_impl="transformers")
    assert error_on_prompt(quantised, reference, PROMPT[:50]) < 1e-3
    assert quantised.worker.plan.weight_bytes < 0.8 * 4 * reference.num_parameters()


def test_quantised_experts_are_refused(tmp_path):
    small_config("mixtral").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ConfigError, match="only linear layers can be quantised"):
        plan(tmp_path, model_impl="transformers")

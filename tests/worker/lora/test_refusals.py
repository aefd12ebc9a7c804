"""Adapters and settings that are refused, each with its cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.config import EngineConfig
from shoal.errors import ConfigError, RequestError
from shoal.worker.lora.peft_files import read_adapter
from tests.adapters import load_adapter, save_adapter
from tests.models import save_model
from tests.worker.driver import Driver

LAYER = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def worker(tiny):
    return Driver(tiny, enable_lora=True).worker


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders[0], tmp_path / "adapter")


def edit_options(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def assert_refused(folder, worker, cause):
    before = set(worker.runner.loras.adapters)
    with pytest.raises(RequestError, match=cause):
        load_adapter(folder, worker, max_rank=16)
    assert set(worker.runner.loras.adapters) == before


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [1, 2]},
        {"layer_replication": [[0, 2]]},
        {"target_parameters": ["experts.down_proj"]},
        {"use_qalora": True},
        {"an_option_of_a_later_release": 1},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"r": 0},
        {"r": "4"},
        {"lora_alpha": None},
        {"lora_alpha": float("nan")},
        {"rank_pattern": {"(": 4}},
        {"rank_pattern": [4]},
        {"alpha_pattern": {"q_proj": "x"}},
    ],
    ids=str,
)
def test_an_option_that_is_not_honoured_is_named(folder, worker, option):
    edit_options(folder, **option)
    assert_refused(folder, worker, f"its? (sets )?{next(iter(option))} ")


@pytest.mark.parametrize("option", [{"r": 17}, {"rank_pattern": {"q_proj": 17}}], ids=str)
def test_too_high_a_rank_is_refused_before_the_weights_are_read(folder, worker, option):
    edit_options(folder, **option)
    (folder / "adapter_model.safetensors").unlink()
    assert_refused(folder, worker, "its rank is 17, but max_lora_rank is 16")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{LAYER}.lora_B.weight": None}, "no tensor model.layers.1.self_attn.q_proj.lora_B"),
        ({f"{LAYER}.lora_A.weight": torch.zeros(5, 96)}, r"q_proj.lora_A has shape \(5, 96\), .* call for \(4, 96\)"),
        ({f"{LAYER}.lora_A.weight": torch.zeros(0, 96)}, "has shape|damaged"),
        ({f"{LAYER}.lora_A.weight": torch.zeros(4, 96, dtype=torch.int8)}, "lora_A is of type torch.int8"),
        ({f"{LAYER}.lora_B.weight": torch.full((96, 4), torch.nan)}, "lora_B has values that are NaN"),
        ({f"{LAYER}.lora_magnitude_vector": torch.zeros(96)}, "lora_magnitude_vector is no lora_A or lora_B"),
        ({"model.layers.2.mlp.up_proj.lora_A.weight": torch.zeros(4, 96)}, "adapts model.layers.2.mlp.up_proj, which"),
        ({"layers.1.self_attn.q_proj.lora_A.weight": torch.zeros(4, 96)}, "q_proj twice"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, worker, changes, cause):
    edit_tensors(folder, lambda tensors: {name: x for name, x in (tensors | changes).items() if x is not None})
    assert_refused(folder, worker, cause)


@pytest.mark.filterwarnings("ignore")  # PEFT's, of saving these layers whole
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_the_head_and_the_embedding_take_no_adapter(llama, worker, tmp_path, target):
    save_adapter(tmp_path, llama, target_modules=["q_proj", target])
    assert_refused(tmp_path, worker, f"its tensor .*{target}.*take no adapter")


def test_the_adapter_of_another_model(worker, tmp_path):
    save_adapter(tmp_path, save_model(tmp_path / "other", hidden_size=48))
    assert_refused(tmp_path, worker, r"model.layers.0.mlp.down_proj.lora_B has shape \(48, 4\)")


def test_missing_and_damaged_files(folder, worker):
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_refused(folder, worker, "damaged, or was still being written")
    save_file({"base_model.model.model.visual.fc.lora_A.weight": torch.zeros(4, 8)}, weights)
    assert_refused(folder, worker, "adapts none of the language model's layers")
    weights.rename(folder / "adapter_model.bin")
    assert_refused(folder, worker, "has no adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{")
    assert_refused(folder, worker, "adapter_config.json is not a JSON object")
    (folder / "adapter_config.json").unlink()
    assert_refused(folder, worker, "has no adapter_config.json")
    assert_refused(folder / "missing", worker, "is no folder here")


def test_the_key_covers_what_changes_the_arithmetic_and_nothing_else(folder):
    def key():
        return read_adapter(str(folder), 16).key

    keys = [key()]
    edit_options(folder, target_modules=["in", "another", "order"], base_model_name_or_path="elsewhere")
    assert key() == keys[0]
    for change in ({"lora_alpha": 7}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}):
        edit_options(folder, **change)
        keys.append(key())
    edit_tensors(folder, lambda tensors: tensors | {f"{LAYER}.lora_B.weight": torch.zeros(96, 4)})
    assert len({*keys, key()}) == 5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_loras": 2}, "max_loras needs enable_lora"),
        ({"max_lora_rank": 64}, "max_lora_rank needs enable_lora"),
        ({"lora_modules": "a=b"}, "lora_modules needs enable_lora"),
        ({"enable_lora": True, "lora_modules": ["folder"]}, "NAME=PATH"),
        ({"enable_lora": True, "lora_modules": ["a=b", "a=c"]}, "the name 'a'"),
        ({"enable_lora": True, "lora_modules": ["base=b"]}, "the name 'base'"),
    ],
)
def test_settings(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        EngineConfig(model="base", **settings)


def test_transformers_code_is_refused_at_the_start(tiny):
    with pytest.raises(ConfigError, match=r"transformers' code .* leave out enable_lora"):
        Driver(tiny, model_impl="transformers", enable_lora=True)
